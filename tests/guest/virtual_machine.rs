//! A real QEMU guest as the vhost-user client.

use testkit::Lab;

use crate::{FIO, boot, boot_number, lab, restart};

#[test]
fn a_guest_survives_kills_a_resize_and_a_reboot_and_dm_crypt_reads_its_files() {
    let host = Lab::on_disk();
    host.run(
        "format image 64M; ublk-crypt open image vm -d key --vhost-user socket --allow-discards",
    );
    let [socket, folder] = ["socket", ""].map(|name| host.path(name).into_os_string());
    std::thread::scope(|scope| {
        let guest = scope.spawn(|| {
            boot(
                &["--vhost-user".as_ref(), &*socket, "--share".as_ref(), &folder],
                &["virtual_machine::inside_uses"],
            )
        });
        let reached = |stage: &str| {
            while !host.path(stage).exists() && !guest.is_finished() {
                std::thread::sleep(std::time::Duration::from_millis(100));
            }
        };
        reached("busy");
        for _ in 0..10 {
            host.run("sleep 0.4");
            host.kill("vm", "server");
            host.await_state("vm", "active");
        }
        host.run("ublk-crypt refresh vm; ublk-crypt suspend vm; sleep 1; ublk-crypt resume vm -d key; truncate -s +16M image");
        assert_eq!(host.outcome("ublk-crypt resize vm; touch calm").stderr, "");
    });
    let stats = host.json("ublk-crypt stats vm --json");
    assert!(
        stats["errors"] == 0 && stats["restarts"] == 10 && stats["discard"]["requests"] != 0,
        "{stats}"
    );
    host.run("ublk-crypt close vm");
    boot(&["--share".as_ref(), &*folder], &["virtual_machine::inside_dm_crypt"]);
}

/// The folder that the host has shared.
pub const SHARED: &str = "shared=$(findmnt -no TARGET share0)";

#[test]
#[ignore = "runs in the guest"]
fn inside_uses_the_disk() {
    let lab = lab();
    if boot_number() == 0 {
        lab.run(&format!(
            r#"{SHARED}; [ "$(ls /sys/block/vdb/mq | wc -l) $(cat /sys/block/vdb/serial) $(blockdev --getss /dev/vdb)" = "2 vm 4096" ]
            mkfs.ext4 -q /dev/vdb; mount /dev/vdb mnt; cp -a /guest mnt; touch $shared/busy
            until [ -e $shared/calm ]; do {FIO} --directory=mnt --size=12M --loops=3 --fsync=50 >/dev/null; done
            await sh -c '[ $(blockdev --getsize64 /dev/vdb) = {} ]'; resize2fs /dev/vdb; fstrim mnt; umount mnt"#,
            80 << 20
        ));
        restart("busybox reboot -f");
    }
    lab.run("mount /dev/vdb mnt; diff -r /guest mnt/guest; echo rebooted >mnt/note; umount mnt");
}

#[test]
#[ignore = "runs in the guest"]
fn inside_dm_crypt_reads_the_files() {
    lab().run(&format!(
        "{SHARED}; cp $shared/image .; cryptsetup open image dm -d key; e2fsck -fn /dev/mapper/dm
         mount /dev/mapper/dm mnt; diff -r /guest mnt/guest; grep rebooted mnt/note"
    ));
}
