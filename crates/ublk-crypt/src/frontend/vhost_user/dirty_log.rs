//! The bitmap of guest pages that we have written, which a migration sends again.

use std::io;
use std::os::unix::fs::FileExt;
use std::sync::atomic::AtomicU8;
use std::sync::atomic::Ordering::Release;

use memmap2::{MmapOptions, MmapRaw};
use serde::{Deserialize, Serialize};

use crate::sys::Fd;

/// Fixed by the protocol, whatever the size of the host's pages.
const PAGE: u64 = 4096;
/// Covers 32 TiB of guest addresses.
const LARGEST: u64 = 1 << 30;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct DirtyLogFile {
    pub file: Fd,
    pub offset: u64,
    pub size: u64,
}

impl DirtyLogFile {
    pub fn check(&self) -> io::Result<()> {
        let end = self.offset.saturating_add(self.size);
        match (1..=LARGEST).contains(&self.size) && end <= self.file.metadata()?.len() {
            true => Ok(()),
            false => {
                Err(io::Error::other("the dirty log is empty, over 1 GiB or larger than its file"))
            }
        }
    }

    pub fn mark_all(&self) -> io::Result<()> {
        const ONES: [u8; 4096] = [0xff; 4096];
        (0..self.size).step_by(ONES.len()).try_for_each(|at| {
            let len = ONES.len().min((self.size - at) as usize);
            self.file.write_all_at(&ONES[..len], self.offset + at)
        })
    }
}

pub(super) struct DirtyLog(MmapRaw);

impl DirtyLog {
    pub fn map(source: &DirtyLogFile) -> io::Result<Self> {
        source.check()?;
        MmapOptions::new()
            .offset(source.offset)
            .len(source.size as usize)
            .map_raw(&*source.file)
            .map(Self)
    }

    /// Call after the write, or the client may copy the page and clear its bit in between.
    #[cold]
    pub fn mark(&self, address: u64, len: u64) {
        let end = address.saturating_add(len).div_ceil(PAGE).min(8 * self.0.len() as u64);
        for page in (address / PAGE..end).filter(|_| len > 0) {
            // SAFETY: `end` keeps the byte inside the mapping, which the client too uses atomically.
            unsafe { AtomicU8::from_ptr(self.0.as_mut_ptr().add(page as usize / 8)) }
                .fetch_or(1 << (page % 8), Release);
        }
    }
}
