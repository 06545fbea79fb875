//! A volume with its cipher.

use serde::{Deserialize, Serialize};
use xts_engine::{Backend, Xts};

use super::error::Result;
use super::geometry::Geometry;
use super::shared::Shared;
use super::store::Store;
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
        let cipher =
            Locked::new(|| Xts::with_backend(key, geometry.sector_size as usize, engine))??;
        Ok(Self { store, geometry, policy, cipher, shared })
    }
}
