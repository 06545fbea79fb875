//! What is in our processes' memory, and what happens when there is little.

use std::os::unix::fs::FileExt;

use testkit::{Lab, contains, noise};

use crate::{lab, lab_with_volume};

/// The flags of each mapping of the process that holds `secret`.
fn mappings_holding(pid: i32, secret: &[u8]) -> Vec<String> {
    let memory = std::fs::File::open(format!("/proc/{pid}/mem")).unwrap();
    let (mut found, mut range) = (Vec::new(), 0..0);
    for line in std::fs::read_to_string(format!("/proc/{pid}/smaps")).unwrap().lines() {
        let address = |text| u64::from_str_radix(text, 16).ok();
        let bounds = line.split(' ').next().and_then(|first| first.split_once('-'));
        range =
            bounds.and_then(|(start, end)| Some(address(start)?..address(end)?)).unwrap_or(range);
        if let Some(flags) = line.strip_prefix("VmFlags:").filter(|flags| flags.contains(" wr")) {
            let mut bytes = vec![0; (range.end - range.start) as usize];
            if memory.read_exact_at(&mut bytes, range.start).is_ok() && contains(&bytes, secret) {
                found.push(flags.to_owned());
            }
        }
    }
    found
}

#[test]
#[ignore = "runs in the guest"]
fn secrets_are_only_in_locked_memory_and_gone_after_suspend() {
    for options in ["", "--foreground", "--vhost-user socket"] {
        let lab = lab();
        let (passphrase, key, plaintext) = (noise(1, 40), noise(2, 64), noise(3, 4096));
        for (file, bytes) in [("key", &passphrase), ("volume-key", &key), ("plain", &plaintext)] {
            lab.write(file, bytes);
        }
        lab.run(&format!(
            "format image 1M --volume-key-file volume-key
             ublk-crypt open image v -d key {options} >path 2>&1 & await test -s path
             [ -e socket ] || dd if=/dev/ublk-crypt/v of=/dev/null bs=4k count=1 iflag=direct; ublk-crypt refresh v
             [ -e socket ] || {{ cp plain /dev/ublk-crypt/v; dd if=/dev/ublk-crypt/v of=/dev/null bs=4k count=1 iflag=direct; }}"
        ));
        // Each of these is also a round key.
        let key_holders =
            |pid| key.chunks(16).flat_map(|part| mappings_holding(pid, part)).collect::<Vec<_>>();
        let (keeper, server) = (lab.pid("v", "keeper"), lab.pid("v", "server"));
        let buffers = mappings_holding(server, &plaintext[..64]);
        assert_eq!(buffers.is_empty(), options.contains("vhost"));
        for pid in [keeper, server] {
            assert_eq!(mappings_holding(pid, &passphrase[8..24]), [""; 0]);
            let holders = key_holders(pid);
            assert!(!holders.is_empty(), "the scan must be able to find the key");
            assert!(
                holders
                    .iter()
                    .chain(&buffers)
                    .all(|flags| flags.contains(" lo") && flags.contains(" dd")),
                "{holders:?} {buffers:?}"
            );
        }
        assert!(!contains(
            &[lab.read("run/v/record.json"), lab.read("run/v/counters")].concat(),
            &key[..16]
        ));

        lab.run(&format!("ublk-crypt suspend v; test ! -e /proc/{server}"));
        assert_eq!(key_holders(keeper), [""; 0]);
        lab.run("ublk-crypt resume v -d key; ublk-crypt close v");
    }
}

#[test]
#[ignore = "runs in the guest"]
fn heavy_buffered_writing_does_not_deadlock() {
    let lab = lab_with_volume("700M", "");
    let writers = "write() { dd if=/dev/zero of=mnt/$1 bs=1M count=100 status=none; }; write a & write b; wait $!";
    // Nearly all memory becomes dirty, and reclaim can free none without a server.
    lab.run("mkfs.ext4 -q disk; mount disk mnt; sysctl -q vm.dirty_ratio=90 vm.dirty_background_ratio=80");
    let mut writing = lab.command(writers).spawn().unwrap();
    lab.run("await sh -c '[ $(stat -c %s mnt/a) -gt 70000000 ]'");
    lab.kill("v", "server");
    lab.await_state("v", "active");
    assert!(writing.wait().unwrap().success());
    lab.run(writers);
    lab.run("umount mnt; e2fsck -fn disk; ublk-crypt close v");
}

/// Runs a script in a new control group with this much memory, and asserts that nothing was killed.
fn within_limit(lab: &Lab, limit: &str, script: &str) {
    lab.run(&format!(
        "group=/sys/fs/cgroup/limited; echo +memory >${{group%/*}}/cgroup.subtree_control; mkdir $group
         echo {limit} >$group/memory.max; (echo 0 >$group/cgroup.procs; {script})
         grep -x 'oom_kill 0' $group/memory.events; await rmdir $group"
    ));
}

#[test]
#[ignore = "runs in the guest"]
fn a_volume_in_a_small_control_group_borrows_no_buffers() {
    let lab = lab();
    // Only a store with latency makes a volume borrow.
    lab.run(
        r#"format image 64M; modprobe dm_delay
        dmsetup create slow --table "0 135168 delay $(losetup -f --show image) 0 20"; dmsetup mknodes"#,
    );
    within_limit(
        &lab,
        "64M",
        r"mkfs.ext4 -q $(ublk-crypt open /dev/mapper/slow v -d key); mount /dev/ublk-crypt/v mnt
          server=/proc/$(ublk-crypt status v | sed -n 's/server pid: *//p')/status; peak() { awk '/VmHWM/ { print $2 }' $server; }
          before=$(peak); for file in a b c; do dd if=/dev/zero of=mnt/$file bs=1M count=16 conv=fsync & done; wait
          [ $(peak) -lt $((before + 2048)) ]; umount mnt; ublk-crypt close v",
    );
    lab.run("dmsetup remove slow; losetup -d $(losetup -nO NAME -j image)");
}

#[test]
#[ignore = "runs in the guest"]
fn keys_are_derived_in_turn_when_memory_is_short() {
    let lab = lab();
    lab.run("format image 1M --pbkdf argon2id --pbkdf-memory 32768 --pbkdf-force-iterations 4");
    let five = "for _ in {1..5}; do ublk-crypt open image --test-passphrase -d key & jobs+=($!); done; for job in ${jobs[@]}; do wait $job; done";
    within_limit(&lab, "80M", five);
}
