//! Learning, without polling, that another program has written to the store, changed its names, set
//! up a loop device, or turned swap on or off.

use std::fs::File;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};

use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags, EpollTimeout};
use nix::sys::inotify::{AddWatchFlags, InitFlags, Inotify};
use nix::sys::socket::{
    AddressFamily, NetlinkAddr, SockFlag, SockProtocol, SockType, bind, socket,
};

use super::open_volume::OpenVolume;
use crate::sys::file::path_of;

const KERNEL_UEVENTS: u32 = 1;
const SWAPS: u64 = 1;

pub struct Watch {
    files: Inotify,
    uevents: Option<OwnedFd>,
    _swaps: Option<File>,
    any: Epoll,
}

fn listen_for_uevents() -> nix::Result<OwnedFd> {
    let flags = SockFlag::SOCK_CLOEXEC | SockFlag::SOCK_NONBLOCK;
    let protocol = SockProtocol::NetlinkKObjectUEvent;
    let uevents = socket(AddressFamily::Netlink, SockType::Datagram, flags, protocol)?;
    bind(uevents.as_raw_fd(), &NetlinkAddr::new(0, KERNEL_UEVENTS))?;
    Ok(uevents)
}

impl Watch {
    pub fn new(volume: &OpenVolume) -> nix::Result<Self> {
        let files = Inotify::init(InitFlags::IN_CLOEXEC | InitFlags::IN_NONBLOCK)?;
        let changes =
            AddWatchFlags::IN_CLOSE_WRITE | AddWatchFlags::IN_ATTRIB | AddWatchFlags::IN_MOVE_SELF;
        files.add_watch(&path_of(volume.store.file()), changes)?;
        // A detached header may be on a stick that has been unplugged by now.
        let detached = volume.record.location.header.as_deref();
        detached.map(|header| files.add_watch(header, AddWatchFlags::IN_CLOSE_WRITE));
        // A sandbox may forbid netlink.
        let uevents = listen_for_uevents().ok();
        let any = Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?;
        for source in uevents.iter().map(AsFd::as_fd).chain([files.as_fd()]) {
            any.add(source, EpollEvent::new(EpollFlags::EPOLLIN, 0))?;
        }
        // The file is always readable, and wakes its watchers at each change.
        let swaps =
            File::open("/proc/swaps").ok().filter(|_| volume.record.endpoint.serves_kernel());
        let each_change = EpollEvent::new(EpollFlags::EPOLLIN | EpollFlags::EPOLLET, SWAPS);
        swaps.as_ref().map(|swaps| any.add(swaps, each_change));
        Ok(Self { files, uevents, _swaps: swaps, any })
    }

    /// Returns whether any of them may concern the store.
    pub fn take_events(&self) -> bool {
        let mut ready = [EpollEvent::empty(); 3];
        let count = self.any.wait(&mut ready, EpollTimeout::ZERO).unwrap_or(0);
        let mut relevant = ready[..count].iter().any(|event| event.data() == SWAPS);
        while self.files.read_events().is_ok() {
            relevant = true;
        }
        // Each starts with ACTION@DEVICE.
        let mut start = [0; 64];
        while let Some(Ok(len)) = self.uevents.as_ref().map(|it| nix::unistd::read(it, &mut start))
        {
            relevant |= start[..len].starts_with(b"change@/devices/virtual/block/loop");
        }
        relevant
    }
}

impl AsFd for Watch {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.any.0.as_fd()
    }
}
