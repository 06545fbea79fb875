//! What the keeper tells a server to serve, and the same once the server has mapped it.

use std::io;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::dirty_log::{DirtyLog, DirtyLogFile};
use super::inflight::RecordFile;
use super::memory::GuestMemory;
use super::region::Region;
use crate::queue::Span;
use crate::sys::Fd;

/// Where a split virtqueue lies, in guest addresses.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct RingLayout {
    pub size: u16,
    pub descriptors: u64,
    pub available: u64,
    pub used: u64,
}

impl RingLayout {
    /// The address, length and alignment of each part.
    pub fn parts(self) -> [(u64, u64, u64); 3] {
        let size = u64::from(self.size);
        [
            (self.descriptors, 16 * size, 16),
            (self.available, 6 + 2 * size, 2),
            (self.used, 6 + 8 * size, 4),
        ]
    }

    pub fn fits(self, regions: &[Region]) -> bool {
        self.size > 0
            && self.parts().iter().all(|&(address, len, alignment)| {
                address.is_multiple_of(alignment)
                    && regions.iter().any(|region| region.holds(address, len))
            })
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct RingConfig {
    pub index: u16,
    pub layout: RingLayout,
    pub kick: Fd,
    pub call: Option<Fd>,
    pub record: RecordFile,
    /// Where in the dirty log the used ring is, if writes to it are logged.
    pub used_in_log: Option<u64>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct DeviceConfig {
    /// The server holds this so that the client stays connected if the keeper dies.
    pub connection: Option<Fd>,
    pub(super) features: u64,
    pub(super) regions: Vec<Region>,
    pub(super) rings: Vec<RingConfig>,
    pub(super) dirty_log: Option<DirtyLogFile>,
    /// The client has stopped its rings before.
    #[serde(default)]
    pub(super) has_paused: bool,
    /// The client has just taken memory away, and may be about to put it back in another shape.
    #[serde(default)]
    pub(super) memory_removed: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Activity {
    Running {
        first_time: bool,
    },
    /// As at a migration's switch-over, which looks no different.
    Paused,
    /// There is no client, or it has not started yet.
    Idle,
}

impl DeviceConfig {
    pub fn activity(&self) -> Activity {
        match (self.rings.is_empty(), self.has_paused) {
            (false, paused) => Activity::Running { first_time: !paused },
            (true, true) => Activity::Paused,
            (true, false) => Activity::Idle,
        }
    }

    pub fn without_rings(&self) -> Self {
        Self { rings: Vec::new(), ..self.clone() }
    }
}

#[derive(Default)]
pub struct MappedDevice {
    pub config: DeviceConfig,
    pub(super) memory: GuestMemory,
    pub(super) dirty_log: Option<Arc<DirtyLog>>,
}

impl MappedDevice {
    /// Reuses the mappings of `self` where it can, since their pages are already faulted in.
    pub fn succeeded_by(&self, config: DeviceConfig) -> io::Result<Self> {
        let dirty_log = config.dirty_log.as_ref().map(DirtyLog::map).transpose()?.map(Arc::new);
        Ok(Self { memory: self.memory.remapped(&config.regions)?, dirty_log, config })
    }

    /// Every write to the client's memory, apart from its rings, is followed by this.
    #[inline]
    pub(super) fn wrote(&self, spans: &[Span]) {
        if let Some(log) = &self.dirty_log {
            spans.iter().for_each(|&span| self.mark(log, span));
        }
    }

    #[cold]
    #[inline(never)]
    fn mark(&self, log: &DirtyLog, span: Span) {
        self.memory.addresses_of(span).for_each(|address| log.mark(address, span.len as u64));
    }
}
