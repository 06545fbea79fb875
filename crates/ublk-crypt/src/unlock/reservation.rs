//! Sharing memory among the commands that derive keys at the same time.
//!
//! Each would find enough memory free, and together they would be killed for lack of it. So each
//! first locks as many bytes of one file as it needs of memory, and only where that much is spare.

use std::fs::{DirBuilder, File};
use std::io;
use std::os::unix::fs::DirBuilderExt;

use crate::daemon::registry;
use crate::sys::file::ByteLock;
use crate::sys::memory::MemoryGauge;
use crate::sys::wait_until;

/// What a command needs beside its work memory.
const OVERHEAD: u64 = 8 << 20;
/// No host gains from more at once, and each place costs a system call to try.
const MOST_AT_ONCE: u64 = 64;

pub(super) struct Reservation {
    _locked: File,
}

impl Reservation {
    pub fn wait_for(bytes: u64) -> io::Result<Self> {
        let folder = registry::root().map_err(io::Error::other)?;
        DirBuilder::new().recursive(true).mode(0o700).create(&folder)?;
        let (file, gauge) = (File::create(folder.join(".keyslot-memory"))?, MemoryGauge::open());
        let needed = bytes + OVERHEAD;
        let try_each_place = || {
            // The first place is always allowed, so that what cannot fit at all is told so.
            let places = (gauge.spare().unwrap_or(u64::MAX) / needed).clamp(1, MOST_AT_ONCE);
            for place in 0..places {
                let range = ByteLock { start: (place * needed) as i64, len: needed as i64 };
                if range.try_take(&file, true)? {
                    return io::Result::Ok(true);
                }
            }
            Ok(false)
        };
        wait_until(try_each_place)?;
        Ok(Self { _locked: file })
    }
}
