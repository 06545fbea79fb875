//! What the keeper tells a server to serve, and the same once the server has mapped it.

use std::io;

use serde::{Deserialize, Serialize};

use super::inflight::RecordFile;
use super::memory::GuestMemory;
use super::region::Region;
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
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct DeviceConfig {
    /// The server holds this so that the client stays connected if the keeper dies.
    pub connection: Option<Fd>,
    pub(super) features: u64,
    pub(super) regions: Vec<Region>,
    pub(super) rings: Vec<RingConfig>,
}

#[derive(Default)]
pub struct MappedDevice {
    pub config: DeviceConfig,
    pub(super) memory: GuestMemory,
}

impl MappedDevice {
    /// Reuses the mappings of `self` where it can, since their pages are already faulted in.
    pub fn succeeded_by(&self, config: DeviceConfig) -> io::Result<Self> {
        Ok(Self { memory: self.memory.remapped(&config.regions)?, config })
    }
}
