//! The thread's one io_uring, restricted to the operations that queues and front ends use.

use std::io;
use std::mem::ManuallyDrop;
use std::os::fd::{AsRawFd, BorrowedFd, RawFd};
use std::sync::OnceLock;

use io_uring::register::Restriction;
use io_uring::squeue::{Entry, Flags};
use io_uring::{IoUring, cqueue, opcode, types};

use super::error::Error;
use super::ring::{Completion, Operation, Ring, Transfer};
use super::scatter::Span;
use crate::sys::memory::MemoryGauge;

/// One for all of a server's rings, since it holds several descriptors.
static MEMORY: OnceLock<MemoryGauge> = OnceLock::new();

/// The ring's registered files.
const STORE_FILE: types::Fixed = types::Fixed(0);
pub const FRONTEND_FILE: types::Fixed = types::Fixed(1);

const ENTER_GETEVENTS: u32 = 1;
const ENTER_NO_IOWAIT: u32 = 1 << 7;
const REGISTER_FILES_UPDATE: u8 = 6;
const REGISTER_BUFFERS_UPDATE: u8 = 16;
const BLOCK_URING_CMD_DISCARD: u32 = 0x1200;
const PUNCH_HOLE: i32 = libc::FALLOC_FL_PUNCH_HOLE | libc::FALLOC_FL_KEEP_SIZE;

const OPERATIONS: [u8; 11] = [
    opcode::Read::CODE,
    opcode::Write::CODE,
    opcode::ReadFixed::CODE,
    opcode::WriteFixed::CODE,
    opcode::Fsync::CODE,
    opcode::Fallocate::CODE,
    opcode::Madvise::CODE,
    opcode::UringCmd16::CODE,
    opcode::PollAdd::CODE,
    opcode::PollRemove::CODE,
    opcode::Timeout::CODE,
];

pub struct Uring {
    ring: ManuallyDrop<IoUring>,
    enter_flags: u32,
    registers_buffers: bool,
    memory: Option<&'static MemoryGauge>,
    pub(super) closes_with_process: bool,
}

impl Uring {
    /// A disabled ring that only this thread may use, and that can submit `depth` entries at once.
    /// Buffers are registered if it is told how many chunks there can be.
    pub(super) fn new(
        depth: usize,
        most_in_flight: usize,
        chunks: Option<usize>,
    ) -> Result<Self, Error> {
        let entries = (depth as u32).next_power_of_two().max(64);
        let ring: IoUring = IoUring::builder()
            .setup_single_issuer()
            .setup_defer_taskrun()
            .setup_taskrun_flag()
            .setup_submit_all()
            .setup_no_sqarray()
            .setup_r_disabled()
            .setup_cqsize((most_in_flight as u32).max(2 * entries))
            .build(entries)
            .map_err(Error::from_setup)?;
        if let Some(chunks) = chunks {
            ring.submitter().register_buffers_sparse(chunks as u32)?;
        }
        // Waiting for a client is not waiting for a disk, and should not show as iowait.
        let no_iowait = if ring.params().is_feature_no_iowait() { ENTER_NO_IOWAIT } else { 0 };
        Ok(Self {
            ring: ManuallyDrop::new(ring),
            enter_flags: ENTER_GETEVENTS | no_iowait,
            registers_buffers: chunks.is_some(),
            memory: chunks.map(|_| MEMORY.get_or_init(MemoryGauge::open)),
            closes_with_process: false,
        })
    }

    pub(super) fn enable(&self, files: &[RawFd]) -> io::Result<()> {
        let submitter = self.ring.submitter();
        submitter.register_files(files)?;
        let mut allowed: Vec<_> = OPERATIONS.into_iter().map(Restriction::sqe_op).collect();
        allowed.push(Restriction::sqe_flags_allowed((Flags::FIXED_FILE | Flags::ASYNC).bits()));
        allowed
            .extend([REGISTER_FILES_UPDATE, REGISTER_BUFFERS_UPDATE].map(Restriction::register_op));
        submitter.register_restrictions(&mut allowed)?;
        submitter.register_enable_rings()
    }

    /// # Safety
    ///
    /// Whatever the entry points to must stay valid until it completes.
    #[inline(always)]
    pub(super) unsafe fn push(&mut self, token: u64, entry: Entry) {
        let entry = entry.user_data(token);
        // SAFETY: the caller's promise is the same.
        while unsafe { self.ring.submission().push(&entry) }.is_err() {
            self.enter(0);
        }
    }

    /// Submits, collects what has completed, and waits until `wanted` completions are ready.
    #[inline(always)]
    fn enter(&mut self, wanted: u32) {
        let pending = self.ring.submission().len() as u32;
        // SAFETY: there is no argument, and each entry's safety was promised at `push`.
        let entered = unsafe {
            self.ring.submitter().enter::<libc::sigset_t>(pending, wanted, self.enter_flags, None)
        };
        if let Err(error) = entered {
            // Callers loop, so a passing shortage needs nothing more. With a broken ring no request
            // can be completed; ending the server lets its successor replay them.
            let passing = matches!(
                error.raw_os_error(),
                Some(libc::EINTR | libc::EAGAIN | libc::EBUSY | libc::ENOMEM)
            );
            assert!(passing, "io_uring failed: {error}");
        }
    }

    #[inline(always)]
    fn entry_for(&self, transfer: Transfer) -> Entry {
        let Transfer { memory: Span { start, len }, position, .. } = transfer;
        let (len, chunk) = (len as u32, transfer.chunk.into());
        let flags = if transfer.durable { libc::RWF_DSYNC } else { 0 };
        let entry = match (transfer.is_write, self.registers_buffers) {
            (false, true) => {
                opcode::ReadFixed::new(STORE_FILE, start, len, chunk).offset(position).build()
            }
            (false, false) => opcode::Read::new(STORE_FILE, start, len).offset(position).build(),
            (true, true) => opcode::WriteFixed::new(STORE_FILE, start, len, chunk)
                .offset(position)
                .rw_flags(flags)
                .build(),
            (true, false) => {
                opcode::Write::new(STORE_FILE, start, len).offset(position).rw_flags(flags).build()
            }
        };
        entry.flags(on_kernel_worker(transfer.may_block))
    }
}

#[inline(always)]
fn on_kernel_worker(wanted: bool) -> Flags {
    if wanted { Flags::ASYNC } else { Flags::empty() }
}

impl Ring for Uring {
    #[inline(always)]
    unsafe fn start(&mut self, token: u64, operation: Operation) {
        let entry = match operation {
            Operation::Transfer(transfer) => self.entry_for(transfer),
            Operation::Flush => {
                opcode::Fsync::new(STORE_FILE).flags(types::FsyncFlags::DATASYNC).build()
            }
            Operation::PunchHole { start, len } => {
                opcode::Fallocate::new(STORE_FILE, len).offset(start).mode(PUNCH_HOLE).build()
            }
            Operation::DiscardBlocks { start, len, may_block } => {
                opcode::UringCmd16::new(STORE_FILE, BLOCK_URING_CMD_DISCARD)
                    .addr(Some(start))
                    .cmd(u128::from(len).to_le_bytes())
                    .build()
                    .flags(on_kernel_worker(may_block))
            }
            Operation::Populate(Span { start, len }) => {
                opcode::Madvise::new(start.cast(), len as _, libc::MADV_POPULATE_WRITE).build()
            }
        };
        // SAFETY: the caller vouches for the operation's memory.
        unsafe { self.push(token, entry) }
    }

    fn start_timer(&mut self, token: u64, delay: &'static types::Timespec) {
        // SAFETY: the entry points only to a static.
        unsafe { self.push(token, opcode::Timeout::new(delay).build()) }
    }

    fn watch(&mut self, token: u64, source: BorrowedFd<'_>) {
        let entry =
            opcode::PollAdd::new(types::Fd(source.as_raw_fd()), libc::POLLIN as u32).multi(true);
        // SAFETY: the entry points to no memory.
        unsafe { self.push(token, entry.build()) };
        // The descriptor is only borrowed, so the kernel must take its reference now.
        self.enter(0);
    }

    unsafe fn register(&mut self, chunk: u8, memory: Span) -> io::Result<()> {
        let region = libc::iovec { iov_base: memory.start.cast(), iov_len: memory.len };
        match self.registers_buffers {
            // SAFETY: the caller's promise is the same.
            true => unsafe {
                self.ring.submitter().register_buffers_update(chunk.into(), &[region], None)
            },
            false => Ok(()),
        }
    }

    fn unregister(&mut self, chunk: u8) {
        // SAFETY: there is no memory. If this fails, the next registration replaces the old one.
        let _ = unsafe { self.register(chunk, Span { start: std::ptr::null_mut(), len: 0 }) };
    }

    fn spare_memory(&self) -> Option<u64> {
        self.memory?.spare()
    }

    #[inline(always)]
    fn poll(&mut self) {
        let submission = self.ring.submission();
        let has_work = !submission.is_empty() || submission.taskrun() || submission.cq_overflow();
        drop(submission);
        if has_work {
            self.enter(0);
        }
    }

    #[inline(always)]
    fn wait(&mut self) {
        self.enter(1);
    }

    #[inline(always)]
    fn completions(&mut self) -> usize {
        self.ring.completion().len()
    }

    #[inline(always)]
    fn pop(&mut self) -> Option<Completion> {
        let entry = self.ring.completion().next()?;
        let more = cqueue::more(entry.flags());
        Some(Completion { token: entry.user_data(), result: entry.result(), more })
    }
}

impl Drop for Uring {
    fn drop(&mut self) {
        // Otherwise the kernel closes the store some milliseconds after the ring, and a successor
        // waits. Unregistering all files would wait for ublk's fetches, for ever, on Linux 6.12.
        let _ = self.ring.submitter().register_files_update(STORE_FILE.0, &[-1]);
        if !self.closes_with_process {
            // SAFETY: the ring is not used again.
            unsafe { ManuallyDrop::drop(&mut self.ring) };
        }
    }
}
