//! Power cuts, and stores that fail.

use testkit::{Lab, noise};

use crate::lab;

const WRITE: &str = "dd if=/dev/zero of=/dev/ublk-crypt/v bs=4k count=1 oflag=direct";
const READ: &str = "dd if=/dev/ublk-crypt/v of=/dev/null bs=4k count=1 iflag=direct";

/// Applies dm-log-writes' log to `image`, and calls `at_mark` at each mark. The log holds a write
/// only from the moment that a flush or FUA made it durable.
fn replay(log: &[u8], image: &mut [u8], mut at_mark: impl FnMut(&str, &[u8])) {
    const MARK: usize = 8;
    let field = |at: usize| u64::from_le_bytes(log[at..][..8].try_into().unwrap()) as usize;
    let mut at = 512;
    for _ in 0..field(16) {
        let [sector, sectors, flags, label_len] = [0, 8, 16, 24].map(|offset| field(at + offset));
        if flags & MARK != 0 {
            at_mark(str::from_utf8(&log[at + 32..][..label_len]).unwrap(), image);
        }
        image[sector * 512..][..sectors * 512].copy_from_slice(&log[at + 512..][..sectors * 512]);
        at += 512 + sectors * 512;
    }
}

#[test]
#[ignore = "runs in the guest"]
fn what_was_acknowledged_as_durable_survives_a_power_cut() {
    let lab = lab();
    (0..4).for_each(|round| lab.write(&format!("file{round}"), noise(round, 300_000)));
    lab.write("block", noise(9, 4096));
    lab.run("format image 17M; cp image blank; truncate -s 48M log");
    lab.run(
        r#"data=$(losetup -f --show image); log=$(losetup -f --show log); modprobe dm_log_writes
        dmsetup create logged --table "0 $(blockdev --getsz $data) log-writes $data $log"; dmsetup mknodes
        mark() { dmsetup message logged 0 mark $1; }
        disk=$(ublk-crypt open /dev/mapper/logged v -d key); mkfs.ext4 -q -b 4096 $disk 16M; mount $disk mnt
        for round in 0 1 2 3; do cp file$round mnt; sync mnt/file$round mnt; mark $round; cp file$round mnt/unsynced$round; done
        umount mnt
        dd if=block of=$disk bs=4k seek=4096 oflag=direct; sync $disk; mark flush
        dd if=block of=$disk bs=4k seek=4097 oflag=direct,dsync; mark fua
        ublk-crypt close v; dmsetup remove logged; losetup -d $data $log"#,
    );
    let mut marks = Vec::new();
    replay(&lab.read("log"), &mut lab.read("blank"), |mark, image| {
        let block = |number| {
            format!("dd if=/dev/mapper/dm bs=4k skip={number} count=1 status=none | cmp - block")
        };
        let check = match mark {
            "flush" => block(4096),
            "fua" => block(4097),
            "dm-log-writes-end" => return,
            round => format!(
                "mount /dev/mapper/dm mnt; for n in $(seq 0 {round}); do cmp file$n mnt/file$n; done; umount mnt"
            ),
        };
        lab.write("cut", image);
        lab.run(&format!("trap 'umount -q mnt || true; cryptsetup close dm' EXIT; cryptsetup open cut dm -d key; {check}; e2fsck -fn /dev/mapper/dm"));
        marks.push(mark.to_owned());
    });
    assert_eq!(marks, ["0", "1", "2", "3", "flush", "fua"]);
}

/// Opens `v` on a device-mapper device, whose target `switch TARGET...` then changes.
fn on_switchable_device(lab: &Lab, block_size: u32, options: &str) -> String {
    let device = lab.run(&format!("format image 4M; losetup -f --show -b {block_size} image"));
    lab.run(&format!(
        "modprobe dm_flakey; dmsetup create store --table '0 12288 linear {device} 0'; dmsetup mknodes
         ublk-crypt open /dev/mapper/store v -d key {options}"
    ));
    format!(
        "loop={device}; switch() {{ dmsetup load store --table \"0 12288 $*\"; dmsetup suspend --nolockfs store; dmsetup resume store; }}"
    )
}

#[test]
#[ignore = "runs in the guest"]
fn errors_reach_the_client_and_a_failed_flush_stays_failed() {
    // The second is buffered, so its write succeeds and is lost at writeback.
    for (block_size, options, write) in [(512, "", "fails"), (4096, "--logical-block-size 512", "")]
    {
        let lab = lab();
        let prelude = on_switchable_device(&lab, block_size, options);
        lab.run(&format!(
            "{prelude}; {WRITE}; sync /dev/ublk-crypt/v
             switch flakey $loop 0 0 1000 1 error_writes; {write} {WRITE}; fails sync /dev/ublk-crypt/v
             switch linear $loop 0; {WRITE}; {READ}
             for cpu in 0 1; do fails taskset -c $cpu sync /dev/ublk-crypt/v; done"
        ));
        lab.kill("v", "server");
        assert!(
            lab.await_state("v", "active")["reason"].as_str().unwrap().contains("flush failed")
        );
        lab.run(&format!(
            "{prelude}; fails sync /dev/ublk-crypt/v
             switch error; fails {READ} skip=900; ublk-crypt close v
             switch linear $loop 0; ublk-crypt open /dev/mapper/store v -d key; {WRITE}; sync /dev/ublk-crypt/v
             ublk-crypt close v; dmsetup remove store; losetup -d $loop"
        ));
    }
}

#[test]
#[ignore = "runs in the guest"]
fn a_store_that_fills_up_or_ends_early_gives_errors() {
    let lab = lab();
    lab.run("truncate -s 8M small; mkfs.ext4 -q small; mkdir memory disk; mount -t tmpfs -o size=4M tmpfs memory; mount small disk");
    for folder in ["memory", "disk"] {
        let errors = lab.run(&format!(
            "format {folder}/image 32M; ublk-crypt open {folder}/image v -d key >/dev/null
             fails dd if=/dev/zero of=/dev/ublk-crypt/v bs=1M oflag=direct 2>&1; {WRITE}; {READ}
             truncate -s 3M {folder}/image; fails {READ} skip=256; {READ}; ublk-crypt close v; umount {folder}"
        ));
        assert!(errors.contains("No space left"), "{errors}");
    }
}

#[test]
#[ignore = "runs in the guest"]
fn a_store_that_disappears_gives_errors() {
    let lab = lab();
    lab.run(&format!(
        r#"format image 8M; lower=$(ublk-crypt open image lower -d key); cryptsetup luksFormat $QUICK -d key --offset 4096 $lower
        ublk-crypt open $lower v -d key; {WRITE}; {READ}
        ublk-crypt close --force lower; fails {READ}; fails {WRITE}; ublk-crypt close v; test ! -e run/v"#
    ));
}
