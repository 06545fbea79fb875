//! Copying a store's bytes as they are, a step at a time.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use memmap2::MmapMut;
use nix::errno::Errno;
use nix::fcntl::PosixFadviseAdvice::POSIX_FADV_DONTNEED;
use nix::fcntl::{FallocateFlags, fallocate, posix_fadvise};
use nix::unistd::{Whence, lseek};

use super::store::{Access, reopen_for_reading};
use super::write_log::Change;
use crate::error::IoContext;
use crate::luks::Source;
use crate::sys::file::{clone_range, finish_writeback};
use crate::sys::output::{Writeback, write_sparsely};

/// Suits O_DIRECT and cloning on any filesystem.
const BLOCK: u64 = 4096;
const COPY_STEP: usize = 1 << 20;
/// The store's writers wait while a range is cloned.
const CLONE_STEP: u64 = 16 << 20;
const SETTLE_STEP: u64 = 8 << 20;

pub struct StoreCopy<'a> {
    source: File,
    target: &'a File,
    size: u64,
    buffer: MmapMut,
    /// Until the filesystem refuses.
    cloning: bool,
    writeback: Writeback,
    /// Up to here.
    settled: u64,
}

impl<'a> StoreCopy<'a> {
    /// `target` is empty. The store is read as its server reads it, so that no cache is in between.
    pub fn new(store: &File, access: Access, target: &'a File) -> io::Result<Self> {
        let source = reopen_for_reading(store, access)?;
        let size = source.size()?;
        target.set_len(size).doing("cannot write the snapshot")?;
        Ok(Self {
            source,
            target,
            size,
            buffer: MmapMut::map_anon(COPY_STEP)?,
            cloning: true,
            writeback: Writeback::default(),
            settled: 0,
        })
    }

    pub fn size(&self) -> u64 {
        self.size
    }

    /// The next range to [`copy`](Self::copy), which takes in any hole at `start`.
    pub fn next_range(&self, start: u64, end: u64) -> Range<u64> {
        let start = start - start % BLOCK;
        let step = if self.cloning { CLONE_STEP } else { COPY_STEP as u64 };
        start..(self.next_data(start) + step).min(end.next_multiple_of(BLOCK)).min(self.size)
    }

    fn next_data(&self, start: u64) -> u64 {
        match lseek(&self.source, start as i64, Whence::SeekData) {
            Ok(data) => data as u64 - data as u64 % BLOCK,
            Err(Errno::ENXIO) => self.size,
            // A block device tells nothing of its holes.
            Err(_) => start,
        }
    }

    pub fn copy(&mut self, range: Range<u64>) -> io::Result<()> {
        // A hole may have been filled since the range was chosen.
        let mut start = self.next_data(range.start);
        if start < range.end && self.cloning {
            self.cloning = clone_range(&self.source, self.target, start..range.end).is_ok();
        }
        while start < range.end && !self.cloning {
            let len = (range.end - start).min(COPY_STEP as u64) as usize;
            self.copy_step(start, len)?;
            start = self.next_data(start + len as u64).max(start + len as u64);
        }
        self.writeback.advance(self.target, range.end);
        let settled = range.end.saturating_sub(2 * SETTLE_STEP);
        if settled >= self.settled + SETTLE_STEP {
            self.settle(self.settled..settled)?;
            self.settled = settled;
        }
        Ok(())
    }

    /// Sends a range to the disk, and out of the page cache. There a small write would dirty a
    /// large folio, and the kernel would soon throttle us, and so the volume's clients.
    pub fn settle(&self, range: Range<u64>) -> io::Result<()> {
        let len = range.end - range.start;
        finish_writeback(self.target, range.start, len).doing("cannot write the snapshot")?;
        Ok(posix_fadvise(self.target, range.start as i64, len as i64, POSIX_FADV_DONTNEED)?)
    }

    /// Ranges to [`settle`](Self::settle), which cover the copy.
    pub fn parts(&self) -> impl Iterator<Item = Range<u64>> {
        (0..self.size).step_by(SETTLE_STEP as usize).map(|start| start..start + SETTLE_STEP)
    }

    fn copy_step(&mut self, start: u64, len: usize) -> io::Result<()> {
        let buffer = &mut self.buffer[..len.next_multiple_of(BLOCK as usize)];
        let mut filled = 0;
        while filled < len {
            match self.source.read_at(&mut buffer[filled..], start + filled as u64) {
                Ok(0) => Err(io::ErrorKind::UnexpectedEof.into()),
                read => read.map(|count| filled += count),
            }
            .doing("cannot read the backing store")?;
        }
        // Ciphertext is never all zeros, so such a block is a hole, and stays one.
        write_sparsely(self.target, &buffer[..len], start).doing("cannot write the snapshot")
    }

    /// Follows a change to a part that has been copied.
    pub fn apply(&self, position: u64, change: Change<'_>) -> io::Result<()> {
        const PUNCH: FallocateFlags =
            FallocateFlags::FALLOC_FL_PUNCH_HOLE.union(FallocateFlags::FALLOC_FL_KEEP_SIZE);
        match change {
            Change::Written(data) => self.target.write_all_at(data, position),
            Change::Discarded(len) => {
                match fallocate(self.target, PUNCH, position as i64, len as i64) {
                    // What a discarded range holds is not defined.
                    Err(Errno::EOPNOTSUPP) => Ok(()),
                    outcome => outcome.map_err(Into::into),
                }
            }
        }
        .doing("cannot write the snapshot")
    }
}
