//! What a keeper says of its volume.

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Phase {
    Opening,
    Active,
    /// The server is finishing its requests, and still has the key.
    Suspending,
    Suspended,
    /// Clients are cut off, and the last flush is under way.
    Closing,
    /// Requests fail until the volume is closed and opened again.
    Failed,
    /// Requests wait for a server. It also stands for any phase that a later version adds.
    #[serde(other)]
    Recovering,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Status {
    pub phase: Phase,
    /// All that is wrong, the worst first.
    pub reasons: Vec<String>,
    /// The volume closes as soon as it is unused.
    pub deferred_close: bool,
    /// Whether a standby server is ready, if the volume needs one.
    pub standby: Option<bool>,
}
