//! Flushes.

use std::sync::atomic::Ordering::Relaxed;

use nix::errno::Errno;

use super::request::{Outcome, Tag};
use super::ring::{Operation, RETRY_TIMER, Ring, was_not_tried};
use super::state::{FLUSH, FLUSH_RETRY, Queue};
use crate::volume::{Access, Kind};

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
}
