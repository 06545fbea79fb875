//! `snapshot`.

use std::collections::BTreeSet;
use std::fs::File;
use std::process::Child;
use std::sync::atomic::Ordering::SeqCst;

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use testkit::{DATA_OFFSET, Io, Lab, Model, assert_snapshots_are_instants, eventually, noise};
use ublk_crypt::volume::Shared;

use crate::{connect, serve};

#[test]
fn each_snapshot_under_a_writer_is_one_instant_of_the_disk() {
    for lab in [Lab::on_disk(), Lab::in_memory()] {
        lab.run(
            "format image 64M; head -c 64M /dev/zero | ublk-crypt import -q - image -d key
             ublk-crypt open image v -d key --vhost-user socket",
        );
        let mut client = connect(&lab);
        assert_snapshots_are_instants(
            64 << 20,
            |offset, data| assert!(client.write(offset, data)),
            6,
            || _ = lab.run("rm -f copy; ublk-crypt snapshot v copy"),
            || {
                lab.run("cryptsetup open --test-passphrase copy -d key; ublk-crypt export copy plain -d key");
                lab.read("plain")
            },
        );
        assert_eq!(lab.run("stat -c %a copy"), "600");
    }
}

#[test]
fn a_snapshot_keeps_holes_and_copies_a_detached_header() {
    let lab = Lab::on_disk();
    lab.run(
        "truncate -s 1T image; cryptsetup luksFormat $QUICK -d key image --header header
         ublk-crypt open image v -d key --header header --vhost-user socket",
    );
    let (mut client, data) = (connect(&lab), noise(1, 8192));
    assert!(client.write(4096, &data) && client.write((1 << 40) - 8192, &data));
    lab.refuses("ublk-crypt snapshot v bare", 0, "--header copies that too");
    lab.run(
        "ublk-crypt snapshot v copy --header header-copy; [ $(du -k copy | cut -f1) -lt 100 ]
         ublk-crypt close --force v; rm header; ublk-crypt open copy v -d key --header header-copy --vhost-user socket",
    );
    let mut client = connect(&lab);
    assert!(
        client.read(4096, 8192).unwrap() == data
            && client.read((1 << 40) - 8192, 8192).unwrap() == data
    );
}

#[test]
fn a_snapshot_overwrites_nothing_and_says_why_it_is_refused() {
    let lab = Lab::in_memory();
    serve(&lab, "1M", "");
    lab.run("cp image before; ln -s nowhere link");
    for (arguments, code, cause) in [
        ("v image", 5, "exists already"),
        ("v link", 5, "exists already"),
        ("v absent/copy", 1, "cannot create"),
        ("v copy --header header", 1, "not detached"),
        ("w copy", 4, "not open"),
    ] {
        lab.refuses(&format!("ublk-crypt snapshot {arguments}"), code, cause);
    }
    lab.refuses("ublk-crypt suspend v; ublk-crypt snapshot v copy", 5, "suspended");
    lab.run("cmp image before; test ! -e copy");
}

/// Stops the command when it has copied a part, as a stalled destination would.
const STALLED: &str = "rm -f trace
    strace -D -o trace -e inject=sync_file_range:signal=STOP:when=1 ublk-crypt snapshot v out/copy 2>said &
    trap 'kill -9 $! 2>/dev/null || true' EXIT; await grep 'stopped by' trace";

/// A snapshot of `v` to `out/copy`, which goes on once the file `go-on` exists.
pub fn held_halfway(lab: &Lab) -> Child {
    let script = format!(
        "mkdir -p out; {STALLED}; touch stalled; await test -e go-on; kill -CONT $!; wait $!"
    );
    let command = lab.command(&script).spawn().unwrap();
    eventually("the snapshot has begun", || lab.path("stalled").exists().then_some(()));
    command
}

#[test]
fn whatever_befalls_a_snapshot_leaves_no_file_and_spares_the_client() {
    let lab = Lab::on_disk();
    serve(&lab, "32M", "--allow-discards");
    let mut client = connect(&lab);
    let mut model = Model::new(&mut client);
    model.during(&mut client, |progress| {
        for (upset, cause) in [
            ("kill -9 $!", ""),
            // Another can begin once the server has given the first one up.
            ("await ublk-crypt snapshot v second; kill -CONT $!", "kept its clients waiting"),
            ("ublk-crypt refresh v; kill -CONT $!", "server ended"),
            ("kill -9 $(ublk-crypt status v | sed -n 's/server pid: *//p'); await ublk-crypt snapshot v third; kill -CONT $!", "server ended"),
        ] {
            lab.run(&format!("mkdir -p out; {STALLED}; {upset}; fails wait $!; [ -z \"$(ls -A out)\" ]"));
            assert!(lab.run("cat said").contains(cause), "{upset}: {}", lab.run("cat said"));
            progress.await_more();
        }
        lab.refuses("trap '' XFSZ; ulimit -f 4096; ublk-crypt snapshot v out/copy", 1, "cannot write the snapshot");
    });

    // A discard behind the copy is followed too.
    let mut command = held_halfway(&lab);
    assert!(client.request(Io::Discard, 4096, 8192));
    lab.refuses("ublk-crypt snapshot v fourth", 5, "under way");
    lab.write("go-on", "");
    assert!(command.wait().unwrap().success());
    lab.run("cmp image out/copy");
}

/// How far the copy has got in the store, from the state that it shares with the server.
fn cursor(lab: &Lab) -> u64 {
    let counters = File::options().read(true).write(true).open(lab.path("run/v/counters"));
    Shared::map(&counters.unwrap()).unwrap().copied_up_to.load(SeqCst)
}

#[test]
fn changes_across_the_cursor_never_hide_later_writes() {
    const SIZE: u64 = 6 << 20;
    for lab in [Lab::on_disk(), Lab::in_memory()] {
        serve(&lab, "6M", "--allow-discards");
        let mut client = connect(&lab);
        assert!(client.write(0, &noise(0, SIZE as usize)));
        for discards in [false, true] {
            // The command stops before and after each move of its cursor.
            let script = "rm -f copy; exec strace -D -o trace -e trace=lseek \
                -e inject=lseek:signal=STOP:when=1+ ublk-crypt snapshot v copy";
            lab.write("trace", "");
            let mut command = lab.command(script).spawn().unwrap();
            let mut aimed_at = BTreeSet::new();
            for stop in 1.. {
                let stops =
                    || String::from_utf8(lab.read("trace")).unwrap().matches("stopped by").count();
                let ended = eventually("the command stops or ends", || {
                    command.try_wait().unwrap().map(Some).or((stops() == stop).then_some(None))
                });
                if let Some(status) = ended {
                    assert!(status.success());
                    break;
                }
                let cursor = cursor(&lab).saturating_sub(DATA_OFFSET as u64);
                if (1..SIZE).contains(&cursor) {
                    assert!(match discards {
                        true => client.request(Io::Discard, cursor - 4096, 8192),
                        false => client.write(cursor - 4096, &noise(stop as u64, 8192)),
                    });
                    assert!(client.write(cursor, &noise(1000 + stop as u64, 4096)));
                    aimed_at.insert(cursor);
                }
                kill(Pid::from_raw(command.id() as i32), Signal::SIGCONT).unwrap();
            }
            assert!(aimed_at.len() >= 5, "{aimed_at:?}");
            lab.run("cmp image copy");
        }
    }
}

#[test]
fn a_dash_is_refused_and_makes_no_file() {
    let lab = Lab::in_memory();
    serve(&lab, "1M", "");
    lab.refuses("ublk-crypt snapshot v - | cat >copy", 1, "cannot be standard input or output");
    lab.run("test ! -e ./-; ublk-crypt snapshot v ./-; cmp image ./-");
}
