//! What the keeper tells a server to serve, and the same once the server has mapped it.

use std::io;

use serde::{Deserialize, Serialize};

use super::GuestMemory;
use super::inflight::RecordFile;
use crate::sys::Fd;

/// A piece of the client's memory.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Region {
    pub file: Fd,
    pub file_offset: u64,
    pub guest_address: u64,
    /// Where the client process has it mapped.
    pub client_address: u64,
    pub size: u64,
}

impl Region {
    /// Touching a mapping past the end of its file would kill the server.
    pub(super) fn check(&self) -> io::Result<()> {
        let available = self.file.metadata()?.len();
        let backed = self.file_offset.checked_add(self.size).is_some_and(|end| end <= available);
        let aligned = self.file_offset % 16 == self.guest_address % 16;
        match self.size > 0
            && backed
            && aligned
            && self.guest_address.checked_add(self.size).is_some()
        {
            true => Ok(()),
            false => Err(io::Error::other(
                "a memory region is empty, misaligned or larger than its file",
            )),
        }
    }

    pub(super) fn to_guest(&self, client_address: u64) -> Option<u64> {
        let offset =
            client_address.checked_sub(self.client_address).filter(|&offset| offset < self.size)?;
        Some(self.guest_address + offset)
    }

    pub(super) fn holds(&self, address: u64, len: u64) -> bool {
        address
            .checked_sub(self.guest_address)
            .is_some_and(|offset| offset.saturating_add(len) <= self.size)
    }

    pub(super) fn overlaps(&self, other: &Self) -> bool {
        self.holds(other.guest_address, 1) || other.holds(self.guest_address, 1)
    }
}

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
pub(super) struct RingWiring {
    pub index: u16,
    pub layout: RingLayout,
    pub kick: Fd,
    pub call: Option<Fd>,
    pub record: RecordFile,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Wiring {
    /// The server holds this so that the client stays connected if the keeper dies.
    pub connection: Option<Fd>,
    pub(super) features: u64,
    pub(super) regions: Vec<Region>,
    pub(super) rings: Vec<RingWiring>,
}

#[derive(Default)]
pub struct Attachment {
    pub wiring: Wiring,
    pub(super) memory: GuestMemory,
}

impl Attachment {
    /// Reuses the mappings of `self` where it can, since their pages are already faulted in.
    pub fn succeeded_by(&self, wiring: Wiring) -> io::Result<Self> {
        Ok(Self { memory: self.memory.remapped(&wiring.regions)?, wiring })
    }
}
