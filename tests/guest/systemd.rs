//! The package on a systemd host: boot, upgrade, shutdown, udev and the README.

mod generator;
mod limits;
mod stacks;
mod unattended;

use testkit::Lab;

use crate::{FIO, admin, boot, boot_number, install_package, lab, package, restart};

#[test]
fn volumes_open_at_boot_and_are_clean_after_power_off() {
    // The guest's second disk outlives it. That we serve it too is of no consequence.
    let host = Lab::on_disk();
    host.run(
        "format image 200M --sector-size 512; ublk-crypt open image vm -d key --vhost-user socket",
    );
    let socket = host.path("socket").into_os_string();
    let scripts = concat!(env!("CARGO_MANIFEST_DIR"), "/scripts");
    // It ends when QEMU does.
    host.run(&format!(
        ". '{scripts}/lib/common.sh'; need_packages swtpm
         swtpm socket --tpm2 --tpmstate dir=$PWD --ctrl type=unixio,path=$PWD/tpm --terminate --daemon"
    ));
    let tpm = host.path("tpm").into_os_string();
    boot(
        &["--systemd".as_ref(), "--vhost-user".as_ref(), &*socket, "--tpm".as_ref(), &*tpm],
        &["systemd::inside_boots"],
    );
    boot(&["--vhost-user".as_ref(), &*socket], &["systemd::inside_finds"]);
}

#[test]
#[ignore = "runs in the guest"]
fn inside_boots_with_volumes() {
    let lab = lab();
    if boot_number() == 0 {
        // As on a host whose systemd is older than ublk.
        lab.run(r"sed -i 's/|ublkb\*//; s/ublkb\*|//' /usr/lib/udev/rules.d/*; fails grep -r ublk /usr/lib/udev/rules.d");
        install_package(&lab);
        admin(
            &lab,
            "test -e /usr/share/man/man1/ublk-crypt-open.1.gz; grep -q vhost-user /usr/share/bash-completion/completions/ublk-crypt",
        );
        follow_the_readme(&lab);
        use_udev_links_and_lvm(&lab);
        generator::agrees_with_systemds(&lab);
        configure(&lab);
        unattended::configure(&lab);
        stacks::leave_bcache_for_the_reboot(&lab);
        restart("systemctl reboot");
    }
    admin(
        &lab,
        "findmnt /data; findmnt /data/inner; test -S /run/vm.sock; ublk-crypt status credential; fails ublk-crypt status asked",
    );
    stacks::check_bcache(&lab);
    unattended::check(&lab);
    crate::power::systemd_sleeps_while_a_service_waits_for_its_writes(&lab);
    limits::slow_a_vm_down(&lab);
    let refusals = admin(
        &lab,
        "for name in swap twice; do await systemctl is-failed ublk-crypt@$name; done; journalctl -b -u ublk-crypt@swap -u ublk-crypt@twice",
    );
    assert!(
        refusals.contains("option swap is not supported")
            && refusals.contains("/etc/crypttab lists"),
        "{refusals}"
    );

    admin(
        &lab,
        r#"systemctl start --no-block ublk-crypt@asked; await sh -c 'grep Socket= /run/systemd/ask-password/ask.*'
        /usr/lib/systemd/systemd-reply-password 1 "$(sed -n 's/^Socket=//p' /run/systemd/ask-password/ask.*)" <key
        await systemctl is-active ublk-crypt@asked
        # A disk that systemd sees only now starts its unit again, which would cancel the stop.
        await systemctl is-active /dev/ublk-crypt/asked; systemctl stop ublk-crypt@asked; test ! -e /dev/ublk-crypt/asked"#,
    );
    admin(
        &lab,
        &format!(
            "(until [ -e stop ]; do {FIO} --directory=/data/inner --size=8M >/dev/null; done) & await test -s /data/inner/verify.1.0
             dpkg -i '{}'; ublk-crypt refresh data; ublk-crypt refresh inner; touch stop; wait $!
             [ $(systemctl show -P MainPID ublk-crypt@data) = $(ublk-crypt status data | sed -n 's/keeper pid: *//p') ]",
            package().display()
        ),
    );
    stacks::a_unit_takes_over_from_a_hand_and_outlasts_its_line(&lab);
    stacks::leave_for_the_power_off(&lab);
    // A unit stands in for a login: stopping it kills all that it started.
    admin(
        &lab,
        "format /data/by-hand.img 16M; systemd-run --wait --unit=login ublk-crypt open /data/by-hand.img by-hand -d /etc/the.key
         mkfs.ext4 -q /dev/ublk-crypt/by-hand; mount /dev/ublk-crypt/by-hand /mnt
         for folder in /data /data/inner /mnt; do echo unsynced >$folder/last-words; done",
    );
}

/// Runs the README's block that starts with `truncate`, line by line as written.
fn follow_the_readme(lab: &Lab) {
    let readme = include_str!("../../README.md");
    let example = readme
        .split("```")
        .find_map(|block| block.strip_prefix("sh\n").filter(|code| code.starts_with("truncate")))
        .unwrap();
    lab.write("example", example);
    // Passphrases are typed by the pipe. A guest this small cannot afford cryptsetup's default KDF.
    admin(
        lab,
        r#"echo 'user ALL=(ALL) NOPASSWD: ALL' >/etc/sudoers.d/user; echo 127.0.0.1 guest >>/etc/hosts; chmod 777 .
        sed -i 's/luksFormat/& --pbkdf pbkdf2 --iter-time 50/' example
        while read -r line; do echo secret | setpriv --reuid user --regid user --init-groups sh -ec "$line"; done <example
        [ -z "$(ls /dev/ublk-crypt 2>/dev/null)" ]"#,
    );
}

fn use_udev_links_and_lvm(lab: &Lab) {
    admin(
        lab,
        r#"truncate -s 120M lower; loop=$(losetup -f --show lower); vgcreate below $loop; lvcreate -y -n luks -L 100M below
        cryptsetup luksFormat $QUICK -d key --label 'my disk' /dev/below/luks; udevadm settle
        ublk-crypt open 'LABEL=my disk' stack -d key --allow-discards
        printf 'label: gpt\n,20M\n,,V\n' | sfdisk -q /dev/ublk-crypt/stack; udevadm settle; await test -e /dev/ublk-crypt/stack-part2
        for part in "" -part2; do await test /dev/disk/by-id/ublk-crypt-name-stack$part -ef /dev/ublk-crypt/stack$part; done; udevadm settle
        uuid=$(cat /proc/sys/kernel/random/uuid); mkfs.ext4 -q -U $uuid /dev/ublk-crypt/stack-part1; await test -e /dev/disk/by-uuid/$uuid
        mount UUID=$uuid mnt; dd if=/dev/zero of=mnt/file bs=1M count=8 conv=fsync; rm mnt/file; sync
        before=$(du -k lower | cut -f1); fstrim mnt; [ $(du -k lower | cut -f1) -lt $((before - 7000)) ]
        fails ublk-crypt close stack; umount mnt
        vgcreate above /dev/ublk-crypt/stack-part2; lvcreate -y -n files -L 16M above; mkfs.ext4 -q /dev/above/files
        fails ublk-crypt close stack; vgchange -an above; ublk-crypt close stack; vgchange -an below; losetup -d $loop"#,
    );
}

fn configure(lab: &Lab) {
    admin(
        lab,
        r#"cp key /etc/the.key; (printf xx; cat key; echo) >/etc/padded.key; mkdir -p /data /etc/credstore; cp key /etc/credstore/ublk-crypt.credential
        cryptsetup luksFormat $QUICK -d key /dev/vdb; mkfs.ext4 -q $(ublk-crypt open /dev/vdb data -d key); mount /dev/ublk-crypt/data /data
        mkdir /data/inner; truncate -s 40M '/data/in ner.img'; cryptsetup luksFormat $QUICK -d key --header /etc/inner.header '/data/in ner.img'; cp /etc/inner.header /data
        mkfs.ext4 -q $(ublk-crypt open '/data/in ner.img' inner -d key --header /etc/inner.header); ublk-crypt close inner
        for name in vm credential asked twice; do format /srv/$name.img 1M; done
        echo 'theirs /srv/twice.img none noauto' >/etc/crypttab
        sed 's/$/\r/' >>/etc/ublk-crypt/crypttab <<TAB
data	UUID=$(cryptsetup luksUUID /dev/vdb)	/etc/the.key	luks,discard,no-read-workqueue,x-systemd.device-timeout=0
inner /data/in\040ner.img /etc/padded.key header=/etc/inner.header,keyfile-offset=2,keyfile-size=13

vm /srv/vm.img /etc/the.key vhost-user=/run/vm.sock # for libvirt
credential /srv/credential.img
asked /srv/asked.img /lost.key noauto
swap /srv/asked.img /dev/urandom swap,nofail
twice /srv/twice.img /etc/the.key nofail
TAB
        printf '/dev/ublk-crypt/data /data ext4 defaults 0 2\n/dev/ublk-crypt/inner /data/inner ext4 defaults 0 2\n' >>/etc/fstab"#,
    );
}

#[test]
#[ignore = "runs in the guest"]
fn inside_finds_them_clean_under_dm_crypt() {
    let volumes =
        "check() { dumpe2fs -h /dev/mapper/$1 >super; fails grep needs_recovery super; e2fsck -fn /dev/mapper/$1
                   mkdir $1; mount -o ro /dev/mapper/$1 $1; grep unsynced $1/last-words; }
         cryptsetup open /dev/vdb data -d key; check data
         cryptsetup open -r data/by-hand.img by-hand -d key; check by-hand
         cryptsetup open -r 'data/in ner.img' inner -d key --header data/inner.header; check inner";
    lab().run(&format!("{volumes}; {}", stacks::check_after_the_power_off()));
}
