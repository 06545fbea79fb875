//! What a volume takes from the store under it.

use std::fs::File;
use std::os::unix::fs::{FileExt, OpenOptionsExt};

use memmap2::MmapMut;
use testkit::{Client, eventually, noise};

use crate::{lab, lab_with_volume};

#[test]
#[ignore = "runs in the guest"]
fn a_disk_shows_the_limits_of_its_store_as_dm_crypt_does() {
    let lab = lab();
    let limits = lab.run(
        r#"modprobe -a sd_mod; modprobe scsi_debug physblk_exp=3 opt_blks=512 opt_xferlen_exp=7 dev_size_mb=8; await test -b /dev/sda
        echo 1 >/sys/block/sda/queue/rotational; cryptsetup luksFormat $QUICK -d key --sector-size 512 --offset 4096 /dev/sda >/dev/null
        limits() { lsblk -dnbro LOG-SEC,PHY-SEC,MIN-IO,OPT-IO,ROTA,DISC-MAX $1; }
        cryptsetup open --allow-discards /dev/sda dm -d key; limits /dev/mapper/dm; cryptsetup close dm
        limits $(ublk-crypt open --allow-discards /dev/sda v -d key); ublk-crypt close v
        ublk-crypt open /dev/sda v -d key --vhost-user socket >/dev/null"#,
    );
    assert_eq!(limits, ["512 4096 65536 262144 1 0"; 2].join("\n"));
    assert_eq!(Client::new(&lab.path("socket")).device.get_i32("optimal-io-size").unwrap(), 262144);
    lab.run("ublk-crypt close v; await rmmod scsi_debug");
}

#[test]
#[ignore = "runs in the guest"]
fn a_store_with_large_blocks_is_reached_directly_when_the_client_keeps_to_them() {
    let lab = lab();
    let device = lab.run("format image 4M; losetup -f --show -b 4096 image");
    for (options, access) in [("", "direct"), ("--logical-block-size 512", "buffered")] {
        lab.run(&format!("ublk-crypt open {device} v -d key --vhost-user socket {options}"));
        let (mut client, data) = (Client::new(&lab.path("socket")), noise(1, 8192));
        assert!(client.write(4096, &data) && client.read(4096, 8192) == Some(data));
        assert_eq!(lab.status("v")["access"], access);
        drop(client);
        lab.run("ublk-crypt close v");
    }
    lab.run(&format!("losetup -d {device}"));
}

#[test]
#[ignore = "runs in the guest"]
fn a_second_writer_through_dm_crypt_is_reported_until_it_has_gone() {
    lab_with_volume("1M", "").run(
        "warns() { ublk-crypt status v | grep 'two writers'; }
         fails warns; cryptsetup open image dm -d key; await warns; cryptsetup close dm; await fails warns",
    );
}

#[test]
#[ignore = "runs in the guest"]
fn an_image_on_smb_is_served_directly_and_claimed_despite_mandatory_locks() {
    let lab = lab();
    lab.write("data", noise(1, 1 << 20));
    lab.run(
        r#"ip link set lo up; modprobe -a ksmbd cifs; mkdir share; format share/image 1M
        printf '[global]\nmap to guest = bad user\n[share]\npath=%s\nread only=no\nguest ok=yes\nforce user=root\n' $PWD/share >/etc/ksmbd/ksmbd.conf
        ksmbd.adduser -a -p secret root; ksmbd.mountd >/dev/null 2>&1
        await mount -it cifs //127.0.0.1/share mnt -o ip=127.0.0.1,user=root,pass=secret
        dd if=data of=$(ublk-crypt open mnt/image v -d key) bs=64k oflag=direct conv=fsync"#,
    );
    assert_eq!(lab.status("v")["access"], "direct");
    lab.refuses("ublk-crypt open mnt/image w -d key", 5, "in use");
    lab.kill("v", "server");
    lab.run("cmp data /dev/ublk-crypt/v; ublk-crypt close v; ublk-crypt open mnt/image v -d key --vhost-user socket");
    assert_eq!(Client::new(&lab.path("socket")).read(0, 1 << 20), Some(lab.read("data")));
    lab.run("ublk-crypt close v; umount mnt");
}

#[test]
#[ignore = "runs in the guest"]
fn a_slow_discard_holds_up_no_other_request() {
    let lab = lab();
    let path = lab.run(
        r#"format image 8M; loop=$(losetup -f --show image); modprobe dm_delay
        dmsetup create slow --table "0 20480 delay $loop 0 0 $loop 0 5000 $loop 0 0"; dmsetup mknodes
        ublk-crypt open /dev/mapper/slow v -d key --allow-discards --cpus 0"#,
    );
    // Unlike dd, this does not seek, which waits for a discard in the kernel.
    let disk = File::options().read(true).custom_flags(nix::libc::O_DIRECT).open(&path).unwrap();
    // A long one would be handed to the second thread.
    let short = format!("blkdiscard -qf -o 1M -l 4K {path} 2>/dev/null");
    let mut discard = lab.command(&short).spawn().unwrap();
    let is_under_way = || lab.json("ublk-crypt stats v --json")["discard"]["in_flight"] == 1;
    eventually("the discard has begun", || is_under_way().then_some(()));
    disk.read_exact_at(&mut MmapMut::map_anon(4096).unwrap(), 0).unwrap();
    assert!(is_under_way() && discard.wait().unwrap().success());
    drop(disk);
    lab.run("ublk-crypt close v; dmsetup remove slow; losetup -d $(losetup -nO NAME -j image)");
}

#[test]
#[ignore = "runs in the guest"]
fn an_image_on_9p_opens() {
    let lab = lab();
    lab.run("format image 1M; cp image /run/exchange; ublk-crypt open /run/exchange/image v -d key; ublk-crypt close v");
}
