//! A volume: its backing store, the locks on it, and where its data lies.

mod claimed;
mod counters;
mod geometry;
mod guard;
pub mod header;
mod shared;
mod store;

use serde::{Deserialize, Serialize};
use xts_engine::{Backend, Xts};

pub use claimed::{Claimed, Location};
pub use counters::{Counters, Kind, Totals};
pub use geometry::Geometry;
pub use guard::{LOCK_DIRECTORY, ReencryptionGuard};
pub use shared::{MAX_THREADS, Shared};
pub use store::{Access, Store, locate, open_disk};

use crate::failure::{Exit, Result};
use crate::luks::VolumeKey;
use crate::secret::Locked;

/// What queues need to serve a volume.
pub struct Volume {
    pub store: Store,
    pub geometry: Geometry,
    pub policy: Policy,
    pub cipher: Locked<Xts>,
    pub shared: Shared,
}

/// Which requests a volume accepts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Policy {
    pub read_only: bool,
    pub allow_discards: bool,
}

impl Volume {
    pub fn new(
        store: Store,
        geometry: Geometry,
        policy: Policy,
        shared: Shared,
        key: &VolumeKey,
        engine: Backend,
    ) -> Result<Self> {
        let cipher = Locked::new(|| Xts::with_backend(key, geometry.sector_size as usize, engine))?
            .map_err(|error| Exit::Invalid.because(error))?;
        Ok(Self { store, geometry, policy, cipher, shared })
    }
}
