//! What a queue holds, and how a request leaves it. The other files are what it does.

use std::collections::VecDeque;
use std::fs::File;
use std::mem::ManuallyDrop;
use std::sync::atomic::Ordering::Relaxed;

use super::backlog::Backlog;
use super::buffers::{Buffer, Buffers};
use super::discarder::Discarder;
use super::job::Job;
use super::plaintext::Position;
use super::request::{DataOffset, Outcome, Tag};
use super::ring::Ring;
use super::sharing::{Peer, Sharing};
use super::timing::Sampler;
use super::uring::Uring;
use crate::volume::{Access, Counters, Volume};

/// The top half of a ring's token says whose it is. A front end's tokens leave it zero.
pub(super) const PIECE: u64 = 1 << 32;
pub(super) const FLUSH: u64 = 2 << 32;
pub(super) const DISCARD: u64 = 3 << 32;
pub(super) const PIECE_RETRY: u64 = 4 << 32;
pub(super) const FLUSH_RETRY: u64 = 5 << 32;
pub(super) const LOAN: u64 = 6 << 32;
pub(super) const LOAN_REVIEW: u64 = 7 << 32;
pub(super) const INBOX: u64 = 8 << 32;
pub(super) const BLOCKING_DISCARD: u64 = 9 << 32;
pub(super) const DISCARD_RETRY: u64 = 10 << 32;

#[derive(Clone, Copy, Debug)]
pub struct Config {
    /// Which of the volume's queues this is.
    pub index: usize,
    pub depth: u16,
    pub access: Access,
    /// Keeps the buffers out of swap and registers them, which needs the right to lock memory. A
    /// [`Plaintext::File`](crate::queue::Plaintext::File) passes through them.
    pub locked: bool,
}

pub struct Queue<'a, R: Ring = Uring> {
    pub(super) volume: &'a Volume,
    pub(super) counters: &'a Counters,
    pub(super) sharing: &'a Sharing,
    pub(super) config: Config,
    pub(super) ring: R,
    pub(super) store: File,
    /// Freed only once the kernel is known to be done with them.
    pub(super) buffers: ManuallyDrop<Buffers>,
    /// Indexed by tag. Those past the depth are for other queues' requests.
    pub(super) jobs: Vec<Job>,
    pub(super) spare_tags: Vec<Tag>,
    /// Indexed by buffer.
    pub(super) pieces: Vec<Piece>,
    pub(super) backlog: Backlog,
    pub(super) flushes: Flushes,
    pub(super) finished: VecDeque<(Tag, Outcome)>,
    /// Of the requests that this queue took: all, the long ones, and those that another has now.
    pub(super) unfinished: usize,
    pub(super) long_unfinished: usize,
    pub(super) handed_off: usize,
    pub(super) shares_short_requests: bool,
    pub(super) discarder: Option<Discarder>,
    pub(super) arrivals: Vec<Job>,
    pub(super) loans_on_the_way: u8,
    pub(super) review_planned: bool,
    pub(super) sampler: Sampler,
}

/// One buffer's worth of a request. It has that buffer's index.
#[derive(Clone, Copy, Default)]
pub(super) struct Piece {
    pub buffer: Buffer,
    pub offset: DataOffset,
    pub in_plaintext: Position,
    pub len: u32,
    pub transferred: u32,
    pub tag: Tag,
    pub was_refused: bool,
}

/// One `fdatasync` runs at a time: two on one description would split an error between them.
/// Those who ask meanwhile share the next.
pub(super) struct Flushes {
    pub running: Vec<Tag>,
    pub waiting: Vec<Tag>,
}

impl<'a, R: Ring> Queue<'a, R> {
    #[inline(always)]
    pub(super) fn as_peer(&self) -> &'a Peer {
        &self.sharing.0[self.config.index]
    }

    /// The store is done with a request that was started here.
    #[inline(always)]
    pub(super) fn finish(&mut self, tag: Tag, outcome: Outcome) {
        let (own, job) = (self.as_peer(), &mut self.jobs[usize::from(tag)]);
        if job.is_long() {
            own.load.fetch_sub(job.request.len, Relaxed);
        }
        let Some((origin, _)) = job.origin else { return self.report(tag, outcome) };
        self.spare_tags.push(tag);
        self.sharing.0[origin].hand_back(own, Job { error: outcome.err(), ..std::mem::take(job) });
    }

    /// A request that this queue took has finished.
    #[inline(always)]
    pub(super) fn report(&mut self, tag: Tag, outcome: Outcome) {
        let job = &mut self.jobs[usize::from(tag)];
        let kind = job.request.op.kind();
        self.counters.count(kind, outcome.ok().map(|()| job.request.len));
        if let Some(times) = job.timing.finish() {
            self.counters.time(kind, times);
        }
        job.busy = false;
        self.long_unfinished -= usize::from(job.is_long());
        self.unfinished -= 1;
        self.finished.push_back((tag, outcome));
    }
}
