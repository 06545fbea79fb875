//! A volume: its backing store, the locks on it, and where its data lies.

mod claimed;
mod counters;
mod error;
mod geometry;
mod guard;
pub mod header;
mod shared;
mod store;
mod unlocked;

pub use claimed::{Claimed, Location};
pub use counters::{Counters, Kind, Progress, Totals};
pub use error::Error;
pub use geometry::Geometry;
pub use guard::{LOCK_DIRECTORY, ReencryptionGuard};
pub use shared::{MAX_THREADS, Shared, State};
pub use store::{Access, Store, locate, open_disk};
pub use unlocked::{Policy, Volume};
