//! Which work comes next. Short requests are served at once. Long ones wait in the backlog and are
//! served a batch at a time, so that they neither hold up short ones nor leave the disk or the
//! client idle.

use super::backlog::{LONG, Transfers};
use super::buffers::{Buffer, Size};
use super::request::{Op, Tag};
use super::ring::Ring;
use super::state::Queue;
use crate::volume::Access;

const LARGEST_BATCH: usize = 512 << 10;
/// Completions go before a batch, but a flood of short requests must not starve long ones.
const MOST_DEFERRALS: u8 = 16;

impl<R: Ring> Queue<'_, R> {
    #[inline]
    pub fn transfers(&self) -> Transfers {
        self.backlog.transfers
    }

    /// A short request overtakes the backlog, but does not take the large buffers that it waits for.
    #[inline(always)]
    pub(super) fn start_short(&mut self, tag: Tag, len: u64) {
        let may_take_large = self.backlog.unstarted.is_empty() || !self.backlog.lacks_buffers;
        match self.take_buffer(len, may_take_large) {
            Some(buffer) => self.start_piece(tag, buffer),
            None => self.backlog.unstarted.push_back(tag),
        }
    }

    #[inline(always)]
    fn take_buffer(&mut self, wanted: u64, may_take_large: bool) -> Option<Buffer> {
        if wanted <= Size::Small.bytes() as u64 {
            match self.buffers.take(Size::Small) {
                None => self.borrow(Size::Small),
                small => return small,
            }
        }
        may_take_large.then(|| self.buffers.take(Size::Large))?
    }

    /// Does one batch towards the store and one from it. Returns whether there was anything to do.
    /// Between calls, a front end takes new requests and announces finished ones.
    #[inline(always)]
    pub fn work(&mut self) -> bool {
        let has_backlog =
            !self.backlog.unstarted.is_empty() || !self.backlog.undecrypted.is_empty();
        has_backlog && self.work_on_backlog()
    }

    fn work_on_backlog(&mut self) -> bool {
        self.ring.poll();
        let has_completions = self.ring.completions() > 0;
        if has_completions && self.backlog.deferrals < MOST_DEFERRALS {
            self.backlog.deferrals += 1;
            return true;
        }
        self.backlog.deferrals = 0;
        let started = self.start_batch();
        self.ring.poll();
        let worked = self.decrypt_batch() || started;
        // The store has every buffer, and this thread has time for more.
        if !worked && self.ring.completions() == 0 {
            self.borrow(Size::Large);
        }
        worked
    }

    /// How much to do in one go. More than one piece saves system calls and notifications, and
    /// leaves nobody idle while the store, or for tmpfs this thread, has as much again to do.
    fn batch_size(&mut self) -> usize {
        let spare = match self.config.access {
            _ if self.ring.completions() > 0 => 0,
            Access::Inline => self.backlog.unstarted.len() * LONG as usize,
            _ => self.backlog.bytes_at_store / 2,
        };
        spare.clamp(1, LARGEST_BATCH)
    }

    fn start_batch(&mut self) -> bool {
        let (batch, mut ciphered, mut started) = (self.batch_size(), 0, false);
        self.backlog.lacks_buffers = false;
        while ciphered < batch
            && let Some(&tag) = self.backlog.unstarted.front()
        {
            let job = &self.jobs[usize::from(tag)];
            let ciphers = job.request.op != Op::Read || self.config.access == Access::Inline;
            let Some(buffer) = self.take_buffer(job.uncut, true) else {
                self.backlog.lacks_buffers = true;
                break;
            };
            self.backlog.unstarted.pop_front();
            self.start_piece(tag, buffer);
            if ciphers {
                ciphered += self.pieces[usize::from(buffer.index)].len as usize;
            }
            started = true;
        }
        started
    }

    fn decrypt_batch(&mut self) -> bool {
        let (batch, mut ciphered) = (self.batch_size(), 0);
        while ciphered < batch
            && let Some(index) = self.backlog.undecrypted.pop_front()
        {
            ciphered += self.pieces[usize::from(index)].len as usize;
            self.retire_piece(index, Ok(()));
        }
        ciphered > 0
    }
}
