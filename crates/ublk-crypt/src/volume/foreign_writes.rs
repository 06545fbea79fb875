//! Evidence that another program has written to a store's data.
//!
//! The kernel's notifications cannot tell its writes from ours, or from cryptsetup's to the header,
//! and a false alarm would be costly. So only two things count, which never happen otherwise: the
//! file has been emptied, or our own latest write has been undone.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::sync::OnceLock;

use memmap2::MmapMut;

use super::counters::{Kind, LastWrite};
use super::shared::State;
use super::store::{Access, Store, reopen_for_reading};
use crate::sys::file::FileId;
use crate::sys::truncation::TruncationWatch;

/// Suits O_DIRECT on any store.
const BLOCK: u64 = 4096;

#[derive(Default)]
pub struct ForeignWrites {
    /// `None` for a block device, or where the file cannot be mapped.
    truncation: OnceLock<Option<TruncationWatch>>,
}

impl ForeignWrites {
    /// The first call begins the watch. Each may wait for the store.
    pub fn are_evident(&self, store: &Store, access: Access, state: &State) -> bool {
        let watch = || match store.id {
            FileId::File { .. } => {
                TruncationWatch::new(&reopen_for_reading(store.file(), Access::Buffered).ok()?).ok()
            }
            FileId::Block { .. } => None,
        };
        self.truncation.get_or_init(watch).as_ref().is_some_and(TruncationWatch::has_fired)
            || is_last_write_undone(store, access, state).unwrap_or(false)
    }
}

/// Threads may have overwritten each other's last writes, but not the latest of them all.
fn is_last_write_undone(store: &Store, access: Access, state: &State) -> io::Result<bool> {
    let changes = || {
        let lanes = state
            .threads
            .iter()
            .flat_map(|it| [Kind::Write, Kind::Discard].map(|kind| it.progress(kind)));
        lanes.map(|lane| (lane.in_flight == 0).then_some(lane.finished)).sum::<Option<u64>>()
    };
    let last_writes = || state.threads.each_ref().map(|thread| thread.last_write());
    let (changes_before, expected) = (changes(), last_writes());
    let mut undone = false;
    for write in expected {
        match write {
            LastWrite::None => {}
            LastWrite::Undefined => return Ok(false),
            LastWrite::Landed { position, first_bytes } => {
                if holds(&reopen_for_reading(store.file(), access)?, position, &first_bytes)? {
                    return Ok(false);
                }
                undone = true;
            }
        }
    }
    let stood_still = changes_before.is_some() && changes() == changes_before;
    Ok(undone && stood_still && last_writes() == expected && !state.is_client_away())
}

fn holds(file: &File, position: u64, bytes: &[u8]) -> io::Result<bool> {
    let mut block = MmapMut::map_anon(BLOCK as usize)?;
    let len = file.read_at(&mut block, position - position % BLOCK)?;
    Ok(block[..len].get((position % BLOCK) as usize..).is_some_and(|it| it.starts_with(bytes)))
}
