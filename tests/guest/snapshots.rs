//! `snapshot` of a ublk disk, read back through dm-crypt.

use std::fs::File;
use std::os::unix::fs::{FileExt, OpenOptionsExt};

use testkit::{assert_snapshots_are_instants, example};

use crate::{lab, lab_with_volume};

#[test]
#[ignore = "runs in the guest"]
fn each_is_one_instant_of_a_block_device_or_of_a_file_that_is_cloned() {
    const SIZE: usize = 20 << 20;
    let lab = lab();
    lab.run(
        "truncate -s 400M xfs; mkfs.xfs -q xfs; mount xfs mnt
         format mnt/image 20M; head -c 20M /dev/zero | ublk-crypt import -q - mnt/image -d key
         cp mnt/image zeros; ln -s $(losetup -f --show zeros) device",
    );
    for (store, is_cloned) in [("device", false), ("mnt/image", true)] {
        let path = lab.run(&format!("ublk-crypt open {store} v -d key"));
        let disk =
            File::options().write(true).custom_flags(nix::libc::O_DIRECT).open(path).unwrap();
        let mut aligned = memmap2::MmapMut::map_anon(1 << 20).unwrap();
        assert_snapshots_are_instants(
            SIZE,
            move |offset, data| {
                aligned[..data.len()].copy_from_slice(data);
                disk.write_all_at(&aligned[..data.len()], offset).unwrap();
            },
            2,
            || _ = lab.run("rm -f mnt/copy; ublk-crypt snapshot v mnt/copy"),
            || {
                lab.run("cryptsetup open -r mnt/copy dm -d key; cp /dev/mapper/dm /dev/shm/plain; cryptsetup close dm");
                std::fs::read("/dev/shm/plain").unwrap()
            },
        );
        let extents =
            lab.run("ublk-crypt snapshot v mnt/idle; ublk-crypt close v; filefrag -v mnt/idle");
        assert_eq!(extents.contains("shared"), is_cloned, "{extents}");
        lab.run(&format!("cmp {store} mnt/idle; rm mnt/idle /dev/shm/plain"));
    }
    lab.run("losetup -d $(readlink device)");
}

#[test]
#[ignore = "runs in the guest"]
fn a_full_or_frozen_destination_fails_only_the_snapshot() {
    let lab = lab_with_volume("16M", "");
    lab.run(
        "dd if=/dev/zero of=disk bs=1M count=16 oflag=direct; mount -t tmpfs -o size=3M tmpfs mnt",
    );
    lab.refuses("ublk-crypt snapshot v mnt/copy", 1, "No space");
    lab.run(r#"[ -z "$(ls -A mnt)" ]; umount mnt; truncate -s 64M outer; mkfs.ext4 -q outer; mount outer mnt"#);
    // The signal holds the copy halfway until its destination is frozen. Then the log overflows.
    lab.refuses(
        "strace -D -o trace -e inject=sync_file_range:signal=STOP:when=1 ublk-crypt snapshot v mnt/copy &
         await grep 'stopped by' trace; fsfreeze -f mnt; trap 'fsfreeze -u mnt 2>/dev/null || true' EXIT; kill -CONT $!
         for _ in {1..10}; do timeout 60 dd if=/dev/zero of=disk bs=1M count=4 oflag=direct status=none; done
         fsfreeze -u mnt; wait $!",
        1,
        "kept its clients waiting",
    );
    assert_eq!(lab.run("ls -A mnt"), "lost+found");
}

#[test]
#[ignore = "runs in the guest"]
fn an_imported_gpt_shows_its_partitions() {
    lab().run(
        r"truncate -s 4M plain; printf 'label: gpt\n,1M\n' | sfdisk -q plain; format image 4M --sector-size 4096
          ublk-crypt import -q plain image -d key; disk=$(realpath $(ublk-crypt open image v -d key))
          await test -b ${disk}p1; cmp $disk plain",
    );
}

#[test]
#[ignore = "runs in the guest"]
fn the_manual_backs_up_and_restores() {
    let lab = lab();
    let follow = |heading| lab.run(example(include_str!("../../docs/backup.md"), heading));
    lab.run(
        "format disk.img 16M; mkfs.ext4 -q $(ublk-crypt open disk.img data -d key)
         mount /dev/ublk-crypt/data mnt; echo monday >mnt/report.txt",
    );
    follow("Backing up");
    lab.run("echo tuesday >mnt/report.txt; umount mnt");
    follow("Restoring some files");
    follow("Restoring a whole volume");
    let both = lab.run("mount /dev/ublk-crypt/data mnt; cat report.txt mnt/report.txt; umount mnt");
    assert_eq!(both, "monday\nmonday");
}

#[test]
#[ignore = "runs in the guest"]
fn files_that_were_only_cached_are_in_the_copy_wherever_they_are_mounted() {
    lab_with_volume("40M", "").run(
        r#"printf 'label: gpt\n,16M\n,16M\n' | sfdisk -q disk; disk=$(realpath disk); await test -b ${disk}p2
        dmsetup create logical --table "0 32768 linear ${disk}p2 0"; dmsetup mknodes; mkdir above
        mkfs.ext4 -q ${disk}p1; mkfs.ext4 -q /dev/mapper/logical; mount ${disk}p1 mnt
        unshare -m sh -c 'mount /dev/mapper/logical above; echo cached >above/file; touch written; exec sleep 600' &
        await test -e written; echo cached >mnt/file; ublk-crypt snapshot v copy
        kill $!; umount mnt; await dmsetup remove logical
        copy=$(realpath $(ublk-crypt open copy w -d key))
        for part in p1 p2; do mount $copy$part mnt; grep cached mnt/file; umount mnt; done"#,
    );
}
