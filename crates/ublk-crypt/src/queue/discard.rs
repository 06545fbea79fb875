//! Discards. One can take the store minutes, so none is waited for on a queue's own thread.

use nix::errno::Errno;
use nix::fcntl::{FallocateFlags, fallocate};

use super::discarder::BlockingDiscard;
use super::request::{Outcome, Tag};
use super::ring::{Operation, RETRY_TIMER, Ring, was_not_tried};
use super::state::{BLOCKING_DISCARD, DISCARD, DISCARD_RETRY, Queue};
use crate::sys::file::FileId;
use crate::volume::{Access, Change, LastWrite};

const PUNCH: FallocateFlags =
    FallocateFlags::FALLOC_FL_PUNCH_HOLE.union(FallocateFlags::FALLOC_FL_KEEP_SIZE);

impl<R: Ring> Queue<'_, R> {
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
        if self.discard_range(tag).1 == 0 {
            return self.finish(tag, Ok(()));
        }
        self.jobs[usize::from(tag)].timing.sent_to_store();
        self.send_discard(tag, false);
    }

    /// With `may_block`, a kernel worker waits for the store.
    pub(super) fn send_discard(&mut self, tag: Tag, may_block: bool) {
        let (start, len) = self.discard_range(tag);
        let operation = match self.volume.store.id {
            FileId::File { .. } if self.config.access == Access::Inline => {
                let outcome = fallocate(&self.store, PUNCH, start as i64, len as i64);
                return self.discard_completed(tag, outcome, may_block);
            }
            FileId::File { .. } => Operation::PunchHole { start, len },
            FileId::Block { .. } => Operation::DiscardBlocks { start, len, may_block },
        };
        let kind = if may_block { BLOCKING_DISCARD } else { DISCARD };
        // SAFETY: the operation has no memory.
        unsafe { self.ring.start(kind | u64::from(tag), operation) };
    }

    pub(super) fn discard_completed(&mut self, tag: Tag, outcome: Outcome, may_block: bool) {
        let is_device = matches!(self.volume.store.id, FileId::Block { .. });
        match outcome {
            Err(error) if was_not_tried(error) || error == Errno::EINTR => {
                return self.ring.start_timer(DISCARD_RETRY | u64::from(tag), &RETRY_TIMER);
            }
            // Some devices refuse whatever must not block.
            Err(Errno::EOPNOTSUPP) if is_device && !may_block => {
                return self.send_discard(tag, true);
            }
            Err(Errno::EOPNOTSUPP) if is_device && self.discarder.is_some() => {
                return self.hand_to_discarder(tag);
            }
            _ => {}
        }
        self.jobs[usize::from(tag)].timing.back_from_store();
        self.counters.set_last_write(LastWrite::Undefined);
        if outcome.is_ok() {
            let (start, len) = self.discard_range(tag);
            self.volume.write_log.record(&self.volume.shared, start, Change::Discarded(len));
        }
        self.finish(tag, outcome);
    }

    #[cold]
    fn hand_to_discarder(&mut self, tag: Tag) {
        let ((start, len), queue) = (self.discard_range(tag), self.config.index);
        let job = self.jobs[usize::from(tag)].take_for_another(queue, tag);
        self.handed_off += 1;
        let discarder = self.discarder.as_ref().expect("the caller checked");
        discarder.send(BlockingDiscard { job, queue, start, len }).expect("it outlives the queues");
    }
}
