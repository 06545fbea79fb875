//! The keeper process: it holds all that must outlive a server, and does what
//! [`lifecycle`](super::lifecycle) decides.
//!
//! Its loop never waits for the store, the kernel or a server. Whatever might runs as a task on a
//! thread of its own, so commands and deaths are dealt with however long a store stalls.

mod control;
mod event_loop;
mod inspect;
mod memory_reserve;
mod monitor;
mod open_volume;
mod servers;
mod startup;
mod tasks;
mod watch;

pub use startup::main;
