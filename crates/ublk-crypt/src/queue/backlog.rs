//! The long requests and pieces that are waiting their turn.

use std::collections::VecDeque;

use super::request::Tag;

/// Ciphering this much takes longer than a system call.
pub const LONG: u64 = 64 << 10;
/// A request stays first in line for this much, so that the store sees long runs.
const QUANTUM: u64 = 2 << 20;

/// Reads and writes on the backing store.
#[derive(Clone, Copy, Default)]
pub struct Transfers {
    pub under_way: u32,
    /// Wraps around.
    pub ended: u32,
}

pub(super) struct Backlog {
    /// Requests with pieces still to start.
    pub unstarted: VecDeque<Tag>,
    /// Long pieces that have been read.
    pub undecrypted: VecDeque<u16>,
    pub transfers: Transfers,
    pub bytes_at_store: usize,
    pub deferrals: u8,
    /// The last batch ended for want of a buffer.
    pub lacks_buffers: bool,
}

impl Backlog {
    pub fn new(depth: usize, buffers: usize) -> Self {
        Self {
            unstarted: VecDeque::with_capacity(depth),
            undecrypted: VecDeque::with_capacity(buffers),
            transfers: Transfers::default(),
            bytes_at_store: 0,
            deferrals: 0,
            lacks_buffers: false,
        }
    }

    /// For a request that has more to start after its first `started` bytes.
    pub fn continue_later(&mut self, tag: Tag, started: u64) {
        match started % QUANTUM {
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
