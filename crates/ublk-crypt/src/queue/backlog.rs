//! Which work comes next. Short requests are served at once. Long ones wait here and are served a
//! stint at a time, so that they neither hold up short ones nor leave the disk or the client idle.

use std::collections::VecDeque;

use super::{Op, Queue, Tag};
use crate::volume::Access;

/// Ciphering this much takes longer than a system call.
pub const LONG: u64 = 64 << 10;
/// A request keeps its turn for this much, so that the store sees long runs.
const TURN: u64 = 2 << 20;
const LONGEST_STINT: usize = 512 << 10;
/// Completions go before a stint, but a flood of short requests must not starve long ones.
const MOST_DEFERRALS: u8 = 16;

/// Reads and writes on the backing store.
#[derive(Clone, Copy, Default)]
pub struct Transfers {
    pub under_way: u32,
    /// Wraps around.
    pub ended: u32,
}

pub(super) struct Backlog {
    /// Requests with pieces still to start.
    unstarted: VecDeque<Tag>,
    /// Long pieces that have been read.
    undecrypted: VecDeque<u16>,
    transfers: Transfers,
    bytes_at_store: usize,
    deferrals: u8,
}

impl Backlog {
    pub fn new(depth: usize, buffers: usize) -> Self {
        Self {
            unstarted: VecDeque::with_capacity(depth),
            undecrypted: VecDeque::with_capacity(buffers),
            transfers: Transfers::default(),
            bytes_at_store: 0,
            deferrals: 0,
        }
    }

    /// For a request that has more to start after its first `started` bytes.
    pub fn continue_later(&mut self, tag: Tag, started: u64) {
        match started % TURN {
            0 => self.unstarted.push_back(tag),
            _ => self.unstarted.push_front(tag),
        }
    }

    pub fn abandon(&mut self, tag: Tag) {
        self.unstarted.retain(|&waiting| waiting != tag);
    }

    pub fn decrypt_later(&mut self, buffer: u16) {
        self.undecrypted.push_back(buffer);
    }

    #[inline]
    pub fn sent_to_store(&mut self, len: usize) {
        self.transfers.under_way += 1;
        self.bytes_at_store += len;
    }

    #[inline]
    pub fn back_from_store(&mut self, len: usize) {
        self.transfers.under_way -= 1;
        self.transfers.ended = self.transfers.ended.wrapping_add(1);
        self.bytes_at_store -= len;
    }
}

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

    /// Does one stint towards the store and one from it. Returns whether there was anything to do.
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
        let started = self.start_stint();
        self.poll();
        self.decrypt_stint() || started
    }

    /// How much to cipher in one go. More than one piece saves system calls and notifications, and
    /// leaves nobody idle while the store, or for tmpfs this thread, has as much again to do.
    fn stint(&mut self) -> usize {
        let spare = match self.config.access {
            _ if self.ring.has_completions() => 0,
            Access::Inline => self.backlog.unstarted.len() * LONG as usize,
            _ => self.backlog.bytes_at_store / 2,
        };
        spare.clamp(1, LONGEST_STINT)
    }

    fn start_stint(&mut self) -> bool {
        let (stint, mut ciphered, mut started) = (self.stint(), 0, false);
        while ciphered < stint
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

    fn decrypt_stint(&mut self) -> bool {
        let (stint, mut ciphered) = (self.stint(), 0);
        while ciphered < stint
            && let Some(buffer) = self.backlog.undecrypted.pop_front()
        {
            ciphered += self.pieces[usize::from(buffer)].len;
            self.retire_piece(buffer, Ok(()));
        }
        ciphered > 0
    }
}
