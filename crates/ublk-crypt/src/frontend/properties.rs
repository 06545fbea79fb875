//! What every front end presents.

use serde::{Deserialize, Serialize};

use crate::volume::{IoHints, Policy};

/// What a client sees of a disk.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Properties {
    pub size: u64,
    pub logical_block_size: u32,
    pub physical_block_size: u32,
    /// Whether a completed write still needs a flush to be durable.
    pub volatile_cache: bool,
    pub policy: Policy,
    #[serde(default)]
    pub hints: IoHints,
}
