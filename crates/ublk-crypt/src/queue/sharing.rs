//! What a volume's queues need to hand requests to each other.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::{AtomicU8, AtomicU64};
use std::sync::{Mutex, MutexGuard, PoisonError};

use nix::sys::eventfd::{EfdFlags, EventFd};

use super::job::Job;

/// How many requests a queue can have that others took.
pub(super) const MOST_ADOPTED: usize = 32;

/// One for each volume.
pub struct Sharing(pub(super) Vec<Peer>);

impl Sharing {
    pub fn new(queues: usize) -> io::Result<Self> {
        let peer = |_| {
            Ok(Peer {
                wake_up: EventFd::from_flags(EfdFlags::EFD_CLOEXEC)?,
                inbox: Mutex::default(),
                load: AtomicU64::new(0),
                short_surplus: AtomicU8::new(0),
            })
        };
        (0..queues).map(peer).collect::<io::Result<_>>().map(Self)
    }
}

#[derive(Default)]
struct Inbox {
    /// Requests to serve, and the queue's own that have been served.
    jobs: Vec<Job>,
    open: bool,
    adopted: usize,
}

/// One queue, as the others see it.
#[repr(align(128))]
pub(super) struct Peer {
    wake_up: EventFd,
    inbox: Mutex<Inbox>,
    /// The bytes of the long requests that it has.
    pub load: AtomicU64,
    /// Rises with each short request that meets long ones, and falls with each long one.
    pub short_surplus: AtomicU8,
}

impl Peer {
    fn inbox(&self) -> MutexGuard<'_, Inbox> {
        self.inbox.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn deliver(&self, mut inbox: MutexGuard<'_, Inbox>, job: Job) {
        inbox.jobs.push(job);
        let is_news = inbox.jobs.len() == 1;
        drop(inbox);
        if is_news {
            self.wake_up.write(1).expect("the counter has room for centuries");
        }
    }

    /// Hands over what `job` returns, unless the queue is closed or has `most` already.
    pub fn offer(&self, most: usize, job: impl FnOnce() -> Job) -> bool {
        let mut inbox = self.inbox();
        let accepted = inbox.open && inbox.adopted < most.min(MOST_ADOPTED);
        if accepted {
            inbox.adopted += 1;
            self.deliver(inbox, job());
        }
        accepted
    }

    /// Returns a job that `helper` has finished.
    pub fn hand_back(&self, helper: &Self, job: Job) {
        helper.inbox().adopted -= 1;
        self.return_job(job);
    }

    /// Returns one of this queue's own jobs, which has been served elsewhere.
    pub fn return_job(&self, job: Job) {
        self.deliver(self.inbox(), job);
    }

    /// Swaps the inbox for `empty`, so that neither side allocates.
    pub fn collect(&self, empty: &mut Vec<Job>) {
        std::mem::swap(&mut self.inbox().jobs, empty);
    }

    pub fn set_open(&self, open: bool) {
        self.inbox().open = open;
    }

    pub fn has_adopted(&self) -> bool {
        self.inbox().adopted > 0
    }
}

impl AsFd for Peer {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.wake_up.as_fd()
    }
}
