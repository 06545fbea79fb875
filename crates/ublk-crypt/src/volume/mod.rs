//! A volume: its backing store, the locks on it, and where its data lies.

mod claimed;
mod copy;
mod counters;
mod error;
mod geometry;
mod guard;
pub mod header;
mod locks;
mod partition_table;
mod shared;
mod store;
mod unlocked;
mod write_log;

pub use claimed::{Claimed, Location};
pub use copy::StoreCopy;
pub use counters::{Counters, Kind, Progress, Totals};
pub use error::Error;
pub use geometry::Geometry;
pub use guard::{LOCK_DIRECTORY, ReencryptionGuard};
pub use partition_table::PartitionTable;
pub use shared::{MAX_THREADS, Shared, State};
pub use store::{Access, Store, locate, open_disk};
pub use unlocked::{Policy, Volume};
pub use write_log::{Change, WriteLog, WriteLogReader};
