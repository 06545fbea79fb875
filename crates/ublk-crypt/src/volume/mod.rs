//! A volume: its backing store, the locks on it, and where its data lies.

mod claimed;
mod copy;
mod counters;
mod error;
mod foreign_writes;
mod geometry;
mod guard;
pub mod header;
mod locks;
mod loop_devices;
pub mod network;
mod partition_table;
mod shared;
mod store;
mod topology;
mod unlocked;
mod write_log;
mod write_log_reader;

pub use claimed::{Claimed, Location};
pub use copy::StoreCopy;
pub use counters::{Counters, Kind, LastWrite, Progress, TIMED_ONE_IN, Times, Totals};
pub use error::Error;
pub use foreign_writes::ForeignWrites;
pub use geometry::Geometry;
pub use guard::{LOCK_DIRECTORY, ReencryptionGuard};
pub use loop_devices::{loop_device_on, loop_devices};
pub use partition_table::PartitionTable;
pub use shared::{MAX_THREADS, Shared, State};
pub use store::{Access, Store, locate, open_disk};
pub use topology::{IoHints, Topology};
pub use unlocked::{Policy, Volume};
pub use write_log::{Change, WriteLog};
pub use write_log_reader::WriteLogReader;
