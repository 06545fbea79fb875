//! Every way to give a key.

use std::fs::File;
use std::io::{Read, Write};

use nix::sys::termios::{LocalFlags, tcgetattr};
use testkit::Lab;

#[test]
fn exit_codes_equal_cryptsetups() {
    let lab = Lab::in_memory();
    lab.write("binary", b"a\0b\nc\n");
    lab.run(
        r#"format image 1M --luks2-keyslots-size 1984k --key-size 256
        add() { cryptsetup luksAddKey $QUICK -d key image "$@"; }
        : >empty; printf 'cr\r' >cr; printf hidden >hidden; printf unbound >unbound; printf 'a\0z' >nul
        head -c 8388608 /dev/urandom >largest; cat largest key >oversize
        # cryptsetup 2.6 reports a wrong passphrase as exit 1 if the last keyslot is unbound.
        cryptsetup luksAddKey $QUICK --unbound --key-size 256 -S 2 image unbound
        add binary; add empty; add cr; add nul; add largest; add hidden -S 9
        cryptsetup config -S 9 --priority ignore image
        (cat key; echo) >newline; (printf skip; cat key; printf more) >padded
        cryptsetup luksDump -q --dump-volume-key --volume-key-file volume -d key image
        head -c 32 /dev/zero >wrong-volume; head -c 8 volume >short-volume; cat volume key >long-volume"#,
    );
    let mut seen = std::collections::BTreeSet::new();
    for way in [
        "try -d key",
        "try --key-file=binary",
        "try -d empty",
        "try -d newline",
        "try -d absent",
        "try -d /dev/null",
        "try -d .",
        "try -d largest",
        "try -d oversize",
        "try -d oversize -l 8388608",
        "try -d oversize -l 8388609",
        "try -d <(cat key)",
        "try -d - <binary",
        "cat binary | try -d -",
        "cat newline | try -d -",
        "true | try -d -",
        "try -d - <empty",
        "try <key",
        "cat newline | try",
        "cat newline key | try",
        "cat binary | try",
        "true | try",
        "echo | try",
        r"printf 'cr\r\n' | try",
        r"printf 'correct horse\r\n' | try",
        r"printf 'a\0z\n' | try",
        r"printf 'wrong\ncorrect horse\n' | try -T 3",
        "try -d newline -l 13",
        "try -d key -l 14",
        "try -d key -l 0",
        "cat newline | try -l 13",
        "cat newline | try -l 20",
        "try -d padded --keyfile-offset 4 -l 13",
        "try -d padded --keyfile-offset 4",
        "try -d padded --keyfile-offset 99",
        "try -d key --keyfile-offset 13",
        "cat padded | try -d - --keyfile-offset 4 -l 13",
        "cat key | try -d - --keyfile-offset 99",
        "try -d key -S 0",
        "try -d key -S 1",
        "try -d key -S 20",
        "try -d key -S 99",
        "try -d hidden",
        "try -d hidden -S 9",
        "try -d unbound",
        "try -d unbound -S 2",
        "try -d key --type luks2",
        "try -d key --type luks1",
        "try -d key --header image",
        "try --volume-key-file volume",
        "try --volume-key-file wrong-volume",
        "try --volume-key-file short-volume",
        "try --volume-key-file long-volume",
        "try --master-key-file absent",
        "try --token-only",
        "try -d key -r -q --allow-discards -t 5",
        "try -d key --perf-no_read_workqueue --perf-no_write_workqueue --perf-same_cpu_crypt --perf-submit_from_crypt_cpus",
    ] {
        let [theirs, ours] = ["cryptsetup", "ublk-crypt"].map(|program| {
            lab.outcome(&format!(
                "set +o pipefail; try() {{ {program} open --test-passphrase image \"$@\"; }}; {way}"
            ))
        });
        assert_eq!(ours.code, theirs.code, "{way}: {ours:?}, but {theirs:?}");
        assert_eq!(ours.stderr.lines().count(), usize::from(ours.code != 0), "{way}: {ours:?}");
        seen.insert(ours.code);
    }
    assert_eq!(seen, [0, 1, 2].into());
    lab.refuses("ublk-crypt open image --test-passphrase -d newline", 2, "ends with a newline");
    lab.refuses("ublk-crypt export image out -d unbound", 2, "no key");
    lab.refuses("ublk-crypt export image out -d unbound -S 2", 1, "does not open the data");
    lab.run("cp key list; ublk-crypt -d list luksOpen image --test-passphrase");
}

#[test]
fn a_keyslot_that_needs_too_much_memory_says_so_and_others_are_tried() {
    let lab = Lab::in_memory();
    lab.run(
        "format image 1M --pbkdf argon2id --pbkdf-force-iterations 4 --pbkdf-memory 262144
         printf light >light; cryptsetup luksAddKey $QUICK -d key image light",
    );
    lab.refuses("ulimit -v 200000; ublk-crypt open image --test-passphrase -d key", 3, "256 MiB");
    lab.run("ulimit -v 200000; ublk-crypt open image --test-passphrase -d light");
    lab.refuses("ulimit -l 0; setpriv --bounding-set -ipc_lock true 2>/dev/null && drop='setpriv --bounding-set -ipc_lock'; ${drop-} ublk-crypt open image --test-passphrase -d light", 3, "ulimit -l");
}

#[test]
fn a_terminal_gets_three_tries_and_no_echo() {
    let lab = Lab::in_memory();
    lab.run("format image 1M");
    for (options, answers, code) in [
        ("", &["no", "correct horse"][..], 0),
        ("", &["no", "no", "no"], 2),
        ("-T 1", &["no"], 2),
        ("-t 1", &[], 1),
    ] {
        let pty = nix::pty::openpty(None, None).unwrap();
        let mut command = lab
            .command(&format!("exec setsid -wc ublk-crypt open image --test-passphrase {options}"));
        let mut child = command
            .stdin(pty.slave.try_clone().unwrap())
            .stderr(pty.slave.try_clone().unwrap())
            .spawn()
            .unwrap();
        let (mut terminal, mut screen) = (File::from(pty.master), Vec::new());
        for answer in answers {
            let start = screen.len();
            while !screen[start..].ends_with(b"Enter passphrase for image: ") {
                screen.push(0);
                terminal.read_exact(screen.last_chunk_mut::<1>().unwrap()).unwrap();
            }
            assert!(!tcgetattr(&pty.slave).unwrap().local_flags.contains(LocalFlags::ECHO));
            terminal.write_all(format!("{answer}\n").as_bytes()).unwrap();
        }
        assert_eq!(child.wait().unwrap().code(), Some(code), "{options} {answers:?}");
        assert!(tcgetattr(&pty.slave).unwrap().local_flags.contains(LocalFlags::ECHO));
    }
}

#[test]
fn a_token_that_cannot_help_leaves_the_passphrase_and_the_header_alone() {
    let lab = Lab::in_memory();
    lab.run(
        r#"format image 1M
        loads_library() { LD_DEBUG=files ublk-crypt open image --test-passphrase "$@" <key 2>said; grep -q libcryptsetup said; }
        add_token() { echo '{"type":"'$1'","keyslots":["0"]}' | cryptsetup token import image; }
        add_token systemd-recovery; fails loads_library
        add_token unheard-of; fails loads_library -d key; fails loads_library --disable-external-tokens
        # libcryptsetup repairs a copy of the metadata that it finds damaged.
        dd if=/dev/zero of=image bs=4k seek=4 count=1 conv=notrunc; cp image before
        loads_library; grep 'token 1 (unheard-of): its plugin is not installed' said
        ublk-crypt open image --test-passphrase <key; cmp image before"#,
    );
    let only = "ublk-crypt open image --test-passphrase --token-only <key 2>&1 | tail -1 >&2";
    lab.refuses(only, 1, "no token opens");
}

#[test]
fn actions_on_a_header_run_cryptsetup() {
    let lab = Lab::in_memory();
    lab.run(
        "truncate -s 20M image; printf other >open; fails ublk-crypt isLuks image
         ublk-crypt --label close $QUICK luksFormat image <key; ublk-crypt isLuks image
         ublk-crypt luksAddKey $QUICK -d key image open; ublk-crypt -qd open luksKillSlot image 0
         ublk-crypt luksDump image | grep 'Label:.*close'
         [ $(ublk-crypt luksUUID image) = $(cryptsetup luksUUID image) ]",
    );
    lab.refuses("ublk-crypt open image --test-passphrase -d key", 2, "no key");
    lab.refuses("ublk-crypt luksDump absent", 4, "absent");
}

#[test]
fn being_installed_as_cryptsetup_makes_no_loop() {
    let lab = Lab::on_disk();
    lab.run(
        r#"format image 1M; uuid=$(cryptsetup luksUUID image); us=$(command -v ublk-crypt)
        mkdir link copy other-copy script; ln -s $us link/cryptsetup; cp $us copy/cryptsetup; cp $us other-copy/cryptsetup
        printf '#!/bin/sh\nexec env -i PATH="$PATH" ublk-crypt "$@"\n' >script/cryptsetup; chmod +x script/cryptsetup
        PATH=$PWD/script:$PWD/link:$PWD/copy:$PWD/other-copy:$PATH
        found=$(timeout 60 cryptsetup luksUUID image); [ $found = $uuid ]"#,
    );
}
