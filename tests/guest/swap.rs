//! Swap on a volume.

use std::fs::{self, File};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

use memmap2::MmapMut;
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use testkit::{Lab, eventually};
use ublk_crypt::sys::file::{ByteLock, LockHolder};

use crate::{assert_in_guest, lab_with_volume};

const PAGE: usize = 4096;

fn await_standby(lab: &Lab, name: &str, expected: serde_json::Value) {
    eventually("the standby is as it should be", || {
        (lab.status(name)["standby"] == expected).then_some(())
    });
}

#[test]
#[ignore = "runs in the guest"]
fn only_a_volume_that_holds_swap_has_a_standby_and_refuses_to_suspend() {
    let lab = lab_with_volume("48M", "");
    let servers =
        |count: u32| lab.run(&format!("await test $(pgrep -cf 'ublk-crypt [s]erver') = {count}"));
    // Real-time threads may use the memory that the kernel keeps free.
    let await_scheduler = |class: &str| {
        let classes =
            "ps -Lo cls= -p $(pgrep -d, -f 'ublk-crypt (keeper|server) [v]$') | sort -u | xargs";
        eventually(class, || (lab.run(classes) == class).then_some(()));
    };
    lab.run(
        "mkfs.ext4 -q disk; mount disk mnt; format mnt/image 8M; ublk-crypt open mnt/image inner -d key
         dd if=/dev/zero of=mnt/swap bs=1M count=8; chmod 600 mnt/swap; mkswap mnt/swap; mkswap /dev/ublk-crypt/inner",
    );
    for (area, inner_standby, count) in
        [("mnt/swap", None, 3), ("/dev/ublk-crypt/inner", Some(true), 4)]
    {
        servers(2);
        await_scheduler("TS");
        lab.run(&format!("swapon {area}"));
        await_standby(&lab, "v", true.into());
        await_standby(&lab, "inner", inner_standby.into());
        lab.refuses("ublk-crypt suspend v", 5, "holds swap");
        assert!(lab.status("v")["reason"].as_str().unwrap().contains("its store is a file"));
        lab.run("ublk-crypt refresh v");
        await_standby(&lab, "v", true.into());
        servers(count);
        await_scheduler("RR");
        if inner_standby.is_some() {
            lab.refuses("ublk-crypt close inner", 5, "swapoff");
        }
        lab.run(&format!("swapoff {area}"));
        await_standby(&lab, "v", serde_json::Value::Null);
    }
    lab.run("ublk-crypt close inner");
}

/// Goes over more memory than the machine has, and checks that each page comes back as it was left.
fn thrash(bytes: usize, pages_done: &AtomicU64, stop: &AtomicBool) {
    let mut memory = MmapMut::map_anon(bytes).unwrap();
    for round in 0u64.. {
        for (index, page) in (0u64..).zip(memory.chunks_mut(PAGE)) {
            let stamp = |round: u64| (round * (index + 1)).to_ne_bytes();
            assert_eq!([&page[..8], &page[PAGE - 8..]], [stamp(round); 2], "page {index}");
            page[..8].copy_from_slice(&stamp(round + 1));
            page[PAGE - 8..].copy_from_slice(&stamp(round + 1));
            pages_done.fetch_add(1, Relaxed);
            if stop.load(Relaxed) && round > 0 {
                return;
            }
        }
    }
}

/// For a guest with 256 MiB and a second disk. Starting `status` for each look would take most of the time.
#[test]
#[ignore = "runs in the guest"]
fn twenty_servers_are_killed_while_the_machine_thrashes() {
    assert_in_guest();
    // The runtime directory is on tmpfs, as /run is.
    let lab = Lab::in_memory();
    lab.run(
        "cryptsetup luksFormat $QUICK -d key --offset 4096 /dev/vdb; ublk-crypt open /dev/vdb v -d key; dmsetup mknodes
         dmsetup create logical --table '0 819200 linear /dev/ublk-crypt/v 0'; dmsetup mknodes
         mkswap /dev/mapper/logical; swapon /dev/mapper/logical",
    );
    let locks = File::open(lab.path("run/v/lock")).unwrap();
    let server = || match (ByteLock { start: 1, len: 1 }).holder(&locks).unwrap() {
        Some(LockHolder::Process(pid)) => Some(pid),
        _ => None,
    };
    let has_standby =
        || fs::read_to_string(lab.path("run/v/record.json")).unwrap().contains(r#""standby":true"#);
    let (pages_done, stop) = (AtomicU64::new(0), AtomicBool::new(false));
    let await_pages = |count| {
        let goal = pages_done.load(Relaxed) + count;
        eventually("the machine goes on", || (pages_done.load(Relaxed) >= goal).then_some(()));
    };
    let kill_twenty = || {
        (0..50).for_each(|_| await_pages(1000));
        for _ in 0..20 {
            await_pages(500);
            eventually("a standby is ready", || has_standby().then_some(()));
            let killed = server().unwrap();
            kill(Pid::from_raw(killed as i32), Signal::SIGKILL).unwrap();
            eventually("it is replaced", || server().filter(|&pid| pid != killed));
        }
    };
    std::thread::scope(|scope| {
        (0..2).for_each(|_| _ = scope.spawn(|| thrash(130 << 20, &pages_done, &stop)));
        let outcome = scope.spawn(kill_twenty).join();
        stop.store(true, Relaxed);
        outcome.unwrap();
    });
    let stats = lab.json("ublk-crypt stats v --json");
    assert!(
        stats["restarts"] == 20 && stats["write"]["bytes"].as_u64() > Some(100 << 20),
        "{stats}"
    );
    lab.run("fails grep -i 'out of memory' <(dmesg); swapoff /dev/mapper/logical; dmsetup remove logical; ublk-crypt close v");
}
