//! The two processes behind an open volume, and the commands that reach them.
//!
//! ```text
//! open --handoff--> keeper --setup--> server --> queues
//!                     ^  key, claim, client's connection
//! close, refresh, ... | control socket
//! ```
//!
//! `lifecycle` decides and `keeper` acts. `status` and `stats` read the volume's files in the
//! runtime directory, and need neither process.

mod abandoned;
mod channel;
pub mod commands;
mod container;
mod directory;
mod error;
pub mod keeper;
mod launch;
mod lifecycle;
mod log;
mod messages;
mod name;
pub mod open;
mod record;
pub mod registry;
mod sandbox;
pub mod server;
mod snapshot;
pub mod systemd;
mod volume_info;

pub use container::copy_to_memory;
pub use error::{Error, RemoteError, Reply};
pub use launch::THIS_PROGRAM;
pub use lifecycle::CloseMode;
pub use log::log;
pub use name::Name;
pub use record::Record;
pub use snapshot::snapshot;
pub use volume_info::{State, VolumeInfo};

pub use crate::frontend::Tuning;
