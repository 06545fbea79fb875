//! One ublk queue: fetch a request for every tag, and commit each result with the next fetch.

use std::fs::File;
use std::os::fd::{AsFd, BorrowedFd};

use io_uring::opcode::UringCmd16;
use libublk_rs_sys::{self as ublk, ublksrv_io_cmd, ublksrv_io_desc};
use memmap2::{MmapOptions, MmapRaw};
use nix::errno::Errno;

use super::priority::{Advice, PAUSE, Priority};
use crate::error::IoContext;
use crate::frontend::error::Result;
use crate::queue::{Event, FRONTEND_FILE, Op, Outcome, Queue, Request, SECTOR, Tag};
use crate::sys::process::set_realtime;

/// Every other token is a tag.
const STOP: u32 = u32::MAX;

#[derive(Clone, Copy, Debug)]
pub struct WorkerConfig {
    pub index: u16,
    pub depth: u16,
    pub may_be_realtime: bool,
}

struct Worker<'q, 'v> {
    queue: &'q mut Queue<'v>,
    index: u16,
    /// The kernel's description of each tag's request.
    descriptors: MmapRaw,
    depth: u16,
    priority: Option<Priority>,
}

/// Serves until `stop` is signalled or the disk is stopped. `fetching` is called once the kernel
/// has a fetch for every tag. What is fetched but not committed is sent to the next server.
pub fn serve(
    queue: &mut Queue<'_>,
    device: &File,
    config: WorkerConfig,
    stop: BorrowedFd<'_>,
    fetching: impl FnOnce(),
) -> Result<()> {
    let WorkerConfig { index, depth, may_be_realtime } = config;
    let page = crate::sys::page_size();
    let span = |tags: u32| (tags as usize * size_of::<ublksrv_io_desc>()).next_multiple_of(page);
    let descriptors = MmapOptions::new()
        .offset(u64::from(index) * span(ublk::UBLK_MAX_QUEUE_DEPTH) as u64)
        .len(span(depth.into()))
        .map_raw_read_only(device)
        .doing("cannot map the ublk queue")?;
    queue.hold_fence(true)?;
    queue.enable(Some(device.as_fd()))?;
    // If the ring closes while this thread lives, Linux 6.12 can hand it a request after taking back
    // all the others. That one is never replayed, and the disk hangs for good.
    queue.close_ring_with_process();
    let mut worker = Worker {
        queue,
        index,
        descriptors,
        depth,
        priority: may_be_realtime.then(Priority::default),
    };
    for tag in 0..depth {
        worker.send(ublk::UBLK_U_IO_FETCH_REQ, tag, 0);
    }
    worker.queue.watch(STOP, stop);
    fetching();
    worker.run()
}

impl Worker<'_, '_> {
    fn run(&mut self) -> Result<()> {
        let mut stopping = false;
        while !(stopping && self.queue.is_idle()) {
            self.queue.wait();
            let mut first_of_batch = true;
            while let Some(event) = self.queue.next_event() {
                match event {
                    Event::Finished(tag, outcome) => self.commit(tag, outcome),
                    Event::Frontend { token: STOP, .. }
                    | Event::Frontend { result: ublk::UBLK_IO_RES_ABORT, .. } => {
                        stopping = true;
                    }
                    Event::Frontend { result: 0, .. } if stopping => {}
                    Event::Frontend { token, result: 0, .. } => {
                        let alone = std::mem::take(&mut first_of_batch) && self.queue.is_idle();
                        self.begin(token as Tag);
                        if let Some(advice) = self
                            .priority
                            .as_mut()
                            .and_then(|priority| priority.after_request(alone))
                        {
                            self.follow(advice);
                        }
                    }
                    Event::Frontend { result, .. } => {
                        Err(Errno::from_raw(-result)).doing("the ublk driver refused a command")?
                    }
                }
            }
        }
        self.queue.poll();
        Ok(())
    }

    #[cold]
    fn follow(&mut self, advice: Advice) {
        match advice {
            Advice::Pause => {
                self.queue.poll();
                std::thread::sleep(PAUSE);
                self.queue.poll();
            }
            // Some control groups forbid it, and it only saves time.
            Advice::BeRealtime(realtime) => {
                if set_realtime(realtime).is_err() {
                    self.priority = None;
                }
            }
        }
    }

    #[inline(always)]
    fn descriptor(&self, tag: Tag) -> ublksrv_io_desc {
        assert!(tag < self.depth);
        // SAFETY: the mapping has an entry for every tag, which the kernel leaves alone until the
        // request is committed.
        unsafe {
            self.descriptors.as_ptr().cast::<ublksrv_io_desc>().add(tag.into()).read_volatile()
        }
    }

    #[inline(always)]
    fn begin(&mut self, tag: Tag) {
        let descriptor = self.descriptor(tag);
        let request = Request {
            op: Op::Read,
            sector: descriptor.start_sector,
            len: u64::from(descriptor.nr_sectors) * SECTOR,
            durable: descriptor.op_flags & ublk::UBLK_IO_F_FUA != 0,
        };
        match descriptor.op_flags & 0xff {
            ublk::UBLK_IO_OP_READ => self.queue.submit(tag, request),
            ublk::UBLK_IO_OP_WRITE => self.queue.submit(tag, Request { op: Op::Write, ..request }),
            ublk::UBLK_IO_OP_DISCARD => {
                self.queue.submit(tag, Request { op: Op::Discard, ..request })
            }
            ublk::UBLK_IO_OP_FLUSH => self.queue.submit(tag, Request::FLUSH),
            _ => self.commit(tag, Err(Errno::EOPNOTSUPP)),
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
        let addr = self.queue.buffer(tag).as_mut_ptr() as u64;
        let command = ublksrv_io_cmd { q_id: self.index, tag, result, addr };
        // SAFETY: the command is 16 bytes with no padding. The kernel uses the tag's buffer only
        // until it hands us the next request, and only while this thread is in the ring.
        unsafe {
            let bytes = std::mem::transmute::<ublksrv_io_cmd, [u8; 16]>(command);
            self.queue.push(tag.into(), UringCmd16::new(FRONTEND_FILE, op).cmd(bytes).build());
        }
    }
}
