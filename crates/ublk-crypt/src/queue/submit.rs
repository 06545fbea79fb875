//! What a front end calls: requests go in, and events come out.

use std::collections::VecDeque;
use std::io;
use std::mem::ManuallyDrop;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::sync::atomic::Ordering::Relaxed;

use io_uring::{opcode, squeue, types};
use nix::errno::Errno;

use super::backlog::Backlog;
use super::buffers::Buffers;
use super::discarder::Discarder;
use super::error::Error;
use super::job::Job;
use super::plaintext::Plaintext;
use super::request::{Op, Outcome, Request, Tag};
use super::ring::{Completion, Ring};
use super::sharing::{MOST_ADOPTED, Sharing};
use super::state::*;
use super::uring::Uring;
use crate::error::IoContext;
use crate::volume::{Access, State, Volume};

/// What all of a volume's queues together may borrow, and the most for one.
const LOAN_BUDGET: usize = 32 << 20;
const LARGEST_SHARE: usize = 16 << 20;

pub enum Event {
    Finished(Tag, Outcome),
    /// One of the front end's own ring entries completed. `more` says that it is still armed.
    Frontend {
        token: u32,
        result: i32,
        more: bool,
    },
}

impl<'a> Queue<'a> {
    /// Does all that is slow or may fail for lack of resources. [`enable`](Self::enable) follows.
    pub fn new(volume: &'a Volume, sharing: &'a Sharing, config: Config) -> Result<Self, Error> {
        let depth = usize::from(config.depth);
        Self::with_ring(volume, sharing, config, |buffers| {
            let chunks = config.locked.then_some(buffers.chunk_count());
            Uring::new(depth, depth + buffers.count(), chunks)
        })
    }

    /// `frontend` becomes [`FRONTEND_FILE`](crate::queue::FRONTEND_FILE).
    pub fn enable(&mut self, frontend: Option<BorrowedFd<'_>>) -> io::Result<()> {
        // The kernel closes a dead server's registered files late, which would delay the fence.
        let store = if self.config.access == Access::Inline { -1 } else { self.store.as_raw_fd() };
        let files = [store, frontend.map_or(-1, |file| file.as_raw_fd())];
        self.ring.enable(&files).doing("cannot enable io_uring")?;
        self.watch_inbox();
        Ok(())
    }

    /// Dropping the queue will leave its ring open until the process exits.
    pub fn close_ring_with_process(&mut self) {
        self.ring.closes_with_process = true;
    }

    /// Queues one of the front end's own ring entries.
    ///
    /// # Safety
    ///
    /// Whatever the entry points to must stay valid until it completes or the queue is dropped.
    #[inline(always)]
    pub unsafe fn push(&mut self, token: u32, entry: squeue::Entry) {
        // SAFETY: the caller's promise is the same.
        unsafe { self.ring.push(token.into(), entry) }
    }

    /// Asks for an event each time that `source` is signalled, and at once if it is readable.
    pub fn watch(&mut self, token: u32, source: BorrowedFd<'_>) {
        self.ring.watch(token.into(), source);
    }

    /// Ends a watch. That gives two last events with its token.
    pub fn unwatch(&mut self, token: u32) {
        // SAFETY: the entry points to no memory.
        unsafe { self.push(token, opcode::PollRemove::new(token.into()).build()) };
    }

    /// Asks for one event, after `delay`.
    pub fn wake_after(&mut self, token: u32, delay: &'static types::Timespec) {
        self.ring.start_timer(token.into(), delay);
    }
}

impl<'a, R: Ring> Queue<'a, R> {
    pub(super) fn with_ring(
        volume: &'a Volume,
        sharing: &'a Sharing,
        config: Config,
        ring: impl FnOnce(&Buffers) -> Result<R, Error>,
    ) -> Result<Self, Error> {
        let tags = usize::from(config.depth) + MOST_ADOPTED;
        let budget = (LOAN_BUDGET / sharing.0.len()).min(LARGEST_SHARE);
        let buffers = Buffers::new(budget, config.depth.into(), config.locked)
            .doing("cannot allocate buffers")?;
        let mut ring = ring(&buffers)?;
        for chunk in buffers.reserves() {
            // SAFETY: the queue drains before it frees its buffers.
            unsafe { ring.register(chunk, buffers.memory(chunk)) }
                .doing("cannot register buffers")?;
        }
        let store = volume.store.open_for_queue(config.access);
        Ok(Self {
            volume,
            counters: &volume.shared.threads[config.index],
            sharing,
            config,
            ring,
            store: store.doing("cannot reopen the backing store")?,
            jobs: (0..tags).map(|_| Job::default()).collect(),
            spare_tags: (config.depth..tags as Tag).collect(),
            pieces: vec![Piece::default(); buffers.count()],
            backlog: Backlog::new(tags, buffers.count()),
            buffers: ManuallyDrop::new(buffers),
            flushes: Flushes {
                running: Vec::with_capacity(tags),
                waiting: Vec::with_capacity(tags),
            },
            finished: VecDeque::with_capacity(tags),
            unfinished: 0,
            long_unfinished: 0,
            handed_off: 0,
            shares_short_requests: false,
            discarder: None,
            arrivals: Vec::new(),
            loans_on_the_way: 0,
            review_planned: false,
            sampler: Default::default(),
        })
    }

    /// A queue must hold the fence while it has requests, and only then is it handed others'. It may
    /// hold it only once the fence has been passed, and let go only once it [`is_idle`](Self::is_idle)
    /// after [`stop_helping`](Self::stop_helping).
    pub fn hold_fence(&self, hold: bool) -> io::Result<()> {
        let Volume { store, shared, is_claim_leased, .. } = self.volume;
        store.hold_fence(&self.store, hold)?;
        // If the lease lapses from now on, the fence goes with it, and the kernel fails our writes.
        if hold && *is_claim_leased && store.has_lost_claim(&self.store) {
            shared.halted.store(true, Relaxed);
        }
        self.as_peer().set_open(hold);
        Ok(())
    }

    pub fn shared(&self) -> &'a State {
        &self.volume.shared
    }

    /// Without this, a discard that the ring cannot do fails.
    pub fn send_blocking_discards_to(&mut self, discarder: Discarder) {
        self.discarder = Some(discarder);
    }

    pub fn stop_helping(&self) {
        self.as_peer().set_open(false);
    }

    /// For a queue that takes the requests of several CPUs alone.
    pub fn share_short_requests(&mut self) {
        self.shares_short_requests = true;
    }

    /// Says that requests will be multiples of `granularity` from now on. The queue must be idle.
    pub fn set_granularity(&mut self, granularity: u32) -> io::Result<()> {
        let Volume { store, geometry, direct_alignment, shared, .. } = self.volume;
        let access = Access::through_ring(*direct_alignment, geometry.data_offset, granularity);
        if ![Access::Inline, access].contains(&self.config.access) {
            store.set_access(&self.store, access)?;
            self.config.access = access;
        }
        shared.buffered.store(self.config.access == Access::Buffered, Relaxed);
        Ok(())
    }

    /// Says, for `status`, whether this queue's front end is holding writes until there is space.
    pub fn set_waiting_for_space(&self, waiting: bool) {
        let (workers, bit) = (&self.volume.shared.waiting_for_space, 1 << self.config.index);
        match waiting {
            true => workers.fetch_or(bit, Relaxed),
            false => workers.fetch_and(!bit, Relaxed),
        };
    }

    /// Starts a request. Exactly one [`Event::Finished`] follows.
    ///
    /// # Safety
    ///
    /// The plaintext must stay mapped, or open, until the request has finished or the queue has been
    /// dropped, and no reference to it may be in use meanwhile.
    #[inline(always)]
    pub unsafe fn submit(&mut self, tag: Tag, request: Request, plaintext: Plaintext<'_>) {
        assert!(tag < self.config.depth);
        let job = &mut self.jobs[usize::from(tag)];
        assert!(!job.busy, "tag {tag} is in flight");
        self.sampler.start(request.op.kind(), &mut job.timing);
        (job.request, job.uncut, job.error, job.busy) = (request, request.len, None, true);
        self.unfinished += 1;
        self.long_unfinished += usize::from(job.is_long());
        self.counters.start(request.op.kind());
        self.volume.wake_monitor();
        match request.check(self.volume) {
            Ok(offset) => job.next = offset,
            Err(error) => return self.report(tag, Err(error)),
        }
        match request.op {
            Op::Flush => self.start_flush(tag),
            _ if request.len == 0 => self.report(tag, Ok(())),
            Op::Discard => self.start_discard(tag),
            _ => {
                job.next_in_plaintext = job.plaintext.hold(plaintext);
                self.place(tag, request.len);
            }
        }
    }

    /// Submits what is queued and collects what has completed, with no system call if neither.
    #[inline(always)]
    pub fn poll(&mut self) {
        self.ring.poll();
    }

    /// Does some [`work`](Self::work), or else submits what is queued and sleeps until there may be
    /// an event.
    #[inline(always)]
    pub fn wait(&mut self) {
        if !self.work() {
            self.sleep();
        }
    }

    /// For when there is no [`work`](Self::work).
    #[inline(always)]
    pub fn sleep(&mut self) {
        if self.finished.is_empty() { self.ring.wait() } else { self.ring.poll() }
    }

    /// Whether all of its own requests have been reported, and all of other queues' handed back.
    pub fn is_idle(&self) -> bool {
        self.unfinished == 0 && self.finished.is_empty() && !self.as_peer().has_adopted()
    }

    /// Whether this thread has a request to serve or report. Those handed off do not count.
    #[inline(always)]
    pub fn is_busy(&self) -> bool {
        self.unfinished > self.handed_off
            || !self.finished.is_empty()
            || self.spare_tags.len() < MOST_ADOPTED
    }

    #[inline(always)]
    pub fn next_event(&mut self) -> Option<Event> {
        loop {
            if let Some((tag, outcome)) = self.finished.pop_front() {
                return Some(Event::Finished(tag, outcome));
            }
            let Completion { token, result, more } = self.ring.pop()?;
            let counted = u32::try_from(result).map_err(|_| Errno::from_raw(-result));
            match token & !u64::from(u32::MAX) {
                0 => return Some(Event::Frontend { token: token as u32, result, more }),
                PIECE => self.piece_completed(token as u16, counted),
                kind => self.other_completed(kind, token as u16, counted.map(drop), more),
            }
        }
    }

    fn other_completed(&mut self, kind: u64, index: u16, outcome: Outcome, more: bool) {
        match kind {
            FLUSH => self.flush_completed(outcome),
            DISCARD => self.discard_completed(index, outcome, false),
            BLOCKING_DISCARD => self.discard_completed(index, outcome, true),
            PIECE_RETRY => self.queue_transfer(index),
            DISCARD_RETRY => self.send_discard(index, true),
            FLUSH_RETRY => self.send_flush(),
            LOAN => self.loan_arrived(index as u8, outcome.is_ok()),
            LOAN_REVIEW => self.review_loans(),
            _ => {
                // The kernel ends a watch when the completion ring overflows.
                if !more {
                    self.watch_inbox();
                }
                self.read_inbox();
            }
        }
    }
}

impl<R: Ring> Drop for Queue<'_, R> {
    /// The kernel may still be using the buffers, and other threads the plaintext.
    fn drop(&mut self) {
        self.stop_helping();
        // After a panic the books may be wrong, so that draining could neither end nor be trusted.
        if std::thread::panicking() {
            if self.handed_off > 0 || self.as_peer().has_adopted() {
                std::process::abort();
            }
            return;
        }
        while !self.is_idle() || self.loans_on_the_way > 0 {
            self.wait();
            while self.next_event().is_some() {}
        }
        // SAFETY: nothing is in flight, and the buffers are not used again.
        unsafe { ManuallyDrop::drop(&mut self.buffers) };
    }
}
