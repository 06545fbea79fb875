//! What a queue holds. `submit`, `schedule`, `pieces` and `flush` are what it does.

use std::collections::VecDeque;
use std::fs::File;
use std::time::Instant;

use nix::errno::Errno;

use super::backlog::Backlog;
use super::buffers::{Buffers, Layout};
use super::request::{DataOffset, Outcome, Request, Tag};
use super::ring::Ring;
use super::scatter::{Cursor, Span};
use crate::volume::{Access, Counters, Kind, Volume};

/// The top half of a ring entry's user data says whose it is. A front end's tokens leave it zero.
pub(super) const PIECE: u64 = 1 << 32;
pub(super) const FLUSH: u64 = 2 << 32;
pub(super) const DISCARD: u64 = 3 << 32;

#[derive(Clone, Copy, Debug)]
pub struct Config {
    /// Which of the volume's counters this queue writes.
    pub index: usize,
    pub depth: u16,
    pub layout: Layout,
    pub access: Access,
}

/// A request in flight.
#[derive(Default)]
pub(super) struct Job {
    pub(super) request: Request,
    /// Where the next piece starts, and how much has not been cut into pieces yet.
    pub(super) next: DataOffset,
    pub(super) uncut: u64,
    pub(super) pieces_in_flight: u16,
    pub(super) error: Option<Errno>,
    pub(super) spans: Vec<Span>,
    pub(super) cursor: Cursor,
    pub(super) timed_from: Option<Instant>,
    pub(super) busy: bool,
}

pub struct Queue<'a> {
    pub(super) volume: &'a Volume,
    pub(super) counters: &'a Counters,
    pub(super) config: Config,
    pub(super) ring: Ring,
    pub(super) store: File,
    pub(super) buffers: Buffers,
    /// Indexed by tag.
    pub(super) jobs: Vec<Job>,
    /// Indexed by buffer.
    pub(super) pieces: Vec<Piece>,
    pub(super) backlog: Backlog,
    pub(super) flushes: Flushes,
    pub(super) finished: VecDeque<(Tag, Outcome)>,
    pub(super) unfinished: usize,
    pub(super) until_timed: [u8; Kind::ALL.len()],
}

/// One buffer's worth of a request. It has that buffer's index.
#[derive(Clone, Copy, Default)]
pub(super) struct Piece {
    pub(super) tag: Tag,
    pub(super) offset: DataOffset,
    pub len: usize,
    pub(super) transferred: usize,
    pub(super) cursor: Cursor,
}

/// One `fdatasync` runs at a time: two on one description would split an error between them.
/// Those who ask meanwhile share the next.
pub(super) struct Flushes {
    pub(super) running: Vec<Tag>,
    pub(super) waiting: Vec<Tag>,
}

impl Flushes {
    pub fn new(depth: usize) -> Self {
        Self { running: Vec::with_capacity(depth), waiting: Vec::with_capacity(depth) }
    }
}

impl Queue<'_> {
    #[inline(always)]
    pub(super) fn finish(&mut self, tag: Tag, outcome: Outcome) {
        let job = &mut self.jobs[usize::from(tag)];
        let kind = job.request.op.kind();
        self.counters.count(kind, outcome.ok().map(|()| job.request.len));
        if let Some(start) = job.timed_from {
            self.counters.time(kind, start.elapsed());
        }
        job.busy = false;
        self.unfinished -= 1;
        self.finished.push_back((tag, outcome));
    }
}
