//! Shutting down with other block devices on a volume, and units for volumes that outlast their lines.

use testkit::Lab;

use crate::admin;

/// A hung shutdown takes over six minutes. This allows for an emulated boot on a busy machine too.
const SOON: &str = "[ $(($(date +%s) - $(cat stopped-at))) -lt 330 ]";

/// udev may get there first.
const START_BCACHE: &str = "modprobe bcache; realpath /dev/ublk-crypt/cached >/sys/fs/bcache/register || true; await test -b /dev/bcache0";

/// Like ZFS, bcache is nothing that the keeper removes. So the volume is served until the power goes.
pub fn leave_bcache_for_the_reboot(lab: &Lab) {
    let script = format!(
        "cd /srv; cp /etc/the.key key; format cached.img 16M; make-bcache -B $(ublk-crypt open cached.img cached -d key)
         udevadm settle; {START_BCACHE}; mkfs.ext4 -q /dev/bcache0; mkdir cached; mount /dev/bcache0 cached
         echo unsynced >cached/last-words; date +%s >stopped-at"
    );
    admin(lab, &script);
}

pub fn check_bcache(lab: &Lab) {
    let script = format!(
        r#"cd /srv; [ $(($(date +%s -d "$(uptime -s)") - $(cat stopped-at))) -lt 330 ]
        ublk-crypt open cached.img cached -d key; udevadm settle; {START_BCACHE}
        dumpe2fs -h /dev/bcache0 >super; fails grep needs_recovery super; debugfs -R 'cat last-words' /dev/bcache0 | grep unsynced
        echo 1 >/sys/block/bcache0/bcache/stop; await ublk-crypt close cached"#
    );
    admin(lab, &script);
}

/// On /data, which is a volume too: an array on a unit's volume and one opened by hand, a logical
/// volume, a loop device on a disk, and one on a file of that loop device's filesystem.
pub fn leave_for_the_power_off(lab: &Lab) {
    admin(
        lab,
        r#"cd /data; cp /etc/the.key key; for name in left right physical looped; do format $name.img 12M; done
        echo 'left /data/left.img /etc/the.key' >>/etc/ublk-crypt/crypttab; systemctl daemon-reload; systemctl start ublk-crypt@left
        for name in right physical looped; do ublk-crypt open $name.img $name -d key; done
        mdadm --create --run --assume-clean --level=1 --raid-devices=2 --bitmap=none /dev/md0 /dev/ublk-crypt/{left,right}
        vgcreate group /dev/ublk-crypt/physical; lvcreate -y -n files -L 8M group; systemctl mask --runtime blk-availability
        for device in /dev/md0 /dev/group/files $(losetup -f --show /dev/ublk-crypt/looped); do
            mkfs.ext4 -q -b 4096 $device; folder=$(mktemp -d -p /run); mount $device $folder; echo unsynced >$folder/last-words
        done
        truncate -s 1M $folder/file; losetup -f $folder/file; date +%s >stopped-at"#,
    );
}

/// In the next guest, with what was /data mounted on `data`. `check` is the caller's.
pub fn check_after_the_power_off() -> String {
    format!(
        "(cd data; {SOON}); for name in left right physical looped; do cryptsetup open -r data/$name.img $name -d key; done
         for name in left right; do mdadm --examine /dev/mapper/$name | grep 'State : clean'; done
         modprobe raid1; mdadm --assemble --readonly /dev/md0 /dev/mapper/{{left,right}}; grep UU /proc/mdstat
         ln -s ../md0 /dev/mapper/array; check array; check looped
         dmsetup create -r logical --table '0 16384 linear /dev/mapper/physical 2048'; dmsetup mknodes; check logical"
    )
}

pub fn a_unit_takes_over_from_a_hand_and_outlasts_its_line(lab: &Lab) {
    admin(
        lab,
        r#"format /srv/hand.img 8M; mkfs.ext4 -q $(ublk-crypt open /srv/hand.img hand -d key)
        echo 'hand /srv/hand.img /etc/the.key' >>/etc/ublk-crypt/crypttab; systemctl daemon-reload
        systemctl start ublk-crypt@hand; systemctl is-active ublk-crypt@hand; systemctl stop ublk-crypt@hand; test ! -e /dev/ublk-crypt/hand

        systemctl start ublk-crypt@hand; mount /dev/ublk-crypt/hand mnt
        defaults=/run/systemd/system.conf.d/impatient.conf; mkdir -p ${defaults%/*}; printf '[Manager]\nDefaultTimeoutStopSec=1\n' >$defaults
        sed -i '/^hand /d' /etc/ublk-crypt/crypttab; systemctl daemon-reload; systemctl stop --no-block ublk-crypt@hand; sleep 4
        rm $defaults; ublk-crypt status hand | grep 'is active and is in use'; echo served >mnt/file; sync mnt/file
        umount mnt; await test ! -e /dev/ublk-crypt/hand"#,
    );
}
