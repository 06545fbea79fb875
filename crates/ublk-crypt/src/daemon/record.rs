//! All that is known about an open volume, except its key. It is kept in the runtime directory.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use super::lifecycle::Phase;
use super::name::Name;
use crate::frontend::{Endpoint, Properties, Tuning};
use crate::sys::file::FileId;
use crate::volume::{Access, Geometry, Location};

/// Programs of other versions read it, so it only grows, as messages do.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Record {
    pub name: Name,
    pub location: Location,
    pub store: FileId,
    pub uuid: String,
    /// The header's digest of the volume key.
    pub fingerprint: Vec<u8>,
    /// The same for the header at the start of the store, which a detached volume may not have.
    pub store_fingerprint: Option<Vec<u8>>,
    pub key_bits: usize,
    pub geometry: Geometry,
    pub properties: Properties,
    /// The size that it will have when it is next opened.
    pub pending_size: Option<u64>,
    pub access: Access,
    pub tuning: Tuning,
    /// The engine that the server was last given.
    pub engine: String,
    pub endpoint: Endpoint,
    pub phase: Phase,
    /// What went wrong, if anything has.
    pub trouble: Option<String>,
    /// The process that is connected, and then those that wait to be.
    #[serde(default)]
    pub clients: Vec<i32>,
    #[serde(default)]
    pub deferred_close: bool,
    /// The header had no keyslot even then, so the user has the volume key by other means.
    #[serde(default)]
    pub opened_without_keyslot: bool,
    /// For a volume that holds swap: whether a second server is ready to take over.
    #[serde(default)]
    pub standby: Option<bool>,
    /// Only the first release wrote these three. The shared state and the locks have them now.
    #[serde(default, skip_serializing)]
    pub recovering: bool,
    #[serde(skip_serializing)]
    pub keeper_pid: Option<u32>,
    pub server_pid: Option<u32>,
}

impl Record {
    /// What a client opens.
    pub fn path(&self) -> PathBuf {
        self.endpoint.path(&self.name)
    }

    pub(super) fn set_tuning(&mut self, tuning: Tuning) {
        if let Ok(engine) = tuning.engine() {
            self.engine = engine.name().to_owned();
        }
        self.tuning = tuning;
    }
}
