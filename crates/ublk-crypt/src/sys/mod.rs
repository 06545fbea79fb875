//! Safe forms of the system calls that the standard library and `nix` lack.

pub mod cpus;
mod descriptor;
pub mod file;
pub mod meminfo;
pub mod mounts;
pub mod output;
mod path;
pub mod process;
mod wait;

pub use descriptor::{Fd, receive_exact, send_all, with_descriptors};
pub use path::{ExactPath, unescape_octal};
pub use process::page_size;
pub use wait::{first_ready, hangs_up_within, retry_for, retry_until_ok, wait_until};
