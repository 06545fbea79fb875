//! Which work comes next. Short requests are served at once. Long ones wait in the backlog and are
//! served a batch at a time, so that they neither hold up short ones nor leave the disk or the
//! client idle.

use super::backlog::{LONG, Transfers};
use super::request::{Op, Tag};
use super::state::Queue;
use crate::volume::Access;

const LARGEST_BATCH: usize = 512 << 10;
/// Completions go before a batch, but a flood of short requests must not starve long ones.
const MOST_DEFERRALS: u8 = 16;

impl Queue<'_> {
    #[inline]
    pub fn transfers(&self) -> Transfers {
        self.backlog.transfers
    }

    /// A short request overtakes the backlog, unless it would take the last buffer from it.
    #[inline]
    pub(super) fn start_transfer(&mut self, tag: Tag, len: u64) {
        if len < LONG
            && let Some(buffer) = self.buffers.take(tag, len, 1)
        {
            return self.start_piece(tag, buffer);
        }
        self.backlog.unstarted.push_back(tag);
    }

    /// Does one batch towards the store and one from it. Returns whether there was anything to do.
    /// Between calls, a front end takes new requests and announces finished ones.
    #[inline]
    pub fn work(&mut self) -> bool {
        if self.backlog.unstarted.is_empty() && self.backlog.undecrypted.is_empty() {
            return false;
        }
        self.poll();
        if self.ring.has_completions() && self.backlog.deferrals < MOST_DEFERRALS {
            self.backlog.deferrals += 1;
            return true;
        }
        self.backlog.deferrals = 0;
        let started = self.start_batch();
        self.poll();
        self.decrypt_batch() || started
    }

    /// How much to cipher in one go. More than one piece saves system calls and notifications, and
    /// leaves nobody idle while the store, or for tmpfs this thread, has as much again to do.
    fn batch_size(&mut self) -> usize {
        let spare = match self.config.access {
            _ if self.ring.has_completions() => 0,
            Access::Inline => self.backlog.unstarted.len() * LONG as usize,
            _ => self.backlog.bytes_at_store / 2,
        };
        spare.clamp(1, LARGEST_BATCH)
    }

    fn start_batch(&mut self) -> bool {
        let (batch, mut ciphered, mut started) = (self.batch_size(), 0, false);
        while ciphered < batch
            && let Some(&tag) = self.backlog.unstarted.front()
        {
            let job = &self.jobs[usize::from(tag)];
            let Some(buffer) = self.buffers.take(tag, job.uncut, 0) else { break };
            let ciphers = job.request.op != Op::Read || self.config.access == Access::Inline;
            self.backlog.unstarted.pop_front();
            self.start_piece(tag, buffer);
            ciphered += if ciphers { self.pieces[usize::from(buffer)].len } else { 0 };
            started = true;
        }
        started
    }

    fn decrypt_batch(&mut self) -> bool {
        let (batch, mut ciphered) = (self.batch_size(), 0);
        while ciphered < batch
            && let Some(buffer) = self.backlog.undecrypted.pop_front()
        {
            ciphered += self.pieces[usize::from(buffer)].len;
            self.retire_piece(buffer, Ok(()));
        }
        ciphered > 0
    }
}
