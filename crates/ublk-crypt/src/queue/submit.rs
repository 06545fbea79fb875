//! What a front end calls: requests go in, and events come out.

use std::collections::VecDeque;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use io_uring::{cqueue, opcode, squeue, types};
use nix::errno::Errno;

use super::backlog::Backlog;
use super::buffers::{Buffers, Layout};
use super::error::Error;
use super::request::{Op, Outcome, Request, Tag};
use super::ring::Ring;
use super::scatter::{Cursor, Span};
use super::state::{Config, DISCARD, FLUSH, Flushes, Job, PIECE, Piece, Queue};
use crate::error::IoContext;
use crate::volume::{Access, Volume};

/// Reading the clock twice costs several percent of a fast request, so only some are timed.
const TIMED_ONE_IN: u8 = 17;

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
    pub fn new(volume: &'a Volume, config: Config) -> Result<Self, Error> {
        let depth = usize::from(config.depth);
        let buffers = Buffers::new(config.layout, depth).doing("cannot allocate buffers")?;
        let ring = Ring::new(depth + buffers.count())?;
        if let Layout::PerTag { registered: true, .. } = config.layout {
            // SAFETY: the queue drains before it drops its buffers.
            unsafe { ring.register_buffers(buffers.region) }.doing("cannot register buffers")?;
        }
        Ok(Self {
            volume,
            counters: &volume.shared.threads[config.index],
            config,
            ring,
            store: volume
                .store
                .open_for_queue(config.access)
                .doing("cannot reopen the backing store")?,
            jobs: (0..depth).map(|_| Job::default()).collect(),
            pieces: vec![Piece::default(); buffers.count()],
            backlog: Backlog::new(depth, buffers.count()),
            buffers,
            flushes: Flushes::new(depth),
            finished: VecDeque::with_capacity(depth),
            unfinished: 0,
            until_timed: Default::default(),
        })
    }

    /// `frontend` becomes [`FRONTEND_FILE`](crate::queue::FRONTEND_FILE).
    pub fn enable(&mut self, frontend: Option<BorrowedFd<'_>>) -> std::io::Result<()> {
        // The kernel closes a dead server's registered files late, which would delay the fence.
        let store = if self.config.access == Access::Inline { -1 } else { self.store.as_raw_fd() };
        let files = [store, frontend.map_or(-1, |file| file.as_raw_fd())];
        self.ring.enable(&files).doing("cannot enable io_uring")
    }

    /// A queue must hold the fence while it has requests. Only once the fence has been passed.
    pub fn hold_fence(&self, hold: bool) -> std::io::Result<()> {
        self.volume.store.hold_fence(&self.store, hold)
    }

    /// Says, for `status`, whether this queue's front end is holding writes until there is space.
    pub fn set_waiting_for_space(&self, waiting: bool) {
        let (workers, bit) = (&self.volume.shared.waiting_for_space, 1 << self.config.index);
        match waiting {
            true => workers.fetch_or(bit, Relaxed),
            false => workers.fetch_and(!bit, Relaxed),
        };
    }

    /// Asks for one event, after `delay`.
    pub fn wake_after(&mut self, token: u32, delay: &'static types::Timespec) {
        // SAFETY: the entry points only to a static.
        unsafe { self.push(token, opcode::Timeout::new(delay).build()) };
    }

    /// Dropping the queue will leave its ring open until the process exits.
    pub fn close_ring_with_process(&mut self) {
        self.ring.closes_with_process = true;
    }

    /// The buffer of a tag that is not in flight, in the [`Layout::PerTag`] layout.
    #[inline(always)]
    pub fn buffer(&mut self, tag: Tag) -> &mut [u8] {
        assert!(
            !self.jobs[usize::from(tag)].busy
                && matches!(self.config.layout, Layout::PerTag { .. })
        );
        let (start, size) = self.buffers.get(tag);
        // SAFETY: no I/O is using this buffer, and the borrow keeps any from starting.
        unsafe { std::slice::from_raw_parts_mut(start, size) }
    }

    /// Starts a request whose data, if it has any, is in the tag's buffer. Exactly one
    /// [`Event::Finished`] follows.
    #[inline(always)]
    pub fn submit(&mut self, tag: Tag, request: Request) {
        // SAFETY: there are no spans.
        unsafe { self.submit_scattered(tag, request, &[]) }
    }

    /// Starts a request whose data is in a client's memory, in the [`Layout::Pool`] layout.
    ///
    /// # Safety
    ///
    /// The spans must stay mapped until the request has finished or the queue is dropped.
    #[inline(always)]
    pub unsafe fn submit_scattered(&mut self, tag: Tag, request: Request, spans: &[Span]) {
        let job = &mut self.jobs[usize::from(tag)];
        assert!(!job.busy, "tag {tag} is in flight");
        let countdown = &mut self.until_timed[request.op.kind() as usize];
        job.timed_from = (*countdown == 0).then(Instant::now);
        *countdown = countdown.checked_sub(1).unwrap_or(TIMED_ONE_IN - 1);
        (job.request, job.uncut, job.error, job.busy) = (request, request.len, None, true);
        self.unfinished += 1;
        self.counters.start(request.op.kind());
        self.volume.wake_monitor();
        match request.check(self.volume) {
            Ok(offset) => job.next = offset,
            Err(error) => return self.finish(tag, Err(error)),
        }
        match (request.op, self.config.layout) {
            (Op::Flush, _) => self.start_flush(tag),
            _ if request.len == 0 => self.finish(tag, Ok(())),
            (Op::Discard, _) => self.start_discard(tag),
            (_, Layout::PerTag { size, .. }) if request.len > size as u64 => {
                self.finish(tag, Err(Errno::EINVAL))
            }
            (_, Layout::PerTag { .. }) => self.start_transfer(tag, request.len),
            (_, Layout::Pool { .. }) => {
                job.spans.clear();
                job.spans.extend_from_slice(spans);
                job.cursor = Cursor::default();
                self.start_transfer(tag, request.len);
            }
        }
    }

    /// Queues one of the front end's own ring entries.
    ///
    /// # Safety
    ///
    /// Whatever the entry points to must stay valid until it completes or the queue is dropped.
    #[inline(always)]
    pub unsafe fn push(&mut self, token: u32, entry: squeue::Entry) {
        // SAFETY: the caller's promise is the same.
        unsafe { self.ring.push(&entry.user_data(token.into())) }
    }

    /// Asks for an event each time that `source` is signalled, and at once if it is readable.
    pub fn watch(&mut self, token: u32, source: BorrowedFd<'_>) {
        let entry =
            opcode::PollAdd::new(types::Fd(source.as_raw_fd()), libc::POLLIN as u32).multi(true);
        // SAFETY: the entry points to no memory.
        unsafe { self.push(token, entry.build()) };
        // The descriptor is only borrowed, so the kernel must take its reference now.
        self.ring.enter(0);
    }

    /// Ends a watch. That gives two last events with its token.
    pub fn unwatch(&mut self, token: u32) {
        // SAFETY: the entry points to no memory.
        unsafe { self.push(token, opcode::PollRemove::new(token.into()).build()) };
    }

    /// Submits what is queued and collects what has completed, with no system call if neither.
    #[inline(always)]
    pub fn poll(&mut self) {
        if self.ring.needs_entering() {
            self.ring.enter(0);
        }
    }

    /// Does some [`work`](Self::work), or else submits what is queued and sleeps until there may be
    /// an event.
    #[inline(always)]
    pub fn wait(&mut self) {
        if !self.work() {
            self.ring.enter(self.finished.is_empty().into());
        }
    }

    /// Whether every request has finished and been reported.
    pub fn is_idle(&self) -> bool {
        self.unfinished == 0 && self.finished.is_empty()
    }

    #[inline(always)]
    pub fn next_event(&mut self) -> Option<Event> {
        loop {
            if let Some((tag, outcome)) = self.finished.pop_front() {
                return Some(Event::Finished(tag, outcome));
            }
            let completion = self.ring.pop()?;
            let (data, result) = (completion.user_data(), completion.result());
            let counted = usize::try_from(result).map_err(|_| Errno::from_raw(-result));
            match data & !u64::from(u32::MAX) {
                PIECE => self.piece_completed(data as u16, counted),
                FLUSH => self.flush_completed(counted.map(drop)),
                DISCARD => self.discard_completed(data as Tag, counted.map(drop)),
                _ => {
                    return Some(Event::Frontend {
                        token: data as u32,
                        result,
                        more: cqueue::more(completion.flags()),
                    });
                }
            }
        }
    }
}

impl Drop for Queue<'_> {
    /// The kernel may still be using the buffers.
    fn drop(&mut self) {
        while self.unfinished > 0 && !std::thread::panicking() {
            self.wait();
            while self.next_event().is_some() {}
        }
    }
}
