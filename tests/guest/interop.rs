//! The same bytes as dm-crypt, and a disk that filesystems can trust.

use testkit::{DATA_OFFSET, contains, noise};

use crate::{FIO, lab, lab_with_volume};

#[test]
#[ignore = "runs in the guest"]
fn the_same_writes_give_the_same_image_as_dm_crypt() {
    let lab = lab();
    lab.write("plain", noise(1, 1 << 20));
    // The second place straddles 2 TiB, where a 32-bit sector number would wrap.
    let places = "1 $(((1 << 29) - 128)) $((700 << 20))";
    for (sector, key_bits) in [(512, 256), (512, 512), (4096, 256), (4096, 512)] {
        lab.run(&format!(
            r#"rm -f ours theirs; format ours 3T --sector-size {sector} --key-size {key_bits}; cp ours theirs; head -c 2M ours >header
            at() {{ dd if=$1 bs=1M count=1 iflag=skip_bytes skip=$(($2 * 4096)) status=none; }}
            attach() {{ ublk-crypt open $1 v -d key; cryptsetup open $2 dm -d key; }}
            detach() {{ ublk-crypt close v; cryptsetup close dm; }}
            attach ours theirs
            [ "$(blockdev --getss --getsize64 /dev/ublk-crypt/v)" = "$(blockdev --getss --getsize64 /dev/mapper/dm)" ]
            for place in {places}; do for disk in /dev/ublk-crypt/v /dev/mapper/dm; do
                dd if=plain of=$disk bs=1M oflag=seek_bytes seek=$((place * 4096)) status=none
            done; done
            detach; attach theirs ours
            for place in {places}; do
                cmp <(at ours $((place + 512))) <(at theirs $((place + 512)))
                at /dev/ublk-crypt/v $place | cmp - plain; at /dev/mapper/dm $place | cmp - plain
            done
            detach; cmp -n 2M ours header; [ $(du -k ours | cut -f1) -lt 6000 ]"#
        ));
    }
}

#[test]
#[ignore = "runs in the guest"]
fn filesystems_survive_being_filled_and_no_plaintext_is_stored() {
    for (size, make, check) in
        [("48M", "mkfs.ext4 -q", "e2fsck -fn"), ("300M", "mkfs.xfs -q", "xfs_repair -n")]
    {
        let lab = lab_with_volume(size, "");
        lab.write("secret", "a known plaintext ".repeat(60_000));
        lab.run(&format!(
            "head -c 2M image >header; {make} disk; mount disk mnt; cp -a /etc secret mnt
             [ {size} = 48M ] || fallocate -l 200M mnt/reserved
             fails dd if=/dev/zero of=mnt/rest bs=1M
             umount mnt; ublk-crypt close v
             ublk-crypt open image v -d key; {check} disk; ublk-crypt close v
             cryptsetup open image dm -d key; mount -o ro /dev/mapper/dm mnt
             diff -r --no-dereference /etc mnt/etc; cmp secret mnt/secret
             umount mnt; cryptsetup close dm; cmp -n 2M image header"
        ));
        assert!(!contains(&lab.read("image"), b"a known plaintext"));
    }
}

#[test]
#[ignore = "runs in the guest"]
fn fio_verifies_on_every_thread_and_kind_of_store() {
    let lab = lab();
    lab.run("mkdir memory; mount -t tmpfs tmpfs memory; format memory/image 32M; format image 32M");
    let large_blocks = lab.run("format other 32M; losetup -f --show -b 4096 other");
    for (store, options, access) in [
        ("image", "", "direct"),
        ("memory/image", "", "inline"),
        (&large_blocks, "--logical-block-size 512", "buffered"),
    ] {
        lab.run(&format!("ublk-crypt open {store} v -d key {options}"));
        let status = lab.status("v");
        assert_eq!(status["access"], access);
        let sizes =
            if options.is_empty() { "" } else { "--bssplit=512/50:1536/30:65k/20 --io_size=4M" };
        lab.run(&format!(
            "{FIO} {sizes} --filename=/dev/ublk-crypt/v --size=16M --offset_increment=16M"
        ));
        let busy = format!(
            "for task in /proc/{}/task/*; do grep -q queue- $task/comm && cut -d' ' -f3 $task/schedstat || true; done",
            status["server_pid"]
        );
        let wake_ups: Vec<u64> =
            lab.run(&busy).lines().map(|count| count.parse().unwrap()).collect();
        assert!(wake_ups.len() == 2 && wake_ups.iter().all(|&count| count > 10), "{wake_ups:?}");
        lab.run("ublk-crypt close v");
    }
    lab.run(&format!("losetup -d {large_blocks}"));
}

#[test]
#[ignore = "runs in the guest"]
fn discard_is_opt_in_and_read_only_holds() {
    let lab = lab();
    lab.run("format image 4M; head -c 4M /dev/zero | ublk-crypt import -q - image -d key; ln -s /dev/ublk-crypt/v disk");
    let holes = || {
        lab.read("image")[DATA_OFFSET..].chunks(4096).filter(|block| *block == [0; 4096]).count()
    };
    lab.run(
        "ublk-crypt open image v -d key; fails blkdiscard -f disk; blkdiscard -fz disk; ublk-crypt close v
         cp image before; ublk-crypt open image v -d key -r --allow-discards; cmp -n 4M disk /dev/zero
         blockdev --setrw disk; fails dd if=key of=disk bs=4k conv=sync,fsync; ublk-crypt close v; cmp image before",
    );
    assert_eq!(holes(), 0);
    lab.run("ublk-crypt open image v -d key --allow-discards; blkdiscard -f -o 4k -l 8k disk; ublk-crypt close v");
    assert_eq!(holes(), 2);
    lab.run(
        "loop=$(losetup -f --show image); cryptsetup open $loop dm -d key --allow-discards --persistent; cryptsetup close dm
         ublk-crypt open $loop v -d key; blkdiscard -f -o 1M -l 1M disk; ublk-crypt close v; losetup -d $loop",
    );
    assert_eq!(holes(), 258);
}

#[test]
#[ignore = "runs in the guest"]
fn keys_come_from_the_kernel_keyring() {
    let lab = lab();
    lab.run("format image 1M; format other 1M; keyctl link @u @s; cryptsetup token add --key-description the-token image");
    lab.refuses("ublk-crypt open image v --token-only", 1, "token");
    lab.run(
        "keyctl padd user the-token @u <key; ublk-crypt open image v; ublk-crypt close v
         ublk-crypt open other --test-passphrase --key-description the-token
         cryptsetup open --test-passphrase -d key image --link-vk-to-keyring '@u::%user:the-key'; keyctl purge user the-token
         ublk-crypt open image v --volume-key-keyring %user:the-key; ublk-crypt close v",
    );
    lab.refuses("ublk-crypt open other v --volume-key-keyring %user:the-key", 2, "does not match");
    lab.refuses("ublk-crypt open image v --volume-key-keyring %user:absent", 1, "absent");
}

#[test]
#[ignore = "runs in the guest"]
fn flushes_are_asked_for_unless_the_store_has_no_cache() {
    let lab = lab();
    let device = lab.run("format image 1M; losetup -f --show -b 4096 image");
    let mode_on = |store: &str, options: &str| {
        let mode = "cat /sys/block/$(basename $(realpath $disk))/queue/write_cache";
        lab.run(&format!(
            "disk=$(ublk-crypt open {store} v -d key {options}); {mode}; ublk-crypt close v"
        ))
    };
    let setting = format!("/sys/block/{}/queue/write_cache", device.trim_start_matches("/dev/"));
    assert_eq!(mode_on(&device, ""), "write back");
    std::fs::write(&setting, "write through").unwrap();
    assert_eq!(mode_on(&device, ""), "write through");
    // Here the page cache is in between.
    assert_eq!(mode_on(&device, "--logical-block-size 512"), "write back");
    std::fs::write(&setting, "write back").unwrap();
    lab.run(&format!("losetup -d {device}"));
    assert_eq!(mode_on("image", ""), "write back");
}
