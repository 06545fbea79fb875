//! The ublk front end. The keeper owns the kernel's [`Disk`]; the server's workers fetch and
//! commit its requests.

mod control;
mod disk;
mod frontend;
mod latency;
mod publish;
mod shape;
mod users;
mod worker;

pub use control::check_driver;
pub use disk::Disk;
pub use publish::{LINKS, MAPPER_LINKS, RUNTIME_DIRECTORY};
pub use shape::Shape;
