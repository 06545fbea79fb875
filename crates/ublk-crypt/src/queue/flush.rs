//! Requests that carry no data: flush and discard.

use std::sync::atomic::Ordering::Relaxed;

use io_uring::opcode;
use io_uring::types::FsyncFlags;
use nix::errno::Errno;
use nix::fcntl::{FallocateFlags, fallocate};

use super::request::{Outcome, Tag};
use super::ring::STORE_FILE;
use super::state::{DISCARD, FLUSH, Queue};
use crate::sys::file::{FileId, discard_blocks};
use crate::volume::{Access, Change, Kind};

const BLOCK_URING_CMD_DISCARD: u32 = 0x1200;
const PUNCH: FallocateFlags =
    FallocateFlags::FALLOC_FL_PUNCH_HOLE.union(FallocateFlags::FALLOC_FL_KEEP_SIZE);
/// No block device has larger logical blocks than this.
const LARGEST_BLOCK: u64 = 4096;

impl Queue<'_> {
    pub(super) fn start_flush(&mut self, tag: Tag) {
        if self.volume.policy.read_only {
            return self.finish(tag, Ok(()));
        }
        self.flushes.waiting.push(tag);
        self.run_next_flush();
    }

    fn run_next_flush(&mut self) {
        if !self.flushes.running.is_empty() || self.flushes.waiting.is_empty() {
            return;
        }
        std::mem::swap(&mut self.flushes.running, &mut self.flushes.waiting);
        if self.config.access == Access::Inline {
            return self.flush_completed(nix::unistd::fdatasync(&self.store));
        }
        let entry = opcode::Fsync::new(STORE_FILE).flags(FsyncFlags::DATASYNC).build();
        // SAFETY: the entry points to no memory.
        unsafe { self.ring.push(&entry.user_data(FLUSH)) };
    }

    pub(super) fn flush_completed(&mut self, outcome: Outcome) {
        if let Err(error) = outcome {
            self.volume.shared.note_store_error(Kind::Flush, error);
        }
        let failed_before = self.volume.shared.flush_failed.fetch_or(outcome.is_err(), Relaxed);
        let outcome = outcome.and(if failed_before { Err(Errno::EIO) } else { Ok(()) });
        while let Some(tag) = self.flushes.running.pop() {
            self.finish(tag, outcome);
        }
        self.run_next_flush();
    }

    /// The part of the request that the store can discard, as an offset and a length.
    fn discard_range(&self, tag: Tag) -> (u64, u64) {
        let job = &self.jobs[usize::from(tag)];
        let start = job.next.in_store(self.volume);
        let end = start + job.request.len;
        match (self.volume.store.id, self.config.access) {
            // Without O_DIRECT, the device's blocks may be larger than the request's alignment.
            (FileId::Block { .. }, Access::Buffered) => {
                let start = start.next_multiple_of(LARGEST_BLOCK);
                (start, (end - end % LARGEST_BLOCK).saturating_sub(start))
            }
            _ => (start, job.request.len),
        }
    }

    pub(super) fn start_discard(&mut self, tag: Tag) {
        let (start, len) = self.discard_range(tag);
        let entry = match self.volume.store.id {
            _ if len == 0 => return self.finish(tag, Ok(())),
            FileId::File { .. } if self.config.access == Access::Inline => {
                let outcome = fallocate(&self.store, PUNCH, start as i64, len as i64);
                return self.discard_completed(tag, outcome);
            }
            FileId::File { .. } => {
                opcode::Fallocate::new(STORE_FILE, len).offset(start).mode(PUNCH.bits()).build()
            }
            FileId::Block { .. } => {
                let command = u128::from(len).to_le_bytes();
                opcode::UringCmd16::new(STORE_FILE, BLOCK_URING_CMD_DISCARD)
                    .addr(Some(start))
                    .cmd(command)
                    .build()
            }
        };
        // SAFETY: the entry points to no memory.
        unsafe { self.ring.push(&entry.user_data(DISCARD | u64::from(tag))) };
    }

    pub(super) fn discard_completed(&mut self, tag: Tag, outcome: Outcome) {
        let (start, len) = self.discard_range(tag);
        let outcome = match (outcome, self.volume.store.id) {
            // Older kernels lack the ring command, and it gives up on ranges that would block.
            (Err(Errno::EOPNOTSUPP | Errno::EAGAIN), FileId::Block { .. }) => {
                discard_blocks(&self.store, start, len)
            }
            _ => outcome,
        };
        if outcome.is_ok() {
            self.volume.write_log.record(&self.volume.shared, start, Change::Discarded(len));
        }
        self.finish(tag, outcome);
    }
}
