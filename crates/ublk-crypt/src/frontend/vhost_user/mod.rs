//! The vhost-user-blk front end.
//!
//! The keeper talks to the client ([`Connection`]) and keeps what it has said. Whenever that
//! changes what should be served, the server is sent the whole of it ([`Wiring`]), and each
//! worker drains and attaches afresh. A new server is sent the same, so it needs nothing from the
//! client.

mod connection;
mod device;
mod inflight;
mod memory;
mod polling;
mod request;
mod socket;
mod vring;
mod wire;
mod wiring;
mod worker;

pub use connection::{Answer, Connection};
pub use device::Device;
pub use memory::GuestMemory;
pub use request::{Action, Chain};
pub use socket::SocketSpec;
pub use wire::Error as WireError;
pub use wiring::{Attachment, Region, Wiring};
pub use worker::{Rewire, WorkerConfig, serve};

use super::BUFFER_BUDGET;
use crate::queue::Layout;

/// The protocol numbers queues with one byte.
pub const MAX_QUEUES: u16 = 256;
pub const DEFAULT_DEPTH: u16 = 128;
pub const DEFAULT_MOST_THREADS: usize = 8;

/// Each of `threads` workers gets an equal share of the buffers.
pub fn layout(threads: usize) -> Layout {
    Layout::Pool { bytes: BUFFER_BUDGET / threads.max(2) }
}
