//! The state that outlives a server: a mapped file that the keeper, the server and `stats` share.

use std::fs::File;
use std::io;
use std::ops::Deref;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicI32, AtomicU8, AtomicU32, AtomicU64};

use memmap2::{MmapMut, MmapRaw};
use nix::errno::Errno;

use super::counters::{Counters, Kind, LastWrite, Progress, Totals};

/// The most queue threads that a volume may have.
pub const MAX_THREADS: usize = 32;

/// Every version maps the same file, so a new field goes where there was padding, and starts as 0.
#[repr(C)]
pub struct State {
    /// How many bytes of data may be reached.
    pub size: AtomicU64,
    pub restarts: AtomicU64,
    /// Once set, every request fails.
    pub halted: AtomicBool,
    /// Once set, every flush fails: the kernel has dropped writes, and says so only once.
    pub flush_failed: AtomicBool,
    /// The kernel has been told to recover the disk, and has not been told that it is done.
    pub recovery_begun: AtomicBool,
    /// The keeper has stopped sampling the counters, and wants to be woken by the next request.
    pub monitor_asleep: AtomicBool,
    /// For each kind of request, the store's last errno, until such requests succeed again.
    pub store_errors: [AtomicI32; Kind::ALL.len()],
    /// A snapshot has read, or is reading, the store up to here.
    pub copied_up_to: AtomicU64,
    /// A bit for each worker whose writes are waiting for space in the store.
    pub waiting_for_space: AtomicU32,
    /// A client's requests are waiting for another volume on the same store to stop writing.
    pub awaiting_write_turn: AtomicBool,
    /// The last client's requests were too small for O_DIRECT.
    pub buffered: AtomicBool,
    /// Counts the client's departures and arrivals. It is odd while the client may be on another host.
    pub migrations: AtomicU8,
    /// The kernel sends this server no more requests, so it can finish all that it has before it ends.
    pub quiesced: AtomicBool,
    /// Another program has been found to have written to the data.
    pub foreign_write: AtomicBool,
    /// The kernel swaps to the volume, so the keeper decides its threads' priority.
    pub holds_swap: AtomicBool,
    pub threads: [Counters; MAX_THREADS],
}

const _: () = assert!(std::mem::offset_of!(State, threads) == 64 && size_of::<State>() == 286_784);

impl State {
    pub fn size(&self) -> u64 {
        self.size.load(Relaxed)
    }

    pub fn is_client_away(&self) -> bool {
        self.migrations.load(SeqCst) % 2 == 1
    }

    pub fn set_client_away(&self, away: bool) {
        self.migrations.fetch_add((away != self.is_client_away()).into(), SeqCst);
    }

    /// For when the store may hold writes that no thread has recorded. No write may be in flight.
    pub fn forget_last_writes(&self) {
        self.threads.iter().for_each(|thread| thread.set_last_write(LastWrite::None));
    }

    #[cold]
    pub fn note_store_error(&self, kind: Kind, error: Errno) {
        self.store_errors[kind as usize].store(error as i32, Relaxed);
    }

    pub fn store_error(&self, kind: Kind) -> Option<Errno> {
        let errno = self.store_errors[kind as usize].load(Relaxed);
        (errno != 0).then(|| Errno::from_raw(errno))
    }

    pub fn describe_store_error(&self, kind: Kind) -> Option<String> {
        Some(format!("the backing store failed a {} ({})", kind.name(), self.store_error(kind)?))
    }

    /// Of each thread, for each kind of request.
    pub fn progress(&self) -> impl Iterator<Item = Progress> {
        self.threads.iter().flat_map(|thread| Kind::ALL.map(|kind| thread.progress(kind)))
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
