//! An independent vhost-user-blk client: libblkio, with one queue.

use std::mem::MaybeUninit;
use std::path::Path;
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
    queue: Blkioq,
    memory: MemoryRegion,
    pub device: Blkio,
}

impl Client {
    /// A client that `polls` spins for completions, and otherwise sleeps.
    pub fn connect(socket: &Path, memory: usize, polls: bool, read_only: bool) -> Result<Self> {
        let mut device = Blkio::new("virtio-blk-vhost-user")?;
        device.set_str("path", socket.to_str().context("the socket's path is not UTF-8")?)?;
        device.set_bool("read-only", read_only)?;
        device.connect()?;
        device.set_i32("num-queues", (!polls).into())?;
        device.set_i32("num-poll-queues", polls.into())?;
        let started = device.start()?;
        let queue = started
            .queues
            .into_iter()
            .chain(started.poll_queues)
            .next()
            .context("no queue was started")?;
        let memory = device.alloc_mem_region(memory.next_multiple_of(4096))?;
        device.map_mem_region(&memory)?;
        Ok(Self { queue, memory, device })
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
        let flags = ReqFlags::empty();
        match io {
            Io::Read | Io::Write => {
                let data = self.memory()[at..][..len].as_mut_ptr();
                match io {
                    Io::Read => self.queue.read(offset, data, len, at, flags),
                    _ => self.queue.write(offset, data, len, at, flags),
                }
            }
            Io::WriteZeroes => self.queue.write_zeroes(offset, len as u64, at, flags),
            Io::Discard => self.queue.discard(offset, len as u64, at, flags),
            Io::Flush => self.queue.flush(at, flags),
        }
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
        let mut completions = [const { MaybeUninit::uninit() }; 64];
        let count = self.queue.do_io(&mut completions, 1, Some(&mut timeout), None)?;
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
