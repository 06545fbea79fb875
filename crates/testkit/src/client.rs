//! An independent vhost-user-blk client: libblkio.

use std::mem::MaybeUninit;
use std::path::Path;
use std::ptr;
use std::time::Duration;

use anyhow::{Context, Result};
use blkio::{Blkio, Blkioq, MemoryRegion, ReqFlags};

const TIMEOUT: Duration = Duration::from_secs(60);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Io {
    Read,
    Write,
    WriteZeroes,
    Discard,
    Flush,
}

pub struct Client {
    queues: Vec<Blkioq>,
    /// Where the next request goes.
    next_queue: usize,
    memory: MemoryRegion,
    pub device: Blkio,
}

impl Client {
    /// A client that `polls` spins for completions, and otherwise sleeps.
    pub fn connect(socket: &Path, memory: usize, polls: bool, read_only: bool) -> Result<Self> {
        Self::connect_queues(socket, memory, polls, read_only, 1)
    }

    /// Requests take turns among the queues. With several, use [`collect`](Self::collect).
    pub fn connect_queues(
        socket: &Path,
        memory: usize,
        polls: bool,
        read_only: bool,
        queues: i32,
    ) -> Result<Self> {
        let mut device = Blkio::new("virtio-blk-vhost-user")?;
        device.set_str("path", socket.to_str().context("the socket's path is not UTF-8")?)?;
        device.set_bool("read-only", read_only)?;
        device.connect()?;
        device.set_i32("num-queues", queues * i32::from(!polls))?;
        device.set_i32("num-poll-queues", queues * i32::from(polls))?;
        let started = device.start()?;
        let queues = started.queues.into_iter().chain(started.poll_queues).collect();
        let memory = device.alloc_mem_region(memory.next_multiple_of(4096))?;
        device.map_mem_region(&memory)?;
        Ok(Self { queues, next_queue: 0, memory, device })
    }

    pub fn new(socket: &Path) -> Self {
        Self::connect(socket, 16 << 20, false, false).unwrap()
    }

    pub fn capacity(&self) -> u64 {
        self.device.get_u64("capacity").expect("the client is connected")
    }

    /// Moves to a new piece of shared memory, and takes the old one away from the server.
    pub fn replace_memory(&mut self) -> Result<()> {
        let fresh = self.device.alloc_mem_region(self.memory.len)?;
        self.device.map_mem_region(&fresh)?;
        let old = std::mem::replace(&mut self.memory, fresh);
        self.device.unmap_mem_region(&old);
        self.device.free_mem_region(&old);
        Ok(())
    }

    /// The memory that the server shares. Leave alone the parts that requests are using.
    pub fn memory(&mut self) -> &mut [u8] {
        // SAFETY: the region stays mapped for as long as `self`.
        unsafe { std::slice::from_raw_parts_mut(self.memory.addr as *mut u8, self.memory.len) }
    }

    /// `at` is the data's place in [`memory`](Self::memory), and names the request when it ends.
    #[inline]
    pub fn start(&mut self, io: Io, offset: u64, at: usize, len: usize) {
        let has_data = matches!(io, Io::Read | Io::Write);
        let data = if has_data { self.memory()[at..][..len].as_mut_ptr() } else { ptr::null_mut() };
        self.next_queue =
            if self.next_queue + 1 < self.queues.len() { self.next_queue + 1 } else { 0 };
        let (queue, flags) = (&mut self.queues[self.next_queue], ReqFlags::empty());
        match io {
            Io::Read => queue.read(offset, data, len, at, flags),
            Io::Write => queue.write(offset, data, len, at, flags),
            Io::WriteZeroes => queue.write_zeroes(offset, len as u64, at, flags),
            Io::Discard => queue.discard(offset, len as u64, at, flags),
            Io::Flush => queue.flush(at, flags),
        }
    }

    /// Submits, and appends whatever has ended on any queue, without waiting.
    #[inline]
    pub fn collect(&mut self, ended: &mut Vec<(usize, bool)>) -> Result<()> {
        self.queues.iter_mut().try_for_each(|queue| Self::complete(queue, 0, None, ended))
    }

    /// Waits for at least one request, and appends the place and success of each that has ended.
    #[inline]
    pub fn wait(&mut self, ended: &mut Vec<(usize, bool)>) -> Result<()> {
        self.wait_for(TIMEOUT, ended)
    }

    #[inline]
    pub fn wait_for(
        &mut self,
        mut timeout: Duration,
        ended: &mut Vec<(usize, bool)>,
    ) -> Result<()> {
        Self::complete(&mut self.queues[0], 1, Some(&mut timeout), ended)
    }

    #[inline]
    fn complete(
        queue: &mut Blkioq,
        least: usize,
        timeout: Option<&mut Duration>,
        ended: &mut Vec<(usize, bool)>,
    ) -> Result<()> {
        let mut completions = [const { MaybeUninit::uninit() }; 64];
        let count = queue.do_io(&mut completions, least, timeout, None)?;
        // SAFETY: `do_io` has filled in the first `count`.
        let filled =
            completions[..count].iter().map(|completion| unsafe { completion.assume_init_ref() });
        ended.extend(filled.map(|completion| (completion.user_data, completion.ret == 0)));
        Ok(())
    }

    /// One request, whose data is at the start of the memory. Returns whether it succeeded.
    pub fn request(&mut self, io: Io, offset: u64, len: usize) -> bool {
        self.start(io, offset, 0, len);
        let mut ended = Vec::new();
        self.wait(&mut ended).unwrap();
        ended[0].1
    }

    pub fn read(&mut self, offset: u64, len: usize) -> Option<Vec<u8>> {
        self.request(Io::Read, offset, len).then(|| self.memory()[..len].to_vec())
    }

    pub fn write(&mut self, offset: u64, data: &[u8]) -> bool {
        self.memory()[..data.len()].copy_from_slice(data);
        self.request(Io::Write, offset, data.len())
    }
}
