//! The state that outlives a server: a mapped file that the keeper, the server and `stats` share.

use std::fs::File;
use std::io;
use std::ops::Deref;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

use memmap2::{MmapMut, MmapRaw};

use super::counters::{Counters, Kind, Totals};

/// The most queue threads that a volume may have.
pub const MAX_THREADS: usize = 32;

/// Changing this layout needs a new protocol version.
#[repr(C)]
pub struct State {
    /// How many bytes of data may be reached.
    pub size: AtomicU64,
    pub restarts: AtomicU64,
    /// Once set, every request fails.
    pub halted: AtomicBool,
    /// Once set, every flush fails: the kernel has dropped writes, and says so only once.
    pub flush_failed: AtomicBool,
    pub threads: [Counters; MAX_THREADS],
}

impl State {
    pub fn size(&self) -> u64 {
        self.size.load(Relaxed)
    }

    pub fn requests(&self) -> u64 {
        self.totals().iter().map(|totals| totals.requests).sum()
    }

    pub fn totals(&self) -> [Totals; Kind::ALL.len()] {
        Kind::ALL.map(|kind| Totals::of(&self.threads, kind))
    }
}

pub struct Shared(MmapRaw);

impl Shared {
    pub const FILE_SIZE: u64 = size_of::<State>() as u64;

    pub fn map(file: &File) -> io::Result<Self> {
        match file.metadata()?.len() {
            Self::FILE_SIZE => MmapRaw::map_raw(file).map(Self),
            _ => Err(io::Error::other("the volume was opened by another version of ublk-crypt")),
        }
    }

    /// For a volume that lives in one process.
    pub fn private() -> io::Result<Self> {
        Ok(Self(MmapMut::map_anon(size_of::<State>())?.into()))
    }
}

impl Deref for Shared {
    type Target = State;

    fn deref(&self) -> &State {
        // SAFETY: the mapping is page-aligned and long enough. It starts as zeros, and is changed
        // only through these atomics.
        unsafe { &*self.0.as_ptr().cast() }
    }
}
