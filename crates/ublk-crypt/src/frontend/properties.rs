//! What every front end presents, and the memory that it may use for that.

use serde::{Deserialize, Serialize};

use crate::volume::Policy;

/// The I/O buffers of all of a volume's queues fit in this, unless options ask for more.
pub(super) const BUFFER_BUDGET: usize = 32 << 20;

/// What a client sees of a disk.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Properties {
    pub size: u64,
    pub logical_block_size: u32,
    pub physical_block_size: u32,
    /// Whether a completed write still needs a flush to be durable.
    pub volatile_cache: bool,
    pub policy: Policy,
}
