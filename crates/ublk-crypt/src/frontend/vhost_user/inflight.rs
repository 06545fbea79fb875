//! Which requests of a ring have been taken but not completed, kept where a crash cannot lose it.
//!
//! The layout is the vhost-user specification's. Only the flags are used, not the counters that
//! order them, because requests in flight on a disk have no order.

use std::fs::File;
use std::io;
use std::sync::atomic::Ordering::{Relaxed, Release};
use std::sync::atomic::{AtomicU8, AtomicU16};

use memmap2::{MmapOptions, MmapRaw};
use nix::fcntl::{FcntlArg, SealFlag, fcntl};
use nix::sys::memfd::{MFdFlags, memfd_create};
use serde::{Deserialize, Serialize};

use crate::sys::Fd;

const ENTRY: usize = 16;

#[repr(C)]
struct Head {
    _features: [AtomicU16; 4],
    version: AtomicU16,
    ring_size: AtomicU16,
    last_completed: AtomicU16,
    used_index: AtomicU16,
}

pub(super) fn record_size(ring_size: u16) -> u64 {
    (size_of::<Head>() + ENTRY * usize::from(ring_size)).next_multiple_of(64) as u64
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct RecordFile {
    pub file: Fd,
    pub offset: u64,
}

impl RecordFile {
    /// The first of `count` empty records.
    pub fn create(count: u16, ring_size: u16) -> io::Result<Self> {
        let file = File::from(memfd_create(
            c"inflight",
            MFdFlags::MFD_CLOEXEC | MFdFlags::MFD_ALLOW_SEALING,
        )?);
        file.set_len(u64::from(count) * record_size(ring_size))?;
        fcntl(&file, FcntlArg::F_ADD_SEALS(SealFlag::F_SEAL_SHRINK | SealFlag::F_SEAL_GROW))?;
        Ok(Self { file: Fd::new(file), offset: 0 })
    }

    pub fn nth(&self, index: u16, ring_size: u16) -> Self {
        Self {
            file: self.file.clone(),
            offset: self.offset.saturating_add(u64::from(index) * record_size(ring_size)),
        }
    }
}

/// The client may write to this too, so nothing read from it is trusted.
pub(super) struct Record {
    mapping: MmapRaw,
    ring_size: u16,
}

impl Record {
    pub fn map(source: &RecordFile, ring_size: u16) -> io::Result<Self> {
        let len = record_size(ring_size);
        if !source.offset.is_multiple_of(8)
            || source.offset.saturating_add(len) > source.file.metadata()?.len()
        {
            return Err(io::Error::other(
                "the record of requests in flight is misaligned or too small",
            ));
        }
        let mapping =
            MmapOptions::new().offset(source.offset).len(len as usize).map_raw(&*source.file)?;
        Ok(Self { mapping, ring_size })
    }

    #[inline]
    fn head(&self) -> &Head {
        // SAFETY: the mapping is aligned and long enough, and the fields are atomics.
        unsafe { &*self.mapping.as_ptr().cast() }
    }

    #[inline]
    fn flag(&self, descriptor: u16) -> &AtomicU8 {
        let offset = size_of::<Head>() + ENTRY * usize::from(descriptor & (self.ring_size - 1));
        // SAFETY: the mask keeps the offset inside the mapping.
        unsafe { AtomicU8::from_ptr(self.mapping.as_mut_ptr().add(offset)) }
    }

    /// Settles a completion that a crash cut short, and lists what is still in flight.
    pub fn recover(&self, used_index: u16) -> Vec<u16> {
        let head = self.head();
        if head.used_index.load(Relaxed) != used_index {
            self.completed(head.last_completed.load(Relaxed), used_index);
        }
        head.ring_size.store(self.ring_size, Relaxed);
        head.version.store(1, Relaxed);
        (0..self.ring_size).filter(|&descriptor| self.flag(descriptor).load(Relaxed) != 0).collect()
    }

    /// Returns false if the request was in flight already.
    #[inline]
    pub fn taken(&self, descriptor: u16) -> bool {
        let fresh = self.flag(descriptor).load(Relaxed) == 0;
        self.flag(descriptor).store(1, Release);
        fresh
    }

    /// Call before the used index moves.
    #[inline]
    pub fn completing(&self, descriptor: u16) {
        self.head().last_completed.store(descriptor, Release);
    }

    /// Call after the used index has moved.
    #[inline]
    pub fn completed(&self, descriptor: u16, used_index: u16) {
        self.flag(descriptor).store(0, Release);
        self.head().used_index.store(used_index, Release);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_crash_at_any_step_of_a_completion_replays_it_only_if_the_client_never_saw_it() {
        for (steps, used_index, expected) in
            [(0, 0, &[3, 5][..]), (1, 0, &[3, 5]), (1, 1, &[3]), (2, 1, &[3])]
        {
            let record = Record::map(&RecordFile::create(1, 8).unwrap(), 8).unwrap();
            assert!(record.taken(3) && record.taken(5) && !record.taken(5));
            if steps > 0 {
                record.completing(5);
            }
            if steps > 1 {
                record.completed(5, 1);
            }
            assert_eq!(record.recover(used_index), expected, "after {steps} steps");
        }
    }
}
