//! The thread's one io_uring, restricted to the operations that queues and front ends use.

use std::io;
use std::mem::ManuallyDrop;
use std::os::fd::RawFd;

use io_uring::register::Restriction;
use io_uring::{IoUring, cqueue, opcode, squeue, types};

use super::error::Error;

/// The ring's registered files.
pub(super) const STORE_FILE: types::Fixed = types::Fixed(0);
pub const FRONTEND_FILE: types::Fixed = types::Fixed(1);

const SUBMISSION_ENTRIES: u32 = 128;
const ENTER_GETEVENTS: u32 = 1;
const ENTER_NO_IOWAIT: u32 = 1 << 7;
const REGISTER_FILES_UPDATE: u8 = 6;

const OPERATIONS: [u8; 10] = [
    opcode::Read::CODE,
    opcode::Write::CODE,
    opcode::ReadFixed::CODE,
    opcode::WriteFixed::CODE,
    opcode::Fsync::CODE,
    opcode::Fallocate::CODE,
    opcode::UringCmd16::CODE,
    opcode::PollAdd::CODE,
    opcode::PollRemove::CODE,
    opcode::Timeout::CODE,
];

pub(super) struct Ring {
    ring: ManuallyDrop<IoUring>,
    enter_flags: u32,
    pub closes_with_process: bool,
}

impl Ring {
    /// A disabled ring that only this thread may use.
    pub fn new(most_in_flight: usize) -> Result<Self, Error> {
        let ring: IoUring = IoUring::builder()
            .setup_single_issuer()
            .setup_defer_taskrun()
            .setup_taskrun_flag()
            .setup_submit_all()
            .setup_no_sqarray()
            .setup_r_disabled()
            .setup_cqsize((most_in_flight as u32).max(2 * SUBMISSION_ENTRIES))
            .build(SUBMISSION_ENTRIES)
            .map_err(Error::from_setup)?;
        // Waiting for a client is not waiting for a disk, and should not show as iowait.
        let no_iowait = if ring.params().is_feature_no_iowait() { ENTER_NO_IOWAIT } else { 0 };
        Ok(Self {
            ring: ManuallyDrop::new(ring),
            enter_flags: ENTER_GETEVENTS | no_iowait,
            closes_with_process: false,
        })
    }

    /// # Safety
    ///
    /// The region must stay mapped for as long as entries that use it are pushed or in flight.
    pub unsafe fn register_buffers(&self, region: libc::iovec) -> io::Result<()> {
        // SAFETY: the caller's promise is the same.
        unsafe { self.ring.submitter().register_buffers(&[region]) }
    }

    pub fn enable(&self, files: &[RawFd]) -> io::Result<()> {
        let submitter = self.ring.submitter();
        submitter.register_files(files)?;
        let mut allowed: Vec<_> = OPERATIONS.into_iter().map(Restriction::sqe_op).collect();
        allowed.push(Restriction::sqe_flags_allowed(squeue::Flags::FIXED_FILE.bits()));
        allowed.push(Restriction::register_op(REGISTER_FILES_UPDATE));
        submitter.register_restrictions(&mut allowed)?;
        submitter.register_enable_rings()
    }

    /// # Safety
    ///
    /// Whatever the entry points to must stay valid until it completes.
    #[inline(always)]
    pub unsafe fn push(&mut self, entry: &squeue::Entry) {
        // SAFETY: the caller's promise is the same.
        while unsafe { self.ring.submission().push(entry) }.is_err() {
            self.enter(0);
        }
    }

    #[inline(always)]
    pub fn pop(&mut self) -> Option<cqueue::Entry> {
        self.ring.completion().next()
    }

    pub fn has_completions(&mut self) -> bool {
        !self.ring.completion().is_empty()
    }

    /// Whether entering the kernel would submit or complete anything.
    #[inline(always)]
    pub fn needs_entering(&mut self) -> bool {
        let submission = self.ring.submission();
        !submission.is_empty() || submission.taskrun() || submission.cq_overflow()
    }

    /// Submits, collects what has completed, and waits until `wanted` completions are ready.
    #[inline(always)]
    pub fn enter(&mut self, wanted: u32) {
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
}

impl Drop for Ring {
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
