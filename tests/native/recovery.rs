//! Crashes, upgrades and failing stores, as a vhost-user client sees them. It never reconnects.

use std::time::Duration;

use testkit::{DATA_OFFSET, Io, Lab, Model, eventually, noise};

use crate::{connect, serve};

#[test]
fn a_hundred_kills_lose_nothing() {
    for lab in [Lab::on_disk(), Lab::in_memory()] {
        serve(&lab, "16M", "");
        let mut client = connect(&lab);
        Model::new(&mut client).during(&mut client, |progress| {
            let mut random = fastrand::Rng::with_seed(9);
            for _ in 0..100 {
                std::thread::sleep(Duration::from_micros(random.u64(..10_000)));
                lab.kill("v", "server");
                progress.await_more();
            }
        });
        assert_eq!(lab.status("v")["restarts"], 100);
    }
}

#[test]
fn refresh_moves_to_a_new_program_and_options_under_load() {
    let lab = Lab::on_disk();
    lab.run(r#"cp "$(type -P ublk-crypt)" old; cp old new; format image 16M; ./old open image v -d key --vhost-user socket; rm old"#);
    let mut client = connect(&lab);
    Model::new(&mut client).during(&mut client, |progress| {
        // The keeper's own program is used after a crash, though its file is gone.
        lab.kill("v", "server");
        for options in [
            "--engine portable",
            "--poll 0 --queue-depth 3",
            "--cpus $(taskset -cp $$ | grep -o '[0-9]*$')",
            "",
        ] {
            let server = lab.pid("v", "server");
            lab.run(&format!("./new refresh v {options}"));
            assert_ne!(lab.pid("v", "server"), server);
            progress.await_more();
        }
        lab.refuses("ublk-crypt refresh v --queues 2", 1, "--queues cannot change");
    });
    let status = lab.status("v");
    assert!(
        status["engine"] == "portable" && status["poll"] == 0 && status["restarts"] == 1,
        "{status}"
    );
    if nix::unistd::geteuid().is_root() {
        assert_eq!(
            lab.run(&format!("readlink /proc/{}/exe", status["keeper_pid"])),
            lab.path("new").to_str().unwrap()
        );
    }
    client.replace_memory().unwrap();
    assert!(client.write(0, &[1; 4096]));
}

#[test]
fn suspend_holds_requests_until_the_right_key_is_given() {
    let lab = Lab::on_disk();
    serve(&lab, "16M", "");
    let mut client = connect(&lab);
    Model::new(&mut client).during(&mut client, |progress| {
        lab.run("ublk-crypt suspend v; format other 1M; sleep 0.2");
        let held = progress.completed();
        assert!(lab.await_state("v", "suspended")["server_pid"].is_null());
        lab.refuses("echo wrong | ublk-crypt resume v", 2, "no key");
        lab.refuses("ublk-crypt resume v -d key --header other", 4, "not the header");
        lab.run("ublk-crypt refresh v");
        assert_eq!(progress.completed(), held);
        lab.run("ublk-crypt resume v -d key");
    });
    lab.run("ublk-crypt suspend v; ublk-crypt close --force v; test ! -e socket");
}

#[test]
fn serving_goes_on_without_the_keeper_and_open_resumes_after_both() {
    let lab = Lab::on_disk();
    serve(&lab, "16M", "");
    let mut client = connect(&lab);
    let mut model = Model::new(&mut client);
    model.during(&mut client, |_| lab.kill("v", "keeper"));
    lab.await_state("v", "unsupervised");
    lab.refuses("ublk-crypt export image out -d key", 5, "in use");
    lab.refuses("ublk-crypt close v", 5, "has a client");
    lab.kill("v", "server");
    lab.await_state("v", "dead");

    lab.run("format other 16M");
    lab.refuses("ublk-crypt open other v -d key --vhost-user socket", 5, "another volume");
    lab.refuses("ublk-crypt open image w -d key --vhost-user socket2", 5, "in use by v");
    lab.refuses("ublk-crypt import -q key image -d key", 5, "in use by v");
    lab.run("ublk-crypt open image v -d key --vhost-user socket --socket-mode 0640; [ $(stat -c %a socket) = 640 ]");
    assert!(connect(&lab).read(0, 1 << 20).unwrap() == model.expected[..1 << 20]);
    lab.kill("v", "keeper");
    lab.await_state("v", "dead");
    lab.run("ublk-crypt close v; test ! -e socket; test ! -e run/v");
}

#[test]
fn only_a_server_that_keeps_crashing_ends_in_failed_requests() {
    let lab = Lab::in_memory();
    serve(&lab, "1M", "");
    let mut client = connect(&lab);
    // As the OOM killer might.
    (0..20).for_each(|_| lab.kill("v", "server"));
    assert!(client.write(0, &[1; 4096]));
    let crashes = (0..50).take_while(|_| lab.status("v")["state"] != "failed").map(|_| {
        lab.crash("v", "server");
        lab.pid("v", "server");
    });
    assert!(crashes.count() < 50);
    assert!(lab.status("v")["reason"].as_str().unwrap().contains("times in a row"));
    assert!(client.read(0, 4096).is_none() && !client.write(0, &[1; 4096]));
    lab.refuses("ublk-crypt refresh v", 1, "has failed");
    drop(client);
    lab.run("ublk-crypt close v");
}

#[test]
fn formatting_over_a_served_file_stops_its_io() {
    for (header, damage) in [
        ("", "cryptsetup luksFormat $QUICK -d key image"),
        ("", "mkfs.ext4 -qF image"),
        ("--header header", "cryptsetup luksFormat $QUICK -d key image --header header"),
        ("--header header", "cryptsetup luksFormat $QUICK -d key image"),
        (
            "--header header",
            "cryptsetup reencrypt $QUICK -d key --disable-locks --init-only --force-offline-reencrypt --header header image; cryptsetup luksFormat $QUICK -d key image --header header",
        ),
    ] {
        let lab = Lab::in_memory();
        lab.run(&format!("truncate -s 20M image; cryptsetup luksFormat $QUICK -d key image {header}; ublk-crypt open image v -d key --vhost-user socket {header}"));
        let mut client = connect(&lab);
        assert!(client.write(0, &[1; 4096]));
        lab.run(damage);
        assert!(lab.await_state("v", "failed")["reason"].is_string(), "{damage}");
        let before = lab.read("image");
        assert!(
            !client.write(0, &[2; 4096])
                && client.read(0, 4096).is_none()
                && lab.read("image") == before
        );
    }
}

#[test]
fn a_store_that_ends_early_gives_errors_and_no_stale_data() {
    for lab in [Lab::on_disk(), Lab::in_memory()] {
        serve(&lab, "2M", "");
        let mut client = connect(&lab);
        let data = noise(1, 2 << 20);
        assert!(client.write(0, &data));
        // While this is open, the keeper has not been told, and the queue must notice by itself.
        let image = std::fs::File::options().write(true).open(lab.path("image")).unwrap();
        image.set_len(DATA_OFFSET as u64 + (1 << 20) + 512).unwrap();
        assert!(client.read(1 << 20, 4096).is_none() && client.read(0, 2 << 20).is_none());
        drop(image);
        eventually("status says why", || {
            lab.status("v")["reason"].as_str()?.contains("shrunk").then_some(())
        });
        assert!(!client.write(3 << 19, &[1; 4096]));
        assert!(client.read(0, 1 << 20).unwrap() == data[..1 << 20]);
        drop(client);
        lab.run("ublk-crypt close v");
    }
}

#[test]
fn resize_grows_a_live_volume() {
    let lab = Lab::on_disk();
    serve(&lab, "1M", "");
    let mut client = connect(&lab);
    assert!(!client.write(1 << 20, &[1; 4096]));
    lab.refuses("truncate -s +512 image; ublk-crypt resize v", 1, "512 stray bytes");
    lab.refuses("truncate -s 4M image; ublk-crypt resize v", 0, "next connects");
    assert!(client.capacity() == 2 << 20 && lab.status("v")["size"] == 2 << 20);
    assert!(client.write(1 << 20, &[1; 4096]) && client.request(Io::Flush, 0, 0));
}

#[test]
fn sigterm_waits_for_the_client() {
    let lab = Lab::on_disk();
    lab.run("format image 16M");
    let mut keeper = lab
        .command("exec ublk-crypt open image v -d key --vhost-user socket --foreground >path")
        .spawn()
        .unwrap();
    eventually("the path is printed", || {
        std::fs::read(lab.path("path")).ok().filter(|path| path.ends_with(b"socket\n"))
    });
    let mut client = connect(&lab);
    Model::new(&mut client).during(&mut client, |_| {
        drop(lab.run(&format!("kill {} {}; sleep 1", keeper.id(), lab.pid("v", "server"))))
    });
    drop(client);
    assert!(keeper.wait().unwrap().success());
    lab.run("test ! -e socket; test ! -e run/v");
}

#[test]
fn many_volumes_and_many_cycles_leak_nothing() {
    let lab = Lab::in_memory();
    let pids = lab.run(
        r#"format image 1M; pids() { ublk-crypt status --json | grep -oP '_pid":\K\d+'; }
        for cycle in $(seq 200); do ublk-crypt open image v -d key --vhost-user socket >/dev/null; pids; ublk-crypt close v; done
        for n in $(seq 32); do cp image image$n; ublk-crypt open image$n v$n -d key --vhost-user socket$n >/dev/null & done; wait; pids
        for n in $(seq 32); do ublk-crypt close v$n & done; wait"#,
    );
    assert_eq!(pids.lines().count(), 2 * 232);
    let running = |pid: &&str| {
        std::fs::read(format!("/proc/{pid}/cmdline"))
            .is_ok_and(|line| testkit::contains(&line, b"ublk-crypt\0"))
    };
    assert_eq!(pids.lines().find(running), None);
    assert_eq!(lab.run("ls -A run; find . -type s"), "");
}

#[test]
fn resume_never_gives_one_volume_the_key_of_another() {
    let lab = Lab::in_memory();
    serve(&lab, "1M", "");
    // Opening the pipe to write returns once `resume` has read the header and wants the key.
    let swap = "format other 1M; ublk-crypt suspend v; mkfifo typed; ublk-crypt resume v -d typed & exec 3>typed
        ublk-crypt close v; ublk-crypt open other v -d key --vhost-user socket; ublk-crypt suspend v; cat key >&3; exec 3>&-; wait $!";
    lab.refuses(swap, 4, "another volume");
}

#[test]
fn a_stale_header_inside_a_detached_volume_is_only_data() {
    let lab = Lab::in_memory();
    lab.run("format image 1M; cryptsetup luksFormat $QUICK -d key image --header header");
    lab.refuses("ublk-crypt import -q key image -d key --header header", 1, "own LUKS header");
    lab.run("ublk-crypt open image v -d key --header header --vhost-user socket");
    assert!(connect(&lab).write(0, &noise(1, 1 << 20)));
    lab.run("ublk-crypt refresh v");
    assert_eq!(lab.status("v")["state"], "active");
}

#[test]
fn a_refresh_that_fails_at_any_step_keeps_the_key() {
    let lab = Lab::in_memory();
    serve(&lab, "1M", "");
    let data = noise(1, 4096);
    assert!(connect(&lab).write(0, &data));
    let keeper = lab.pid("v", "keeper");
    lab.run(r#"cp "$(type -P ublk-crypt)" new"#);
    // The new program cannot be run, and each limit on descriptors makes another step fail too.
    for limit in 12..32 {
        lab.run(&format!(
            "chmod +x new; kill -STOP {keeper}; prlimit --pid {keeper} --nofile={limit}:
             ./new refresh v & until grep -qx new /proc/$!/comm; do :; done
             chmod -x new; kill -CONT {keeper}; sleep 0.05; prlimit --pid {keeper} --nofile=1024:; fails wait $!"
        ));
        lab.kill("v", "server");
        assert!(connect(&lab).read(0, 4096).unwrap() == data, "with {limit} descriptors");
    }
}
