//! What cryptsetup, its scripts and other programs do to a volume that is open.

use testkit::{Io, Lab, eventually, noise};

use crate::{connect, serve};

#[test]
fn no_action_that_would_destroy_an_open_volume_reaches_cryptsetup() {
    let lab = Lab::in_memory();
    serve(&lab, "1M", "");
    lab.run(
        "cryptsetup luksHeaderBackup image --header-backup-file backup; ln -s image link
         truncate -s 1M data spare; cryptsetup luksFormat $QUICK -d key data --header header
         ublk-crypt open data w -d key --header header --vhost-user far; sha256sum image header >sums",
    );
    for command in [
        "ublk-crypt luksFormat $QUICK -d key image",
        "ublk-crypt -q --label image luksFormat $QUICK -d key link",
        "ublk-crypt luksHeaderRestore -q image --header-backup-file backup",
        "ublk-crypt reencrypt $QUICK -d key image",
        "ublk-crypt convert -q --type luks1 image",
        "ublk-crypt luksFormat $QUICK -d key spare --header=header",
        "UBLK_CRYPT_RUNTIME_DIR=another-users ublk-crypt luksFormat $QUICK -d key image",
    ] {
        lab.refuses(command, 5, "is in use");
    }
    lab.run(
        "sha256sum -c sums; ublk-crypt luksFormat $QUICK -d key spare --header other --label image",
    );
}

#[test]
fn a_volume_whose_keyslots_are_erased_says_so_and_keeps_its_only_key() {
    let lab = Lab::in_memory();
    lab.write("volume-key", noise(1, 64));
    lab.run(
        "format image 1M --volume-key-file volume-key; ublk-crypt open image v -d key --vhost-user socket
         ublk-crypt erase -q image",
    );
    lab.refuses("ublk-crypt suspend v", 5, "no keyslot left");
    assert!(lab.status("v")["reason"].as_str().unwrap().contains("no keyslot left"));
    lab.refuses("ublk-crypt snapshot v copy", 0, "no keyslot left");
    // Whoever opens it so has the key.
    lab.run(
        "ublk-crypt close v; ublk-crypt open image v --volume-key-file volume-key --vhost-user socket
         ublk-crypt suspend v",
    );
}

#[test]
fn cryptsetups_common_options_and_aliases_work_with_every_action() {
    let lab = Lab::in_memory();
    lab.run(
        "format image 1M
         for close in '-v luksClose' remove '--debug -q close --header image' '--type luks plainClose'; do
             ublk-crypt -v open --persistent image v -d key --vhost-user socket
             for action in status resize refresh luksSuspend 'luksResume -d key'; do
                 ublk-crypt -v --debug -q --disable-locks $action v
             done
             ublk-crypt $close /dev/mapper/v; test ! -e socket
         done",
    );
}

#[test]
fn the_first_line_of_the_status_names_a_suspended_volume() {
    let lab = Lab::in_memory();
    serve(&lab, "1M", "");
    let first = lab.run("ublk-crypt suspend v; ublk-crypt status v | sed -n 1p");
    assert!(first.ends_with("socket is active but suspended."), "{first}");
}

#[test]
fn data_that_another_program_wrote_is_reported_and_harmless_changes_are_not() {
    for lab in [Lab::on_disk as fn() -> Lab, Lab::in_memory] {
        for (overwrite, has_written) in
            [("cp old image", false), ("dd if=old of=image conv=notrunc", true)]
        {
            let lab = lab();
            lab.run(
                "format image 1M; cp image old
                 ublk-crypt open image v -d key --vhost-user socket --allow-discards --foreground >path 2>log &
                 await test -s path",
            );
            let mut client = connect(&lab);
            for round in (0..3).filter(|_| has_written) {
                assert!(client.write(8192, &noise(round, 4096)));
                assert!(round != 1 || client.request(Io::Discard, 8192, 4096));
                // `refresh` waits for the keeper to have looked.
                lab.run("cryptsetup luksAddKey $QUICK -d key image key; touch image; truncate -s +1M image; ublk-crypt refresh v");
                assert!(lab.status("v")["reason"].is_null());
            }
            assert!(!has_written || client.write(8192, &noise(9, 4096)));
            lab.run(overwrite);
            eventually("status says so", || {
                lab.status("v")["reason"].as_str()?.contains("another program wrote").then_some(())
            });
            assert_eq!(lab.run("grep -c 'another program wrote' log"), "1");
        }
    }
}

#[test]
fn a_disk_that_does_not_open_is_named_for_what_it_is() {
    let lab = Lab::in_memory();
    lab.run(
        r"truncate -s 8M gpt ext4; echo 'label: gpt' | sfdisk -q gpt; mkfs.ext4 -q ext4; qemu-img create -q -f qcow2 qcow2 1M
          format damaged 1M; dd if=/dev/zero of=damaged bs=4k seek=20 count=1 conv=notrunc status=none",
    );
    for (file, code, cause) in [
        ("gpt", 1, "name the partition"),
        ("ext4", 1, "(ext filesystem)"),
        ("qcow2", 1, "qemu-img convert"),
        ("damaged", 2, "keyslot 0 is damaged"),
    ] {
        lab.refuses(&format!("ublk-crypt open {file} --test-passphrase -d key"), code, cause);
    }
}
