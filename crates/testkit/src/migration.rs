//! The steps of a live migration, for a [`RawGuest`] at each end.

use std::fs::File;
use std::os::fd::AsRawFd;
use std::time::Duration;

use nix::sys::memfd::{MFdFlags, memfd_create};
use vhost::{VhostBackend, VhostUserDirtyLogRegion};

use crate::raw_guest::*;
use crate::{Lab, eventually};

pub const PAGES: u64 = END / 4096;

pub fn start_logging(guest: &RawGuest) -> File {
    let log = File::from(memfd_create(c"log", MFdFlags::MFD_CLOEXEC).unwrap());
    log.set_len(PAGES / 8).unwrap();
    let region = VhostUserDirtyLogRegion {
        mmap_size: PAGES / 8,
        mmap_offset: 0,
        mmap_handle: log.as_raw_fd(),
    };
    guest.frontend.set_log_base(0, Some(region)).unwrap();
    guest.frontend.set_features(guest.features | LOG_ALL).unwrap();
    guest.frontend.set_vring_addr(0, &ring_addresses(0, true)).unwrap();
    log
}

/// Offers a write of `fill`, and returns the used index that will show it done.
pub fn begin_write(guest: &RawGuest, fill: u8) -> u16 {
    guest.put(FREE, &header(WRITE, 0));
    guest.put(FREE + 4096, &[fill; 512]);
    let done = guest.used_index(0) + 1;
    guest.offer(0, &chain(&[(FREE, 16, 0), (FREE + 4096, 512, 0), (FREE + 16, 1, WRITABLE)]), &[0]);
    done
}

#[track_caller]
pub fn assert_waits(lab: &Lab, name: &str, guest: &RawGuest, done: u16) {
    eventually("status says why", || {
        lab.status(name)["reason"].as_str()?.contains("another volume").then_some(())
    });
    std::thread::sleep(Duration::from_millis(600));
    assert_ne!(guest.used_index(0), done, "there are two writers");
}

#[track_caller]
pub fn assert_reads(guest: &RawGuest, fill: u8) {
    assert_eq!(guest.request(0, READ, 0, 512, WRITABLE), Some(0));
    assert_eq!(guest.get(FREE + 4096, 512), [fill; 512]);
}
