//! The vhost-user-blk front end.
//!
//! The keeper talks to the client and keeps what it has said ([`Clients`]). Whenever that changes
//! what should be served, the server is sent the whole of it ([`DeviceConfig`]), and each worker
//! drains and attaches afresh. A new server is sent the same, so it needs nothing from the client.

mod clients;
mod config;
mod connection;
mod device;
mod dirty_log;
mod frontend;
mod inflight;
#[cfg(test)]
mod loom_atomics;
mod memory;
#[cfg(test)]
mod ordering_tests;
mod region;
mod request;
mod socket;
mod vring;
mod wire;
mod worker;

pub use clients::Clients;
pub use config::{Activity, DeviceConfig, MappedDevice};
pub use memory::GuestMemory;
pub use region::Region;
pub use request::{Action, Chain};
pub use socket::SocketSpec;
pub use worker::Reconfigure;
