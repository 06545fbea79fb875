//! A vhost-user client that writes its own descriptors, so that it can write odd and wrong ones.

use std::fs::File;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::os::unix::fs::FileExt;
use std::path::Path;

use nix::poll::{PollFd, PollFlags, poll};
use nix::sys::memfd::{MFdFlags, memfd_create};
use vhost::vhost_user::message::{VhostUserHeaderFlag, VhostUserInflight};
use vhost::vhost_user::{Frontend, VhostUserFrontend};
use vhost::{VhostBackend, VhostUserMemoryRegionInfo, VringConfigData};
use vmm_sys_util::eventfd::{EFD_NONBLOCK, EventFd};

use crate::Lab;

pub const NEXT: u16 = 1;
pub const WRITABLE: u16 = 2;
pub const INDIRECT: u16 = 4;
pub const READ: u32 = 0;
pub const WRITE: u32 = 1;
pub const FLUSH: u32 = 4;
pub const LOG_ALL: u64 = 1 << 26;
pub const EVENT_IDX: u64 = 1 << 29;

pub const RING_SIZE: u16 = 256;
/// Each ring has this much, from address 0 on: descriptors, then available, then used.
const RING_SPACE: u64 = 16 << 10;
/// Free for tests to use, up to [`END`]. Two regions meet at [`SEAM`].
pub const FREE: u64 = 1 << 20;
pub const SEAM: u64 = 2 << 20;
pub const END: u64 = 4 << 20;

/// Address, length, flags and next.
pub type Descriptor = (u64, u32, u16, u16);

pub fn header(kind: u32, sector: u64) -> [u8; 16] {
    (u128::from(kind) | u128::from(sector) << 64).to_le_bytes()
}

/// Links buffers, given as address, length and flags, into one chain.
pub fn chain(buffers: &[(u64, u32, u16)]) -> Vec<Descriptor> {
    let link = |(index, &(address, len, flags)): (u16, _)| {
        (address, len, flags | u16::from(usize::from(index) < buffers.len()), index)
    };
    (1..).zip(buffers).map(link).collect()
}

/// Our addresses are made up: the server only ever subtracts them.
const BASE: u64 = 1 << 40;

pub fn ring_addresses(ring: usize, logged: bool) -> VringConfigData {
    let start = ring as u64 * RING_SPACE;
    VringConfigData {
        queue_max_size: RING_SIZE,
        queue_size: RING_SIZE,
        desc_table_addr: BASE + start,
        avail_ring_addr: BASE + start + 4096,
        used_ring_addr: BASE + start + 8192,
        flags: logged.into(),
        log_addr: logged.then_some(start + 8192),
    }
}

pub struct RawGuest {
    pub frontend: Frontend,
    pub memory: File,
    /// Each ring's kick and call.
    pub eventfds: Vec<(EventFd, EventFd)>,
    pub inflight: (VhostUserInflight, File),
    pub features: u64,
}

impl RawGuest {
    /// Takes every feature but those in `declined`.
    pub fn connect(lab: &Lab, rings: usize, declined: u64) -> Self {
        Self::connect_to(&lab.path("socket"), rings, declined)
    }

    pub fn connect_to(socket: &Path, rings: usize, declined: u64) -> Self {
        let mut guest = Self::stopped(socket, rings, declined);
        guest.start();
        guest
    }

    /// Connected, as a migration's destination is, with its rings yet to [`start`](Self::start).
    pub fn stopped(socket: &Path, rings: usize, declined: u64) -> Self {
        let memory = File::from(memfd_create(c"guest", MFdFlags::MFD_CLOEXEC).unwrap());
        memory.set_len(END).unwrap();
        let (mut frontend, features) = Self::negotiate(socket, declined);
        let inflight = frontend
            .get_inflight_fd(&VhostUserInflight::new(0, 0, rings as u16, RING_SIZE))
            .unwrap();
        let eventfds = (0..rings)
            .map(|_| [(); 2].map(|()| EventFd::new(EFD_NONBLOCK).unwrap()).into())
            .collect();
        Self { frontend, memory, eventfds, inflight, features }
    }

    pub fn reconnect(&mut self, lab: &Lab) {
        self.frontend = Self::negotiate(&lab.path("socket"), !self.features).0;
        self.start();
    }

    fn negotiate(socket: &Path, declined: u64) -> (Frontend, u64) {
        let mut frontend = Frontend::connect(socket, 256).unwrap();
        let features = frontend.get_features().unwrap() & !declined;
        frontend.set_features(features).unwrap();
        let protocol = frontend.get_protocol_features().unwrap();
        frontend.set_protocol_features(protocol).unwrap();
        frontend.set_hdr_flags(VhostUserHeaderFlag::NEED_REPLY);
        (frontend, features)
    }

    fn region(&self, start: u64) -> VhostUserMemoryRegionInfo {
        VhostUserMemoryRegionInfo {
            guest_phys_addr: start,
            memory_size: SEAM,
            userspace_addr: BASE + start,
            mmap_offset: start,
            mmap_handle: self.memory.as_raw_fd(),
        }
    }

    pub fn without_upper_region(&mut self, work: impl FnOnce(&Self)) {
        self.frontend.remove_mem_region(&self.region(SEAM)).unwrap();
        work(self);
        self.frontend.add_mem_region(&self.region(SEAM)).unwrap();
    }

    /// Stops every ring, as QEMU does when its VM stops.
    pub fn pause(&mut self) {
        let rings = 0..self.eventfds.len();
        rings.clone().for_each(|ring| self.frontend.set_vring_enable(ring, false).unwrap());
        rings.for_each(|ring| _ = self.frontend.get_vring_base(ring).unwrap());
    }

    pub fn start(&mut self) {
        self.frontend.set_inflight_fd(&self.inflight.0, self.inflight.1.as_raw_fd()).unwrap();
        self.frontend.set_mem_table(&[self.region(0), self.region(SEAM)]).unwrap();
        for (ring, (kick, call)) in self.eventfds.iter().enumerate() {
            self.frontend.set_vring_num(ring, RING_SIZE).unwrap();
            self.frontend.set_vring_addr(ring, &ring_addresses(ring, false)).unwrap();
            self.frontend.set_vring_call(ring, call).unwrap();
            self.frontend.set_vring_kick(ring, kick).unwrap();
            self.frontend.set_vring_enable(ring, true).unwrap();
        }
    }

    pub fn put(&self, address: u64, bytes: &[u8]) {
        self.memory.write_all_at(bytes, address).unwrap();
    }

    pub fn get(&self, address: u64, len: usize) -> Vec<u8> {
        let mut bytes = vec![0; len];
        self.memory.read_exact_at(&mut bytes, address).unwrap();
        bytes
    }

    fn word(&self, address: u64) -> u16 {
        // A copy by the kernel can tear, so a value counts once it has been seen twice.
        let read = || u16::from_le_bytes(self.get(address, 2).try_into().unwrap());
        std::iter::repeat_with(|| (read(), read()))
            .find(|(first, second)| first == second)
            .unwrap()
            .0
    }

    fn set_word(&self, address: u64, value: u16) {
        let mapping =
            memmap2::MmapOptions::new().offset(address).len(2).map_raw(&self.memory).unwrap();
        // SAFETY: the mapping is two aligned bytes.
        unsafe { std::sync::atomic::AtomicU16::from_ptr(mapping.as_mut_ptr().cast()) }
            .store(value, std::sync::atomic::Ordering::SeqCst);
    }

    pub fn put_table(&self, address: u64, descriptors: &[Descriptor]) {
        let encode = |&(address, len, flags, next): &Descriptor| {
            (u128::from(address)
                | u128::from(len) << 64
                | u128::from(flags) << 96
                | u128::from(next) << 112)
                .to_le_bytes()
        };
        self.put(address, &descriptors.iter().flat_map(encode).collect::<Vec<_>>());
    }

    pub fn used_index(&self, ring: usize) -> u16 {
        self.word(ring as u64 * RING_SPACE + 8192 + 2)
    }

    /// Offers `heads`, and kicks only if the server has asked for it.
    pub fn offer(&self, ring: usize, descriptors: &[Descriptor], heads: &[u16]) {
        let (table, size) = (ring as u64 * RING_SPACE, u64::from(RING_SIZE));
        let (available, used) = (table + 4096, table + 8192);
        self.put_table(table, descriptors);
        let old = self.word(available + 2);
        for (index, head) in (u64::from(old)..).zip(heads) {
            self.put(available + 4 + 2 * (index % size), &head.to_le_bytes());
        }
        self.put(available + 4 + 2 * size, &old.to_le_bytes());
        self.set_word(available + 2, old.wrapping_add(heads.len() as u16));
        let wanted = match self.features & EVENT_IDX {
            0 => self.word(used) & 1 == 0,
            _ => usize::from(self.word(used + 4 + 8 * size).wrapping_sub(old)) < heads.len(),
        };
        if wanted {
            self.eventfds[ring].0.write(1).unwrap();
        }
    }

    /// Waits for a notification after which the used index is `index`. Returns false if the server
    /// hangs up instead.
    pub fn await_used(&self, ring: usize, index: u16) -> bool {
        loop {
            let descriptors = [self.eventfds[ring].1.as_raw_fd(), self.frontend.as_raw_fd()];
            let mut sources = descriptors.map(|raw| {
                // SAFETY: `self` keeps both open.
                PollFd::new(unsafe { BorrowedFd::borrow_raw(raw) }, PollFlags::POLLIN)
            });
            assert_ne!(poll(&mut sources, 30_000u16), Ok(0), "no notification came");
            if self.eventfds[ring].1.read().is_err() && sources[1].any() == Some(true) {
                return false;
            }
            if self.used_index(ring) == index {
                return true;
            }
        }
    }

    /// Runs the chain at descriptor 0, and returns the length that the server says it wrote.
    pub fn run(&self, ring: usize, descriptors: &[Descriptor]) -> Option<u32> {
        let slot = self.used_index(ring);
        self.offer(ring, descriptors, &[0]);
        let entry = ring as u64 * RING_SPACE + 8192 + 4 + 8 * u64::from(slot % RING_SIZE);
        self.await_used(ring, slot.wrapping_add(1))
            .then(|| u32::from_le_bytes(self.get(entry + 4, 4).try_into().unwrap()))
    }

    /// A plain request with its data at `FREE + 4096`. Returns its status.
    pub fn request(
        &self,
        ring: usize,
        kind: u32,
        sector: u64,
        len: u32,
        direction: u16,
    ) -> Option<u8> {
        self.put(FREE, &[&header(kind, sector)[..], &[0xff]].concat());
        self.run(
            ring,
            &chain(&[(FREE, 16, 0), (FREE + 4096, len, direction), (FREE + 16, 1, WRITABLE)]),
        )?;
        Some(self.get(FREE + 16, 1)[0])
    }
}
