//! One thread's share of a ublk queue: fetch a request for each of its tags, and commit each result
//! with the next fetch. The queue copies the data through the character device.

use std::fs::File;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use io_uring::opcode::UringCmd16;
use libublk_rs_sys::{self as ublk, ublksrv_io_cmd, ublksrv_io_desc};
use memmap2::{MmapOptions, MmapRaw};
use nix::errno::Errno;

use super::latency::LoneRequests;
use crate::error::IoContext;
use crate::frontend::error::Result;
use crate::frontend::polling::Poller;
use crate::queue::{
    Event, FRONTEND_FILE, LONG, Op, Outcome, Plaintext, Queue, Request, SECTOR, Tag,
};
use crate::sys::process::{set_realtime, sleeps_of_this_thread};

/// Every other token is a tag.
const STOP: u32 = u32::MAX;

#[derive(Clone, Debug)]
pub struct WorkerConfig {
    pub kernel_queue: u16,
    pub depth: u16,
    pub tags: Vec<Tag>,
    /// While requests come one at a time, a thread on its submitter's CPU runs ahead of it, which
    /// skips the fair scheduler twice per request. Any other spins, which saves a wake-up.
    pub may_be_realtime: bool,
    pub poll: Duration,
}

struct Worker<'q, 'v> {
    queue: &'q mut Queue<'v>,
    device: BorrowedFd<'v>,
    config: WorkerConfig,
    /// The kernel's description of each tag's request.
    descriptors: MmapRaw,
    lone_requests: LoneRequests,
    stopping: bool,
}

/// Serves until `stop` is signalled or the disk is stopped. `fetching` is called once the kernel
/// has a fetch for every tag. What is fetched but not committed is sent to the next server.
pub fn serve<'v>(
    queue: &mut Queue<'v>,
    device: &'v File,
    config: WorkerConfig,
    stop: BorrowedFd<'_>,
    fetching: impl FnOnce(),
) -> Result<()> {
    let page = crate::sys::page_size();
    let span = |tags: u32| (tags as usize * size_of::<ublksrv_io_desc>()).next_multiple_of(page);
    let descriptors = MmapOptions::new()
        .offset(u64::from(config.kernel_queue) * span(ublk::UBLK_MAX_QUEUE_DEPTH) as u64)
        .len(span(config.depth.into()))
        .map_raw_read_only(device)
        .doing("cannot map the ublk queue")?;
    queue.enable(Some(device.as_fd()))?;
    queue.hold_fence(true)?;
    // If the ring closes while this thread lives, Linux 6.12 can hand it a request after taking back
    // all the others. That one is never replayed, and the disk hangs for good.
    queue.close_ring_with_process();
    let (device, lone_requests) = (device.as_fd(), LoneRequests::default());
    let mut worker = Worker { queue, device, config, descriptors, lone_requests, stopping: false };
    // In one submission: before Linux 7.1, a server that dies halfway never finishes dying.
    for tag in std::mem::take(&mut worker.config.tags) {
        worker.send(ublk::UBLK_U_IO_FETCH_REQ, tag, 0);
    }
    worker.queue.watch(STOP, stop);
    fetching();
    worker.run()
}

impl Worker<'_, '_> {
    fn run(&mut self) -> Result<()> {
        let mut poller = Poller::new(self.config.poll);
        loop {
            let is_last_look = self.stopping && self.queue.is_idle();
            if is_last_look {
                self.queue.poll();
            } else if !self.queue.work() {
                let may_spin = !self.config.poll.is_zero() && self.lone_requests.prevail();
                match may_spin && poller.should_spin(self.queue.transfers()) {
                    true => self.queue.poll(),
                    false => self.queue.sleep(),
                }
            }
            match self.handle_events()? {
                true => poller.found_work(),
                false if is_last_look => return Ok(()),
                false => {}
            }
        }
    }

    /// Returns whether there was any.
    #[inline(always)]
    fn handle_events(&mut self) -> Result<bool> {
        let (mut any, mut first_of_batch) = (false, true);
        while let Some(event) = self.queue.next_event() {
            any = true;
            match event {
                Event::Finished(tag, outcome) => self.commit(tag, outcome),
                Event::Frontend { token: STOP, .. } => self.stop(),
                Event::Frontend { result: ublk::UBLK_IO_RES_ABORT, .. } => {
                    self.queue.shared().quiesced.store(true, Relaxed);
                    self.stop();
                }
                // Under load there would be no end to them.
                Event::Frontend { result: 0, .. }
                    if self.stopping && !self.queue.shared().quiesced.load(Relaxed) => {}
                Event::Frontend { token, result: 0, .. } => {
                    self.begin(token as Tag, std::mem::take(&mut first_of_batch))
                }
                Event::Frontend { result, .. } => {
                    Err(Errno::from_raw(-result)).doing("the ublk driver refused a command")?
                }
            }
        }
        Ok(any)
    }

    #[cold]
    fn stop(&mut self) {
        self.queue.stop_helping();
        self.stopping = true;
    }

    #[cold]
    fn update_priority(&mut self) {
        if self.queue.shared().holds_swap.load(Relaxed) {
            return;
        }
        // Some control groups forbid it, and it only saves time.
        self.config.may_be_realtime =
            self.config.may_be_realtime && set_realtime(self.lone_requests.prevail()).is_ok();
    }

    #[inline(always)]
    fn descriptor(&self, tag: Tag) -> ublksrv_io_desc {
        assert!(tag < self.config.depth);
        // SAFETY: the mapping has an entry for every tag, which the kernel leaves alone until the
        // request is committed.
        unsafe {
            self.descriptors.as_ptr().cast::<ublksrv_io_desc>().add(tag.into()).read_volatile()
        }
    }

    #[inline(always)]
    fn begin(&mut self, tag: Tag, first_of_batch: bool) {
        let descriptor = self.descriptor(tag);
        let request = Request {
            op: Op::Read,
            sector: descriptor.start_sector,
            len: u64::from(descriptor.nr_sectors) * SECTOR,
            durable: descriptor.op_flags & ublk::UBLK_IO_F_FUA != 0,
        };
        let request = match descriptor.op_flags & 0xff {
            ublk::UBLK_IO_OP_READ => request,
            ublk::UBLK_IO_OP_WRITE => Request { op: Op::Write, ..request },
            ublk::UBLK_IO_OP_DISCARD => Request { op: Op::Discard, ..request },
            ublk::UBLK_IO_OP_FLUSH => Request::FLUSH,
            _ => return self.commit(tag, Err(Errno::EOPNOTSUPP)),
        };
        let position = u64::from(ublk::UBLKSRV_IO_BUF_OFFSET)
            + (u64::from(self.config.kernel_queue) << ublk::UBLK_QID_OFF)
            + (u64::from(tag) << ublk::UBLK_TAG_OFF);
        let alone = first_of_batch && !self.queue.is_busy();
        // SAFETY: the device outlives the queue.
        unsafe { self.queue.submit(tag, request, Plaintext::File(self.device, position)) };
        // A long request counts only if this thread is the one to cipher it.
        let counts = request.len < LONG || self.queue.is_busy();
        if counts && self.lone_requests.count(alone && request.len < LONG, sleeps_of_this_thread) {
            self.update_priority();
        }
    }

    #[inline(always)]
    fn commit(&mut self, tag: Tag, outcome: Outcome) {
        let descriptor = self.descriptor(tag);
        let result = match (outcome, descriptor.op_flags & 0xff) {
            (Ok(()), ublk::UBLK_IO_OP_READ | ublk::UBLK_IO_OP_WRITE) => {
                descriptor.nr_sectors as i32 * SECTOR as i32
            }
            (Ok(()), _) => 0,
            (Err(error @ (Errno::ENOSPC | Errno::EOPNOTSUPP)), _) => -(error as i32),
            // The block layer reads other numbers as hints, such as to try again.
            (Err(_), _) => -libc::EIO,
        };
        self.send(ublk::UBLK_U_IO_COMMIT_AND_FETCH_REQ, tag, result);
    }

    #[inline(always)]
    fn send(&mut self, op: u32, tag: Tag, result: i32) {
        let command = ublksrv_io_cmd { q_id: self.config.kernel_queue, tag, result, addr: 0 };
        // SAFETY: the command is 16 bytes with no padding, and points to no memory.
        unsafe {
            let bytes = std::mem::transmute::<ublksrv_io_cmd, [u8; 16]>(command);
            self.queue.push(tag.into(), UringCmd16::new(FRONTEND_FILE, op).cmd(bytes).build());
        }
    }
}
