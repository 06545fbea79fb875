//! The two processes behind an open volume, and the commands that reach them.
//!
//! ```text
//! open --handoff--> keeper --setup--> server --> queues
//!                     ^  key, claim, client's connection
//! close, refresh, ... | control socket
//! ```
//!
//! `status` and `stats` read the volume's files in the runtime directory and need neither process.

mod channel;
pub mod commands;
pub mod keeper;
mod launch;
mod log;
mod messages;
pub mod open;
mod publish;
mod record;
pub mod registry;
mod sandbox;
pub mod server;
pub mod systemd;
mod teardown;

pub use launch::THIS_PROGRAM;
pub use log::log;
pub use record::{Endpoint, Name, Phase, Record, Tuning};
pub use registry::{State, VolumeInfo};

pub type Error = crate::failure::Failure;
