//! What VMMs do that a plain client does not.

use std::fs::File;
use std::io::Read;
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;
use std::time::Duration;

use nix::sys::memfd::{MFdFlags, memfd_create};
use testkit::{Lab, eventually, noise};
use vhost::vhost_user::VhostUserFrontend;
use vhost::vhost_user::message::{BackendReq, VhostUserConfigFlags};
use vhost::{VhostBackend, VhostUserMemoryRegionInfo};

use crate::raw_guest::*;
use crate::serve;

#[test]
fn a_request_between_the_removal_and_the_return_of_its_memory_is_served() {
    let lab = Lab::in_memory();
    serve(&lab, "1M", "");
    let mut guest = RawGuest::connect(&lab, 1, LOG_ALL);
    let data = noise(1, 512);
    guest.put(FREE, &header(WRITE, 0));
    guest.put(SEAM, &data);
    guest.without_upper_region(|guest| {
        guest.offer(0, &chain(&[(FREE, 16, 0), (SEAM, 512, 0), (FREE + 16, 1, WRITABLE)]), &[0]);
        std::thread::sleep(Duration::from_millis(100));
    });
    assert!(guest.await_used(0, 1) && guest.get(FREE + 16, 1) == [0]);
    assert!(
        guest.request(0, READ, 0, 512, WRITABLE) == Some(0) && guest.get(FREE + 4096, 512) == data
    );
}

#[test]
fn the_largest_ring_is_served() {
    let lab = Lab::in_memory();
    serve(&lab, "1M", "");
    let mut device = blkio::Blkio::new("virtio-blk-vhost-user").unwrap();
    device.set_str("path", lab.path("socket").to_str().unwrap()).unwrap();
    device.connect().unwrap();
    device.set_i32("queue-size", 32768).unwrap();
    let mut queue = device.start().unwrap().queues.remove(0);
    // The server sleeps in between, so it must have put its event index in the right place.
    for _ in 0..3 {
        queue.flush(0, blkio::ReqFlags::empty());
        let mut limit = Duration::from_secs(30);
        assert_eq!(
            queue.do_io(&mut [std::mem::MaybeUninit::uninit()], 1, Some(&mut limit), None).unwrap(),
            1
        );
        std::thread::sleep(Duration::from_millis(20));
    }
}

#[test]
fn status_names_the_client_and_whoever_waits() {
    let lab = Lab::in_memory();
    serve(&lab, "1M", "");
    let (own, first) = (std::process::id(), RawGuest::connect(&lab, 1, 0));
    let _second = UnixStream::connect(lab.path("socket")).unwrap();
    let shown = |waiting: &[u32]| {
        eventually("status shows the clients", || {
            let status = lab.status("v");
            (status["client_pid"] == own && status["waiting_pids"] == serde_json::json!(waiting))
                .then_some(())
        })
    };
    shown(&[own]);
    drop(first);
    shown(&[]);
}

#[test]
fn a_resize_is_announced_whenever_the_rings_start_until_the_client_has_read_it() {
    let lab = Lab::in_memory();
    serve(&lab, "1M", "");
    let mut guest = RawGuest::stopped(&lab.path("socket"), 1, LOG_ALL);
    let (mut news, theirs) = UnixStream::pair().unwrap();
    guest.frontend.set_backend_request_fd(&theirs).unwrap();
    news.set_nonblocking(true).unwrap();
    let mut announced = || {
        let mut message = [0; 64];
        news.read(&mut message).is_ok() && message[0] == BackendReq::CONFIG_CHANGE_MSG as u8
    };
    // First before the guest's driver has started, and then while the VM is paused.
    for sectors in [4096u64, 6144] {
        lab.run("truncate -s +1M image; ublk-crypt resize v");
        // QEMU ignores this one.
        announced();
        guest.start();
        assert!(announced());
        let config = guest.frontend.get_config(0, 8, VhostUserConfigFlags::empty(), &[0; 8]);
        assert_eq!(config.unwrap().1, sectors.to_le_bytes());
        guest.pause();
    }
    guest.start();
    assert!(!announced());
}

#[test]
fn huge_pages_that_the_guest_has_not_been_given_are_not_reserved() {
    const MORE_THAN_ANY_POOL: u64 = 1 << 40;
    let lab = Lab::in_memory();
    serve(&lab, "1M", "");
    let mut guest = RawGuest::connect(&lab, 1, LOG_ALL);
    let flags = MFdFlags::MFD_CLOEXEC | MFdFlags::MFD_HUGETLB;
    let unplugged = File::from(memfd_create(c"virtio-mem", flags).unwrap());
    unplugged.set_len(MORE_THAN_ANY_POOL).unwrap();
    let region = VhostUserMemoryRegionInfo {
        guest_phys_addr: 1 << 32,
        memory_size: MORE_THAN_ANY_POOL,
        userspace_addr: 1 << 44,
        mmap_offset: 0,
        mmap_handle: unplugged.as_raw_fd(),
    };
    guest.frontend.add_mem_region(&region).unwrap();
    assert_eq!(guest.request(0, READ, 0, 512, WRITABLE), Some(0));
}

#[test]
fn the_log_names_memory_that_is_not_shared_and_a_second_client() {
    let lab = Lab::in_memory();
    // The trace has each line whether or not this host has a system log.
    let script = "format image 1M; exec strace -D -o trace -s 400 -e trace=sendto \
        ublk-crypt open image v -d key --vhost-user socket --foreground >path 2>/dev/null";
    let mut keeper = lab.command(script).spawn().unwrap();
    lab.run("await test -s path");
    let guest = RawGuest::stopped(&lab.path("socket"), 1, LOG_ALL);
    let _second = UnixStream::connect(lab.path("socket")).unwrap();
    let own = std::process::id();
    lab.run(&format!("await grep 'must wait, because process {own} is connected' trace"));
    // QEMU leaves out of its table whatever it cannot share.
    assert!(guest.frontend.set_vring_addr(0, &ring_addresses(0, false)).is_err());
    lab.run("await grep 'share=on' trace; ublk-crypt close --force v");
    keeper.wait().unwrap();
}

#[test]
fn the_manual_shares_a_base_between_readers_and_no_writer() {
    let lab = Lab::in_memory();
    lab.write("plain", noise(1, 4096));
    lab.run("format base.img 1M; ublk-crypt import -q plain base.img -d key");
    let page = include_str!("../../docs/virtual-machines.md");
    lab.run(testkit::example(page, "A base image for several VMs"));
    let connect = |socket| testkit::Client::connect(&lab.path(socket), 4096, false, true).unwrap();
    for mut client in ["base-1.sock", "base-2.sock"].map(connect) {
        assert!(client.read(0, 4096).unwrap() == lab.read("plain"));
    }
    for option in ["", "--incoming"] {
        lab.refuses(
            &format!("ublk-crypt open base.img w -d key --vhost-user w {option}"),
            5,
            "in use",
        );
    }
}
