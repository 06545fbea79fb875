//! The client's memory, as it describes it.

use std::io;

use serde::{Deserialize, Serialize};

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
