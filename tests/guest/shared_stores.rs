//! A migration on a store whose flushes or locks fail, or whose hosts share no locks.

use std::fs::File;

use memmap2::MmapOptions;
use testkit::Lab;
use testkit::migration::*;
use testkit::raw_guest::*;

use crate::lab;

/// Runs `work` while a system call of a server's main thread fails.
fn with_failing(lab: &Lab, name: &str, call: &str, error: &str, work: impl FnOnce()) {
    let server = lab.pid(name, "server");
    let script = format!(
        "exec strace -o trace -e trace={call} -e inject={call}:error={error} -p {server} 2>attached"
    );
    let mut strace = lab.command(&script).spawn().unwrap();
    lab.run("await grep attached attached");
    work();
    lab.run(&format!("await grep INJECTED trace; kill {}; rm attached", strace.id()));
    strace.wait().unwrap();
}

fn is_last_page_cached(file: &File) -> bool {
    let last_page = file.metadata().unwrap().len() - 4096;
    let page = MmapOptions::new().offset(last_page).map_raw_read_only(file).unwrap();
    let mut state = 0;
    // SAFETY: the mapping is one page, for which the call writes one byte.
    assert_eq!(unsafe { nix::libc::mincore(page.as_mut_ptr().cast(), 1, &raw mut state) }, 0);
    state & 1 == 1
}

/// `v` has a client that has written, and `w` is its destination.
fn migrating(lab: &Lab) -> RawGuest {
    lab.run("format image 1M; ublk-crypt open image v -d key --vhost-user socket");
    let source = RawGuest::connect(lab, 1, LOG_ALL);
    assert!(source.await_used(0, begin_write(&source, 1)));
    lab.run("ublk-crypt open image w -d key --vhost-user far --incoming");
    source
}

#[test]
#[ignore = "runs in the guest"]
fn a_failed_flush_at_the_switch_over_fails_the_guests_next_flush_and_any_snapshot() {
    for vmm_quits in [true, false] {
        let lab = lab();
        let mut source = migrating(&lab);
        with_failing(&lab, "v", "fdatasync", "EIO", || source.pause());
        lab.refuses("ublk-crypt snapshot v copy", 5, "a flush has failed");
        let _source = (!vmm_quits).then_some(source);
        let destination = RawGuest::connect_to(&lab.path("far"), 1, LOG_ALL);
        assert_reads(&destination, 1);
        assert_eq!(destination.request(0, FLUSH, 0, 0, 0), Some(1));
    }
}

#[test]
#[ignore = "runs in the guest"]
fn a_destination_outlasts_failing_locks_and_drops_its_cache_even_with_a_new_server() {
    let lab = lab();
    let mut source = migrating(&lab);
    let destination = RawGuest::connect_to(&lab.path("far"), 1, LOG_ALL);
    let (done, server) = (begin_write(&destination, 2), lab.pid("w", "server"));
    with_failing(&lab, "w", "fcntl", "ENOLCK", || assert_waits(&lab, "w", &destination, done));
    assert_eq!(lab.pid("w", "server"), server);

    // The next server finds the turn free at its first try.
    lab.run("ublk-crypt suspend w");
    source.pause();
    drop(source);
    lab.run(
        "await ublk-crypt close v; sync image; cat image >/dev/null; ublk-crypt resume w -d key",
    );
    assert!(destination.await_used(0, done));
    assert!(!is_last_page_cached(&File::open(lab.path("image")).unwrap()));
}

#[test]
#[ignore = "runs in the guest"]
fn a_lun_has_no_snapshot_taken_while_its_vm_may_be_on_another_host() {
    let lab = lab();
    let device = lab.run("format image 1M; losetup -f --show image");
    lab.run(&format!("ublk-crypt open {device} v -d key --vhost-user socket --incoming"));
    let refuses = || lab.refuses("ublk-crypt snapshot v copy", 5, "another host");
    refuses();
    let mut guest = RawGuest::connect(&lab, 1, LOG_ALL);
    guest.pause();
    lab.run("ublk-crypt snapshot v arrived");
    guest.start();
    start_logging(&guest);
    guest.pause();
    refuses();
    drop(guest);
    refuses();
    lab.refuses(&format!("ublk-crypt snapshot v {device}"), 5, "is a block device");
    lab.run(&format!("await ublk-crypt close v; losetup -d {device}"));
}
