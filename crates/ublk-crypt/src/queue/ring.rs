//! What a queue asks of the kernel. Tests put a fake store behind it.

use std::io;
use std::os::fd::BorrowedFd;
use std::time::Duration;

use io_uring::types::Timespec;
use nix::errno::Errno;

use super::scatter::Span;

/// The pause before an operation that was not tried is sent again.
pub(super) const RETRY_DELAY: Duration = Duration::from_millis(1);
pub(super) static RETRY_TIMER: Timespec = Timespec::new().nsec(RETRY_DELAY.subsec_nanos());

/// The store would have blocked, or the kernel could not start a thread to wait for it.
#[inline(always)]
pub(super) fn was_not_tried(error: Errno) -> bool {
    matches!(error, Errno::EAGAIN | Errno::ECANCELED)
}

/// A read or write on the store.
#[derive(Clone, Copy, Debug)]
pub struct Transfer {
    pub is_write: bool,
    pub memory: Span,
    /// The registered chunk that holds `memory`.
    pub chunk: u8,
    pub position: u64,
    pub durable: bool,
    /// Let a kernel worker wait for a store that will not take it at once.
    pub may_block: bool,
}

#[derive(Clone, Copy, Debug)]
pub enum Operation {
    Transfer(Transfer),
    Flush,
    PunchHole { start: u64, len: u64 },
    DiscardBlocks { start: u64, len: u64, may_block: bool },
    Populate(Span),
}

#[derive(Clone, Copy, Debug)]
pub struct Completion {
    pub token: u64,
    pub result: i32,
    /// A watch is still armed.
    pub more: bool,
}

pub trait Ring {
    /// # Safety
    ///
    /// The operation's memory must stay mapped, and otherwise unused, until it completes.
    unsafe fn start(&mut self, token: u64, operation: Operation);

    fn start_timer(&mut self, token: u64, delay: &'static Timespec);

    /// Completes each time that `source` is signalled, and at once if it is readable.
    fn watch(&mut self, token: u64, source: BorrowedFd<'_>);

    /// # Safety
    ///
    /// The memory must stay mapped for as long as transfers name this chunk.
    unsafe fn register(&mut self, chunk: u8, memory: Span) -> io::Result<()>;

    fn unregister(&mut self, chunk: u8);

    /// The bytes that we could be given while no disk writes anything, if that matters.
    fn spare_memory(&self) -> Option<u64>;

    /// Submits what is queued and collects what has completed, with no system call if neither.
    fn poll(&mut self);

    /// Submits what is queued, and sleeps until there may be a completion.
    fn wait(&mut self);

    /// How many have been collected and not popped.
    fn completions(&mut self) -> usize;

    fn pop(&mut self) -> Option<Completion>;
}
