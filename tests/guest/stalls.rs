//! A store that stops answering for a while. No timeout is involved, so a short while shows it.

use testkit::{Lab, eventually, noise};

use crate::lab;

/// `v` is mounted on `mnt`, with its log in `log`. The scripts returned stall its store and free it.
fn on_stallable_store(block_device: bool) -> (Lab, &'static str, &'static str) {
    let lab = lab();
    lab.write("data", noise(1, 300_000));
    let (make, store, stall, free) = match block_device {
        true => (
            "format image 16M; dmsetup create slow --table \"0 36864 linear $(losetup -f --show image) 0\"; dmsetup mknodes",
            "/dev/mapper/slow",
            "dmsetup suspend --nolockfs slow",
            "dmsetup resume slow",
        ),
        false => (
            "truncate -s 40M outer; mkfs.ext4 -q outer; mkdir under; mount outer under; format under/image 16M",
            "under/image",
            "fsfreeze -f under",
            "fsfreeze -u under",
        ),
    };
    lab.run(&format!(
        "{make}; ublk-crypt open {store} v -d key --foreground >path 2>log & await test -s path
         ln -s $(cat path) disk; mkfs.ext4 -q disk; mount disk mnt; sync"
    ));
    (lab, stall, free)
}

const START_WRITE: &str =
    "rm -f written; (cp data mnt; sync mnt/data; touch written) >/dev/null 2>&1 &";
const CHECK: &str = "await test -e written; umount mnt; e2fsck -fn disk; mount disk mnt; cmp data mnt/data; umount mnt; ublk-crypt close v";
const CLEAN_UP: &str = "[ ! -e /dev/mapper/slow ] || { dmsetup remove slow; losetup -d $(losetup -nO NAME -j image); }";

fn await_stall(lab: &Lab) {
    eventually("status says why I/O waits", || {
        lab.status("v")["reason"].as_str()?.contains("stalled").then_some(())
    });
}

#[test]
#[ignore = "runs in the guest"]
fn a_frozen_store_is_reported_and_no_command_harms_the_volume() {
    let (lab, stall, free) = on_stallable_store(false);
    let server = lab.pid("v", "server");
    // Asleep, the keeper has to be woken by the request that stalls.
    lab.assert_idle("v");
    lab.run(&format!("{stall}; {START_WRITE}"));
    await_stall(&lab);
    lab.refuses("ublk-crypt refresh v", 5, "stalled");
    lab.refuses("ublk-crypt close --force v", 5, "nothing was changed");
    let status = lab.status("v");
    assert!(status["state"] == "active" && status["server_pid"] == server, "{status}");
    lab.run(&format!("test ! -e written; {free}; await test -e written"));
    eventually("the reason goes", || lab.status("v")["reason"].is_null().then_some(()));
    assert_eq!(lab.run("grep -c stalled log"), "1");

    // Begun before the stall is noticed, a refresh waits for it to end.
    lab.run(&format!(
        "{stall}; {START_WRITE} sleep 0.5; ublk-crypt refresh v 2>refusal & sleep 3; {free}; wait $! || grep stalled refusal; {CHECK}"
    ));
}

#[test]
#[ignore = "runs in the guest"]
fn suspend_and_recovery_wait_for_a_suspended_device() {
    let (lab, stall, free) = on_stallable_store(true);
    lab.run(&format!(
        "{stall}; {START_WRITE} sleep 1; (ublk-crypt suspend v; touch suspended) >/dev/null 2>&1 &"
    ));
    lab.await_state("v", "suspending");
    await_stall(&lab);
    lab.run(&format!("test ! -e suspended; {free}; await test -e suspended; ublk-crypt resume v -d key; await test -e written"));

    lab.run(&format!(
        "{stall}; {START_WRITE} sleep 1; kill -9 {}; sleep 2; {free}",
        lab.pid("v", "server")
    ));
    lab.run(&format!("{CHECK}; {CLEAN_UP}"));
}

#[test]
#[ignore = "runs in the guest"]
fn a_full_store_is_named_in_the_status_and_once_in_the_log() {
    let lab = lab();
    lab.run(
        "mkdir small; mount -t tmpfs -o size=4M tmpfs small; format small/image 32M
         ublk-crypt open small/image v -d key --foreground >path 2>log & await test -s path
         for _ in 1 2 3; do fails dd if=/dev/zero of=$(cat path) bs=8M seek=1 count=1 oflag=direct; done",
    );
    assert!(lab.status("v")["reason"].as_str().unwrap().contains("ENOSPC"));
    lab.run("await grep ENOSPC log; fails dd if=/dev/zero of=$(cat path) bs=8M seek=1 count=1 oflag=direct; sleep 1.5");
    assert_eq!(lab.run("grep -c ENOSPC log"), "1");
}
