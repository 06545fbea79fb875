//! The volume plugin for Docker and Podman: their protocol and their habits, over `volumes`.
//!
//! `server` speaks HTTP and `protocol` JSON. [`Plugin`] acts on each call, with keys found by name
//! and a record of who has asked for each volume.

mod engine;
mod error;
mod keys;
mod known_names;
mod maintain;
mod options;
mod plugin;
mod protocol;
mod reconcile;
mod server;
#[cfg(test)]
mod tests;
mod users;

pub use engine::Engine;
pub use error::Error;
pub use keys::Keys;
pub use plugin::{Plugin, Policy};
pub use server::serve;
