//! Safe forms of the system calls that the standard library and `nix` lack.

pub mod control_group;
pub mod cpus;
mod descriptor;
pub mod device_filter;
pub mod file;
pub mod memory;
pub mod mounts;
pub mod output;
mod path;
pub mod process;
pub mod truncation;
mod wait;

pub use descriptor::{Fd, receive_exact, send_all, with_descriptors};
pub use path::{ExactPath, unescape_octal};
pub use process::page_size;
pub use wait::{first_ready, hangs_up_within, retry_for, retry_until_ok, wait_until};
