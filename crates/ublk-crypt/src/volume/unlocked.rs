//! A volume with its cipher.

use std::io::Write;
use std::sync::atomic::Ordering::Relaxed;

use serde::{Deserialize, Serialize};
use xts_engine::{Backend, Xts};

use super::error::Result;
use super::geometry::Geometry;
use super::shared::Shared;
use super::store::Store;
use super::write_log::WriteLog;
use crate::luks::VolumeKey;
use crate::secret::Locked;
use crate::sys::Fd;

/// What queues need to serve a volume.
pub struct Volume {
    pub store: Store,
    pub geometry: Geometry,
    pub direct_alignment: Option<u32>,
    pub is_claim_leased: bool,
    pub policy: Policy,
    pub cipher: Locked<Xts>,
    pub shared: Shared,
    /// An eventfd that wakes the keeper.
    pub monitor: Option<Fd>,
    pub write_log: WriteLog,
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
        Ok(Self {
            direct_alignment: store.direct_alignment(),
            is_claim_leased: store.is_claim_leased(),
            store,
            geometry,
            policy,
            cipher,
            shared,
            monitor: None,
            write_log: WriteLog::default(),
        })
    }

    /// An idle volume is not watched, so that it uses no CPU.
    #[inline(always)]
    pub fn wake_monitor(&self) {
        #[cold]
        fn wake(volume: &Volume) {
            if let Some(monitor) = &volume.monitor
                && volume.shared.monitor_asleep.swap(false, Relaxed)
            {
                let _ = (&**monitor).write(&1u64.to_ne_bytes());
            }
        }
        if self.shared.monitor_asleep.load(Relaxed) {
            wake(self);
        }
    }
}
