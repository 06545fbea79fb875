#![doc = include_str!("../README.md")]
#![warn(missing_docs)]

mod backend;
mod error;
mod pass;
mod portable;
#[cfg_attr(
    not(any(
        all(feature = "x86", target_arch = "x86_64"),
        all(feature = "arm", target_arch = "aarch64", target_endian = "little"),
    )),
    path = "no_vector.rs"
)]
mod vector;
mod xts;

pub use backend::Backend;
pub use error::Error;
pub use pass::BLOCK_SIZE;
pub use xts::Xts;
