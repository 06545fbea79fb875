//! Requests that carry no data: flush and discard.

use std::sync::atomic::Ordering::Relaxed;

use nix::errno::Errno;
use nix::fcntl::{FallocateFlags, fallocate};

use super::request::{Outcome, Tag};
use super::ring::{Operation, RETRY_TIMER, Ring, was_not_tried};
use super::state::{DISCARD, FLUSH, FLUSH_RETRY, Queue};
use crate::sys::file::{FileId, discard_blocks};
use crate::volume::{Access, Change, Kind};

const PUNCH: FallocateFlags =
    FallocateFlags::FALLOC_FL_PUNCH_HOLE.union(FallocateFlags::FALLOC_FL_KEEP_SIZE);

impl<R: Ring> Queue<'_, R> {
    pub(super) fn start_flush(&mut self, tag: Tag) {
        if self.volume.policy.read_only {
            return self.finish(tag, Ok(()));
        }
        self.jobs[usize::from(tag)].timing.sent_to_store();
        self.flushes.waiting.push(tag);
        self.run_next_flush();
    }

    fn run_next_flush(&mut self) {
        if !self.flushes.running.is_empty() || self.flushes.waiting.is_empty() {
            return;
        }
        std::mem::swap(&mut self.flushes.running, &mut self.flushes.waiting);
        self.send_flush();
    }

    pub(super) fn send_flush(&mut self) {
        match self.config.access {
            Access::Inline => self.flush_completed(nix::unistd::fdatasync(&self.store)),
            // SAFETY: the operation has no memory.
            _ => unsafe { self.ring.start(FLUSH, Operation::Flush) },
        }
    }

    pub(super) fn flush_completed(&mut self, outcome: Outcome) {
        if let Err(error) = outcome {
            // Neither says that a write was lost.
            if was_not_tried(error) || error == Errno::EINTR {
                return self.ring.start_timer(FLUSH_RETRY, &RETRY_TIMER);
            }
            self.volume.shared.note_store_error(Kind::Flush, error);
        }
        let failed_before = self.volume.shared.flush_failed.fetch_or(outcome.is_err(), Relaxed);
        let outcome = outcome.and(if failed_before { Err(Errno::EIO) } else { Ok(()) });
        while let Some(tag) = self.flushes.running.pop() {
            self.jobs[usize::from(tag)].timing.back_from_store();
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
                let block = self.volume.direct_alignment.map_or(4096, u64::from);
                let start = start.next_multiple_of(block);
                (start, (end - end % block).saturating_sub(start))
            }
            _ => (start, job.request.len),
        }
    }

    pub(super) fn start_discard(&mut self, tag: Tag) {
        let (start, len) = self.discard_range(tag);
        if len == 0 {
            return self.finish(tag, Ok(()));
        }
        self.jobs[usize::from(tag)].timing.sent_to_store();
        let operation = match self.volume.store.id {
            FileId::File { .. } if self.config.access == Access::Inline => {
                let outcome = fallocate(&self.store, PUNCH, start as i64, len as i64);
                return self.discard_completed(tag, outcome);
            }
            FileId::File { .. } => Operation::PunchHole { start, len },
            FileId::Block { .. } => Operation::DiscardBlocks { start, len },
        };
        // SAFETY: the operation has no memory.
        unsafe { self.ring.start(DISCARD | u64::from(tag), operation) };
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
        self.jobs[usize::from(tag)].timing.back_from_store();
        if outcome.is_ok() {
            self.volume.write_log.record(&self.volume.shared, start, Change::Discarded(len));
        }
        self.finish(tag, outcome);
    }
}
