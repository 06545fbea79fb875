//! Opening and closing.

use testkit::{Lab, noise, process_figure};

use crate::{lab, lab_with_volume};

const TRACES: &str = "ls -A /sys/class/ublk-char /dev/ublk* run /run/ublk-crypt /run/ublksrvd /run/cryptsetup; pgrep -r RSD -x ublk-crypt || true";

#[test]
#[ignore = "runs in the guest"]
fn mistakes_get_one_line_and_leave_nothing_behind() {
    let lab = lab_with_volume("16M", "");
    let device = lab.run("format other 1M; head -c 6000 other >short; echo no >wrong; cp other mapped; cryptsetup open mapped dm -d key; losetup -nO NAME -j mapped");
    lab.run("mkfs.ext4 -q disk; mount disk mnt");
    let before = lab.run(TRACES);
    for (command, code, cause) in [
        ("ublk-crypt open other w -d wrong", 2, "no key available"),
        ("ublk-crypt open wrong w -d key", 1, "not a LUKS volume"),
        ("ublk-crypt open short w -d key", 1, "cut short"),
        ("ublk-crypt open image w -d key", 5, "in use"),
        ("ublk-crypt open mapped w -d key", 5, "backs /dev/loop"),
        (&format!("ublk-crypt open {device} w -d key"), 5, "in use"),
        (
            "loop=$(losetup -f --show image); trap 'losetup -d $loop' EXIT; ublk-crypt open $loop w -d key",
            5,
            "the same bytes as /var/tmp",
        ),
        (
            "loop=$(losetup -f --show mapped); trap 'losetup -d $loop' EXIT; ublk-crypt open $loop w -d key",
            5,
            "the same bytes as /dev/loop",
        ),
        ("ublk-crypt open other v -d key", 5, "open already"),
        ("ublk-crypt open other ../x -d key", 1, "a name is"),
        ("ublk-crypt close v", 5, "mounted"),
        (
            "ublk-crypt add -f other --key-file key -n $(basename $(realpath disk) | tr -dc 0-9)",
            5,
            "number is taken",
        ),
        (
            "setpriv --bounding-set -sys_resource ublk-crypt open other w -d key",
            2,
            "CAP_SYS_RESOURCE",
        ),
        (
            "trap 'sysctl -q kernel.io_uring_disabled=0' EXIT; sysctl -q kernel.io_uring_disabled=2; ublk-crypt open other w -d key",
            2,
            "io_uring_disabled",
        ),
        (
            "unshare -m sh -c 'mount -t tmpfs none /dev; touch /dev/null; ublk-crypt open other w -d key'",
            1,
            "modprobe ublk_drv",
        ),
    ] {
        lab.refuses(command, code, cause);
        assert_eq!(lab.run(TRACES), before, "{command}");
    }
    lab.run("cryptsetup close dm; umount mnt");
    lab.refuses("exec 3<disk; ublk-crypt close v 3<&-", 5, "has it open");
}

#[test]
#[ignore = "runs in the guest"]
fn a_block_device_is_claimed_but_its_keys_can_change() {
    let lab = lab();
    lab.run(
        "format image 4M; loop=$(losetup -f --show image); ublk-crypt open $loop v -d key
         fails cryptsetup open $loop dm -d key; fails cryptsetup luksFormat $QUICK -d key $loop
         echo new >new; cryptsetup luksAddKey $QUICK -d key $loop new; cryptsetup luksHeaderBackup $loop --header-backup-file backup
         cp image before; fails cryptsetup reencrypt $QUICK -d key $loop; cmp -i 2M image before
         ublk-crypt status v | grep -E state:.+active; ublk-crypt close v; losetup -d $loop; [ -z \"$(losetup -j image)\" ]",
    );
}

#[test]
#[ignore = "runs in the guest"]
fn sigterm_waits_for_the_unmount_and_cached_writes_are_kept() {
    let lab = lab_with_volume("16M", "");
    lab.write("data", noise(1, 4 << 20));
    lab.run(&format!(
        "mkfs.ext4 -q disk; mount disk mnt; kill {}; sleep 3; cp data mnt; umount mnt; await test ! -e run/v; test ! -e disk
         cryptsetup open image dm -d key; mount /dev/mapper/dm mnt; cmp data mnt/data; umount mnt; cryptsetup close dm",
        lab.pid("v", "keeper")
    ));
    // While another process has the disk open, nothing but `close` writes its cache back.
    lab.run("ublk-crypt open image v -d key; exec 3<disk; cat data >disk; ublk-crypt close --force v; ublk-crypt export image out -d key; cmp -n 4M out data");
}

#[test]
#[ignore = "runs in the guest"]
fn a_volume_is_confined_shares_long_requests_and_is_small_and_still_when_idle() {
    let lab = lab();
    lab.run("format image 40M; head -c 40M /dev/zero | ublk-crypt import -q - image -d key; ublk-crypt open image v -d key; ln -s /dev/ublk-crypt/v disk");
    let (keeper, server) = (lab.pid("v", "keeper"), lab.pid("v", "server"));
    lab.run("dd if=disk of=/dev/null bs=4k count=200 iflag=direct");
    assert_eq!(lab.run(&format!("cat /proc/{server}/task/*/comm")), "ublk-crypt\nqueue-0\nqueue-1");
    assert_eq!(lab.run("cat /sys/block/$(basename $(realpath disk))/queue/max_sectors_kb"), "1024");
    let kib = || process_figure(keeper, "RssAnon") + process_figure(server, "RssAnon");
    let unused = kib();
    under_way_on_every_thread(&lab, server);
    assert!(
        process_figure(server, "VmHWM") > process_figure(server, "VmRSS") || kib() > unused + 2000
    );
    lab.assert_idle("v");
    assert!(kib() <= 3 << 10, "{} KiB", kib());
    let confinement = format!(
        "cat /proc/{server}/task/*/status | grep -E '^(CapEff|CapPrm|Seccomp|NoNewPrivs):' | tr -d '\t' | sort -u"
    );
    assert_eq!(
        lab.run(&confinement),
        "CapEff:0000000000004000\nCapPrm:0000000000004000\nNoNewPrivs:1\nSeccomp:2"
    );
    assert_eq!(lab.run(&format!("cat /proc/{{{keeper},{server}}}/oom_score_adj")), "-1000\n-1000");
}

/// One submitter's long requests, which are few enough to reach only one thread by their tags.
fn under_way_on_every_thread(lab: &Lab, server: i32) {
    let ticks = lab.run(&format!(
        "fio --name=deep --filename=disk --direct=1 --ioengine=libaio --iodepth=8 --bs=1M --rw=read --loops=4 >/dev/null
         cat /proc/{server}/task/*/stat | grep queue- | cut -d' ' -f14"
    ));
    let ticks: Vec<u32> = ticks.lines().map(|it| it.parse().unwrap()).collect();
    assert!(ticks.iter().all(|it| 5 * it > ticks.iter().sum()), "{ticks:?}");
}

#[test]
#[ignore = "runs in the guest"]
fn tuning_options_and_inherited_affinity_place_the_threads() {
    let lab = lab();
    lab.run("format image 1M");
    for (command, queues, depth, cpus) in [
        ("ublk-crypt open image v -d key --queues 1 --queue-depth 7", 1, 7, "0-1\n0-1"),
        ("taskset -c 1 ublk-crypt open image v -d key", 1, 256, "1\n1"),
        ("ublk-crypt open image v -d key --cpus 0 --queues 2", 2, 128, "0\n0"),
        ("ublk-crypt open image v -d key --queues 2", 2, 128, "0\n1"),
        ("ublk-crypt open image v -d key", 1, 256, "0-1\n0-1"),
    ] {
        lab.run(command);
        let status = lab.status("v");
        assert!(
            status["queues"] == queues && status["queue_depth"] == depth,
            "{command}: {status}"
        );
        let masks = format!(
            "grep -l queue- /proc/{}/task/*/status | xargs grep -h Cpus_allowed_list | cut -f2 | sort",
            status["server_pid"]
        );
        assert_eq!(lab.run(&masks), cpus, "{command}");
        lab.run("for cpu in 0 1; do taskset -c $cpu dd if=/dev/ublk-crypt/v bs=256k iflag=direct; done >twice; cmp -n 1M -i 0:1M twice twice; ublk-crypt close v");
    }
}

#[test]
#[ignore = "runs in the guest"]
fn many_volumes_and_many_cycles_leak_nothing() {
    let lab = lab_with_volume("1M", "");
    lab.run("ublk-crypt close v");
    let before = lab.run(TRACES);
    let files = || lab.run("cut -f1 /proc/sys/fs/file-nr").parse::<u64>().unwrap();
    let files_before = files();
    lab.run(
        "open() { ublk-crypt open image$1 v$1 -d key --queue-depth 2 >/dev/null; }
         for n in $(seq 16); do cp image image$n; open $n; done
         for n in $(seq 16); do head -c 4k /dev/ublk-crypt/v$n >/dev/null; ublk-crypt close v$n; done
         cycle() { for _ in $(seq 15); do open $1; ublk-crypt close v$1; done; }
         cycle 1 & cycle 2; wait $!",
    );
    assert_eq!(lab.run(TRACES), before);
    assert!(files() < files_before + 40);
}

#[test]
#[ignore = "runs in the guest"]
fn the_device_race_cleans_up_and_spares_disks_in_use() {
    let lab = lab();
    let race = "ublk-crypt-bench devices --size 16 --rounds 1 --only 'psync, 512'";
    let results = lab.json(&format!("{race} --seconds 0.1 --json"));
    assert_eq!(results["cases"][0]["sides"].as_array().unwrap().len(), 4);
    lab.run(&format!(
        "test -s bench-results/devices-latency.svg
         {race} --seconds 2 & await ls /dev/mapper/ublk-crypt-bench-$!-backing; kill $!; fails wait $!
         test ! -e /sys/module/brd; [ \"$(ls /dev/mapper)\" = control ]
         truncate -s 16M disk; loop=$(losetup -f --show disk); echo no | fails {race} --disk $loop; cmp -n 16M disk /dev/zero
         mkfs.ext4 -q $loop; mount $loop mnt; echo YES | fails {race} --disk $loop; umount mnt; e2fsck -fn $loop; losetup -d $loop"
    ));
}

#[test]
#[ignore = "runs in the guest"]
fn a_refused_close_names_what_uses_the_disk() {
    let lab = lab_with_volume("16M", "");
    lab.run("dmsetup create above --table '0 32768 linear /dev/ublk-crypt/v 0'; dmsetup mknodes; mkfs.ext4 -q /dev/mapper/above");
    lab.refuses("ublk-crypt close v", 5, "it backs /dev/mapper/above");
    let mounted = format!("it is mounted on {}", lab.path("mnt").display());
    lab.refuses("mount /dev/mapper/above mnt; ublk-crypt close v", 5, &mounted);
    lab.run("umount mnt; dmsetup remove above; ublk-crypt close v");
}

#[test]
#[ignore = "runs in the guest"]
fn under_cryptsetups_name_the_disk_is_where_its_scripts_look() {
    let lab = lab();
    lab.write("data", noise(1, 8192));
    lab.run(
        r#"format image 1M; format other 1M; cryptsetup open other taken -d key; mkdir bin; ln -s "$(type -P ublk-crypt)" bin/cryptsetup
        bin/cryptsetup open image x -d key; dd if=data of=/dev/mapper/x conv=fsync; test -b /dev/mapper/x
        bin/cryptsetup status x | grep '^/dev/mapper/x is active'; bin/cryptsetup close /dev/mapper/x; test ! -L /dev/mapper/x
        ublk-crypt export image out -d key; cmp -n 8192 out data"#,
    );
    lab.refuses("bin/cryptsetup open image taken -d key", 5, "/dev/mapper/taken exists");
    lab.run("cryptsetup close taken; test ! -e run/taken");
}
