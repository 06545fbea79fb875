//! One thread's share of a client's rings: take requests, queue them, complete them.

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::sync::Arc;
use std::sync::mpsc::{Receiver, Sender, TryRecvError};
use std::time::{Duration, Instant};

use io_uring::types::Timespec;
use nix::errno::Errno;
use nix::sys::socket::{Shutdown, shutdown};
use virtio_bindings::virtio_blk::*;

use super::config::MappedDevice;
use super::request::{Action, Chain};
use super::vring::{Broken, Vring};
use crate::frontend::error::Result;
use crate::frontend::polling::Poller;
use crate::queue::{
    Cursor, Event, LONG, Op, Outcome, Plaintext, Queue, Request, SECTOR, Span, Tag, is_out_of_space,
};
use crate::sys::hangs_up_within;

/// Every other token is a kick, numbered so that none is mistaken for one of an earlier config.
const WAKE_UP: u32 = 0;
const RETRY: u32 = 1;

/// How long a parked request waits before it is tried again.
static RETRY_DELAY: Timespec = Timespec::new().nsec(200_000_000);
/// QEMU reshapes a region by removing it and adding it again, while its rings run.
const REMAP_TIME: Duration = Duration::from_secs(2);

/// Completions are announced after this many requests, or a long one's worth of bytes, so that the
/// client refills while we go on.
const BATCH_REQUESTS: usize = 8;

/// Looks at the rings between two looks at the clock and the disk.
const SPINS: usize = 256;

/// A new device, and where to report once nothing uses the old one.
pub struct Reconfigure(pub Arc<MappedDevice>, pub Sender<io::Result<()>>);

#[derive(Clone, Debug)]
pub struct WorkerConfig {
    /// This worker serves the rings whose number, modulo `workers`, is `index`.
    pub index: usize,
    pub workers: usize,
    pub depth: u16,
    pub poll: Duration,
    pub block_size: u32,
    pub serial: String,
}

/// How to complete a request.
#[derive(Clone, Copy)]
struct Pending {
    ring: usize,
    head: u16,
    status: *mut u8,
    /// The bytes of data that success writes to the client.
    data_len: u32,
    is_write: bool,
}

struct Worker<'q, 'v> {
    queue: &'q mut Queue<'v>,
    config: WorkerConfig,
    wake_up: BorrowedFd<'q>,
    rings: Vec<Vring>,
    device: Arc<MappedDevice>,
    chain: Chain,
    /// Indexed by tag.
    pending: Vec<Pending>,
    /// Indexed by tag: what a read will write, kept only while that is logged.
    logged_reads: Vec<Vec<Span>>,
    free_tags: Vec<Tag>,
    retry_due: bool,
    /// A write has been parked for lack of space since the last retry.
    store_full: bool,
    remapping_until: Option<Instant>,
    /// The tokens of the current rings' kicks.
    kicks: std::ops::Range<u32>,
    /// Without a flush command, every write must be durable.
    write_through: bool,
    next_ring: usize,
    woken: bool,
    broken: bool,
}

/// Serves until `orders` is closed. `wake_up` is signalled after each order, and after closing.
pub fn serve(
    queue: &mut Queue<'_>,
    config: WorkerConfig,
    orders: Receiver<Reconfigure>,
    wake_up: BorrowedFd<'_>,
    listening: impl FnOnce(),
) -> Result<()> {
    queue.enable(None)?;
    queue.watch(WAKE_UP, wake_up);
    listening();
    let unused =
        Pending { ring: 0, head: 0, status: std::ptr::null_mut(), data_len: 0, is_write: false };
    let mut worker = Worker {
        queue,
        wake_up,
        rings: Vec::new(),
        device: Arc::default(),
        chain: Chain::default(),
        pending: vec![unused; config.depth.into()],
        free_tags: (0..config.depth).rev().collect(),
        kicks: RETRY + 1..RETRY + 1,
        logged_reads: vec![Vec::new(); config.depth.into()],
        retry_due: false,
        store_full: false,
        remapping_until: None,
        write_through: false,
        next_ring: 0,
        woken: false,
        broken: false,
        config,
    };
    loop {
        worker.run_until_woken();
        worker.drain();
        worker.woken = false;
        match orders.try_recv() {
            Ok(Reconfigure(device, report)) => drop(report.send(worker.attach(device))),
            Err(TryRecvError::Empty) => {}
            Err(TryRecvError::Disconnected) => return Ok(()),
        }
    }
}

impl Worker<'_, '_> {
    fn attach(&mut self, device: Arc<MappedDevice>) -> io::Result<()> {
        self.finish_parked(&device);
        self.queue.stop_helping();
        self.drain();
        self.queue.set_waiting_for_space(false);
        if !device.config.rings.is_empty() {
            // Firecracker, for one, ignores the block size.
            let keeps_to_blocks = device.config.features & 1 << VIRTIO_BLK_F_BLK_SIZE != 0;
            let granularity = if keeps_to_blocks { self.config.block_size } else { SECTOR as u32 };
            self.queue.set_granularity(granularity)?;
        }
        self.queue.hold_fence(!device.config.rings.is_empty())?;
        self.remapping_until = device.config.memory_removed.then(|| Instant::now() + REMAP_TIME);
        self.kicks.clone().for_each(|token| self.queue.unwatch(token));
        self.kicks.start = self.kicks.end;
        self.rings.clear();
        self.device = device.clone();
        self.broken = false;
        self.write_through = device.config.features & 1 << VIRTIO_BLK_F_FLUSH == 0;
        for ring_config in &device.config.rings {
            if usize::from(ring_config.index) % self.config.workers == self.config.index
                && let Some(ring) = Vring::attach(&device, ring_config)?
            {
                self.rings.push(ring);
                self.queue.watch(self.kicks.end, ring_config.kick.as_fd());
                self.kicks.end += 1;
            }
        }
        Ok(())
    }

    /// A ring that goes on replays what is parked, but one that stops must be left with nothing.
    fn finish_parked(&mut self, next: &MappedDevice) {
        let stops = |ring: &Vring| next.config.rings.iter().all(|it| it.index != ring.index);
        let client_waits = || {
            let connection = next.config.connection.as_ref();
            connection.is_some_and(|socket| !hangs_up_within(socket.as_fd(), Duration::ZERO))
        };
        while !self.broken
            && self.rings.iter().any(|ring| ring.has_parked() && stops(ring))
            && client_waits()
        {
            self.queue.wait();
            self.drain();
        }
    }

    #[cold]
    fn park(&mut self, ring: usize, head: u16) {
        self.rings[ring].park(head);
        if !std::mem::replace(&mut self.retry_due, true) {
            self.queue.wake_after(RETRY, &RETRY_DELAY);
        }
    }

    /// As QEMU's own driver does, since a guest takes an error for a dying disk.
    #[cold]
    fn wait_for_space(&mut self, pending: Pending) {
        self.store_full = true;
        self.queue.set_waiting_for_space(true);
        self.park(pending.ring, pending.head);
    }

    #[cold]
    fn retry_parked(&mut self) {
        self.rings.iter_mut().for_each(Vring::replay_parked);
        // One more round shows whether there is space now.
        self.retry_due = std::mem::take(&mut self.store_full);
        match self.retry_due {
            true => self.queue.wake_after(RETRY, &RETRY_DELAY),
            false => self.queue.set_waiting_for_space(false),
        }
    }

    fn run_until_woken(&mut self) {
        let mut poller = Poller::new(self.config.poll);
        while !self.woken {
            if self.step(true) {
                poller.found_work();
            } else if !self.rings.is_empty() && poller.should_spin(self.queue.transfers()) {
                self.spin();
            } else if !self.woken {
                self.sleep();
            }
        }
    }

    /// Finishes all that this server or an earlier one has taken.
    fn drain(&mut self) {
        loop {
            let progressed = self.step(false);
            if self.queue.is_idle() && (self.broken || !self.rings.iter().any(Vring::has_replay)) {
                return;
            }
            if !progressed {
                self.queue.wait();
            }
        }
    }

    /// Watches the rings for a moment, more closely than a whole step would. A pause instruction
    /// here costs a polling client up to a tenth of its requests.
    #[inline]
    fn spin(&mut self) {
        for _ in 0..SPINS.div_ceil(self.rings.len()) {
            if self.rings.iter_mut().any(Vring::has_new) {
                return self.chain.prefetch_likely_places();
            }
        }
    }

    fn sleep(&mut self) {
        if self.free_tags.is_empty() || self.broken {
            return self.queue.wait();
        }
        self.rings.iter().for_each(Vring::enable_kicks);
        if !self.rings.iter_mut().any(Vring::has_new) {
            self.queue.wait();
        }
        self.rings.iter().for_each(Vring::disable_kicks);
    }

    /// One turn over the rings and the queue. Returns whether any request began or ended.
    #[inline]
    fn step(&mut self, accept_new: bool) -> bool {
        let mut progressed = false;
        for _ in 0..self.rings.len() {
            if self.free_tags.is_empty() || self.broken {
                break;
            }
            // The turn passes on even when tags run out, so that no ring starves.
            self.next_ring =
                if self.next_ring + 1 < self.rings.len() { self.next_ring + 1 } else { 0 };
            match self.take_batch(self.next_ring, accept_new) {
                Ok(took) => progressed |= took,
                Err(Broken) => self.drop_client(),
            }
        }
        self.queue.poll();
        progressed |= self.handle_events();
        if self.queue.work() {
            self.handle_events();
            progressed = true;
        }
        progressed
    }

    #[inline]
    fn take_batch(&mut self, ring: usize, accept_new: bool) -> Result<bool, Broken> {
        let (mut requests, mut bytes) = (0, 0);
        while requests < BATCH_REQUESTS && bytes < LONG && !self.free_tags.is_empty() {
            let head = match self.rings[ring].take_replay() {
                None if accept_new => self.rings[ring].take_new()?,
                head => head,
            };
            let Some(head) = head else { break };
            bytes += self.begin(ring, head)?;
            requests += 1;
        }
        Ok(requests > 0)
    }

    /// Returns how many bytes that took to cipher. A long request's come later.
    #[inline]
    fn begin(&mut self, ring: usize, head: u16) -> Result<u64, Broken> {
        let Vring { descriptors, size, .. } = self.rings[ring];
        let parsed = self.chain.parse(&self.device.memory, descriptors, size, head);
        if matches!(parsed, Err(Broken) | Ok((Action::Refuse(_), _)))
            && self.remapping_until.is_some_and(|until| Instant::now() < until)
        {
            self.park(ring, head);
            return Ok(0);
        }
        let (action, status) = parsed?;
        let mut pending = Pending { ring, head, status, data_len: 0, is_write: false };
        match action {
            Action::Submit(request) => {
                let tag = self.free_tags.pop().expect("the caller checked");
                pending.data_len = if request.op == Op::Read { request.len as u32 } else { 0 };
                pending.is_write = matches!(request.op, Op::Write | Op::WriteZeroes);
                self.pending[usize::from(tag)] = pending;
                if self.device.dirty_log.is_some() && request.op == Op::Read {
                    self.logged_reads[usize::from(tag)].extend_from_slice(self.chain.data());
                }
                let request = Request { durable: self.write_through, ..request };
                // SAFETY: the device is replaced or dropped only after `drain`.
                unsafe { self.queue.submit(tag, request, Plaintext::Memory(self.chain.data())) };

                return Ok(if request.len < LONG { request.len } else { 0 });
            }
            Action::Identify => {
                let mut id = [0; VIRTIO_BLK_ID_BYTES as usize];
                id.iter_mut()
                    .zip(self.config.serial.bytes())
                    .for_each(|(place, byte)| *place = byte);
                let len = id.len().min(self.chain.data().iter().map(|span| span.len).sum());
                // SAFETY: the spans are in the current device, and hold `len` bytes.
                unsafe { Cursor::default().scatter(self.chain.data(), &id[..len]) };
                self.device.wrote(self.chain.data());
                self.complete(Pending { data_len: len as u32, ..pending }, VIRTIO_BLK_S_OK as u8);
            }
            Action::Refuse(status) => self.complete(pending, status),
        }
        Ok(0)
    }

    /// Completes and announces what has finished. Returns whether there was any.
    #[inline]
    fn handle_events(&mut self) -> bool {
        let mut finished = false;
        while let Some(event) = self.queue.next_event() {
            match event {
                Event::Finished(tag, outcome) => {
                    let pending = self.pending[usize::from(tag)];
                    if self.device.dirty_log.is_some() {
                        self.device.wrote(&self.logged_reads[usize::from(tag)]);
                        self.logged_reads[usize::from(tag)].clear();
                    }
                    match outcome {
                        Err(error) if pending.is_write && is_out_of_space(error) => {
                            self.wait_for_space(pending)
                        }
                        _ => self.complete(pending, status_of(outcome)),
                    }
                    self.free_tags.push(tag);
                    finished = true;
                }
                Event::Frontend { token: RETRY, .. } => {
                    self.retry_parked();
                    finished = true;
                }
                Event::Frontend { token: WAKE_UP, more, .. } => {
                    self.woken = true;
                    if !more {
                        self.queue.watch(WAKE_UP, self.wake_up);
                    }
                }
                Event::Frontend { token, result, more: false } if self.kicks.contains(&token) => {
                    self.renew_kick(token, result);
                }
                // A kick has done its job by waking us.
                Event::Frontend { .. } => {}
            }
        }
        self.rings.iter_mut().for_each(Vring::notify);
        finished
    }

    #[inline]
    fn complete(&mut self, pending: Pending, status: u8) {
        // SAFETY: the byte is in the current device, which outlives every pending request.
        unsafe { pending.status.write_volatile(status) };
        self.device.wrote(&[Span { start: pending.status, len: 1 }]);
        let data_len = if status == VIRTIO_BLK_S_OK as u8 { pending.data_len } else { 0 };
        self.rings[pending.ring].complete(pending.head, data_len + 1);
    }

    /// The kernel ends a watch when the completion ring overflows.
    #[cold]
    fn renew_kick(&mut self, token: u32, result: i32) {
        match result {
            0.. => self
                .queue
                .watch(token, self.rings[(token - self.kicks.start) as usize].kick.as_fd()),
            _ => self.drop_client(),
        }
    }

    /// The keeper sees the connection end, and reconfigures us.
    #[cold]
    fn drop_client(&mut self) {
        self.broken = true;
        if let Some(connection) = &self.device.config.connection {
            let _ = shutdown(connection.as_raw_fd(), Shutdown::Both);
        }
    }
}

#[inline]
fn status_of(outcome: Outcome) -> u8 {
    (match outcome {
        Ok(()) => VIRTIO_BLK_S_OK,
        Err(Errno::EOPNOTSUPP) => VIRTIO_BLK_S_UNSUPP,
        Err(_) => VIRTIO_BLK_S_IOERR,
    }) as u8
}
