//! vhost-user-blk with libblkio as the client.

use testkit::{Client, DATA_OFFSET, Io, Lab, Model, contains, noise};

use crate::{connect, serve};

#[test]
fn the_client_and_cryptsetup_agree() {
    for (lab, sector) in [(Lab::in_memory(), 512), (Lab::on_disk(), 4096)] {
        let plain = noise(1, 8 << 20);
        lab.write("image", &plain);
        lab.run(&format!("encrypt image header --sector-size {sector}"));
        let path = lab.run("ublk-crypt open image v -d key --header header --vhost-user socket --logical-block-size 512");
        assert_eq!((path.into(), lab.run("stat -c %a socket")), (lab.path("socket"), "600".into()));
        let status = lab.status("v");
        assert!(
            status["size"] == 8 << 20
                && status["sector_size"] == sector
                && status["state"] == "active",
            "{status}"
        );
        // Not every disk takes 512-byte requests with O_DIRECT, so this one is asked.
        let access = lab.run(
            "if [ $(stat -fc %T .) = tmpfs ]; then echo inline
             elif dd if=image of=/dev/null bs=512 skip=1 count=1 iflag=direct; then echo direct
             else echo buffered; fi",
        );
        assert_eq!(status["access"], access);

        let mut client = connect(&lab);
        assert!(client.read(0, plain.len()).unwrap() == plain);
        let mut model = Model::new(&mut client);
        model.during(&mut client, |progress| (0..20).for_each(|_| progress.await_more()));
        lab.refuses("ublk-crypt close v", 5, "in use");
        lab.assert_idle("v");
        drop(client);
        lab.run("ublk-crypt close v; test ! -e socket; test ! -e run/v; decrypt image header");
        assert!(lab.read("image") == model.expected);
    }
}

#[test]
fn concurrent_writes_inside_one_sector_all_survive() {
    let lab = Lab::on_disk();
    serve(&lab, "1M", "--logical-block-size 512");
    assert_eq!(lab.status("v")["sector_size"], 4096);
    let mut client = connect(&lab);
    for round in 0..200 {
        let (data, sector) = (noise(round, 4096), round % 4 * 4096);
        client.memory()[..4096].copy_from_slice(&data);
        (0..4096).step_by(512).for_each(|at| client.start(Io::Write, sector + at as u64, at, 512));
        let mut ended = Vec::new();
        while ended.len() < 8 {
            client.wait(&mut ended).unwrap();
        }
        assert!(client.read(sector, 4096).unwrap() == data);
    }
}

#[test]
fn shorter_requests_pass_one_that_outgrows_the_buffers() {
    const SIZE: usize = 96 << 20;
    const SHORT: usize = 32 << 10;
    let places = [(1 << 20, SIZE - (1 << 20)), (SHORT, (1 << 20) - SHORT), (0, SHORT)];
    for (lab, keeps_order) in [(Lab::in_memory(), true), (Lab::on_disk(), false)] {
        serve(&lab, "96M", "");
        let mut client = Client::connect(&lab.path("socket"), SIZE, false, false).unwrap();
        let data = noise(1, SIZE);
        client.memory().copy_from_slice(&data);
        for io in [Io::Write, Io::Read] {
            // Asleep, the server sees all three at once.
            lab.assert_idle("v");
            places.iter().for_each(|&(at, len)| client.start(io, at as u64, at, len));
            let mut ended = Vec::new();
            while ended.len() < places.len() {
                client.wait(&mut ended).unwrap();
            }
            assert!(ended.iter().all(|&(_, succeeded)| succeeded));
            assert!(ended[2].0 == places[0].0 && (ended[0].0 == 0 || !keeps_order), "{ended:?}");
            assert!(client.memory() == data);
            client.memory().fill(0);
        }
    }
}

#[test]
fn clients_come_and_go_and_change_their_memory() {
    let lab = Lab::in_memory();
    serve(&lab, "1M", "");
    // Only root may list a protected process's descriptors. For others, a leak ends at the limit.
    let is_root = nix::unistd::geteuid().is_root();
    let count = |role| lab.run(&format!("ls /proc/{}/fd", lab.pid("v", role))).lines().count();
    let descriptors = || is_root.then(|| ["keeper", "server"].map(count));
    lab.assert_idle("v");
    let (before, limit) = (descriptors(), 80);
    for role in ["keeper", "server"] {
        lab.run(&format!("prlimit --pid {} --nofile={limit}", lab.pid("v", role)));
    }
    for turn in 0..limit {
        let mut client = connect(&lab);
        assert!(turn == 0 || client.read(0, 4096).unwrap() == noise(turn - 1, 4096));
        client.replace_memory().unwrap();
        assert!(client.write(0, &noise(turn, 4096)));
    }
    testkit::eventually("the clients' descriptors are closed", || {
        (descriptors() == before).then_some(())
    });
    assert_eq!(lab.status("v")["restarts"], 0);
}

#[test]
fn zeros_are_encrypted_and_discards_are_opt_in() {
    let lab = Lab::on_disk();
    serve(&lab, "1M", "");
    let mut client = connect(&lab);
    assert!(client.request(Io::WriteZeroes, 0, 1 << 20) && !client.request(Io::Discard, 0, 4096));
    assert!(client.read(0, 1 << 20).unwrap() == [0; 1 << 20]);
    assert!(!contains(&lab.read("image")[DATA_OFFSET..], &[0; 16]));
    drop(client);

    lab.run(
        "ublk-crypt close v; ublk-crypt open image v -d key --vhost-user socket --allow-discards",
    );
    let before = lab.read("image");
    assert!(connect(&lab).request(Io::Discard, 4096, 8192));
    let hole = DATA_OFFSET + 4096;
    assert!(lab.read("image") == [&before[..hole], &[0; 8192], &before[hole + 8192..]].concat());

    lab.run("ublk-crypt close v; ublk-crypt open image v -d key --vhost-user socket --readonly");
    assert!(Client::connect(&lab.path("socket"), 4096, false, false).is_err());
    assert_eq!(
        Client::connect(&lab.path("socket"), 4096, true, true).unwrap().read(0, 4096).unwrap(),
        [0; 4096]
    );
}

#[test]
fn an_ordinary_user_needs_only_the_default_limits() {
    let lab = Lab::in_memory();
    let root = nix::unistd::geteuid().is_root();
    let user = if root { "setpriv --reuid 65534 --regid 65534 --clear-groups" } else { "" };
    lab.run(r#"format image 8M --pbkdf argon2id --pbkdf-force-iterations 4 --pbkdf-memory 65536; cp "$(type -P ublk-crypt)" .; chmod -R a+rwX ."#);
    let run = |command: &str| {
        lab.run(&format!("ulimit -l 8192; ulimit -Sn 1024; {user} ./ublk-crypt {command}"))
    };
    run("open image v -d key --vhost-user socket");
    let mut client = connect(&lab);
    Model::new(&mut client).during(&mut client, |_| {
        lab.kill("v", "server");
        for command in ["refresh v", "suspend v", "resume v -d key"] {
            run(command);
        }
    });
    drop(client);
    run("close v");
    run("export image out -d key");
    run("import -q out image -d key");
}

#[test]
fn names_stores_and_sockets_are_not_taken_twice() {
    let lab = Lab::in_memory();
    let group = nix::unistd::getegid();
    serve(&lab, "1M", &format!("--socket-group {group} --socket-owner {}", nix::unistd::geteuid()));
    assert_eq!(lab.run("stat -c '%a %g' socket; stat -c %a run/v"), format!("660 {group}\n700"));
    lab.run("format other 1M; ln image alias");
    lab.refuses("ublk-crypt open alias w -d key --vhost-user socket2", 5, "in use");
    lab.refuses("ublk-crypt open other v -d key --vhost-user socket2", 5, "open already");
    lab.refuses("ublk-crypt open other w -d key --vhost-user socket", 5, "exists already");
    lab.refuses("ublk-crypt open other w -d key --vhost-user key", 5, "exists already");
    lab.refuses("ublk-crypt open other w -d key --vhost-user absent/socket", 1, "cannot listen");
    lab.refuses("ublk-crypt close w", 4, "not open");
    assert!(
        lab.outcome("qemu-img convert --object secret,id=k,file=key -n -f raw -O raw other image")
            .stderr
            .contains("lock")
    );
    assert_eq!(lab.run("ls run; cat key"), "v\ncorrect horse");
    assert!(connect(&lab).write(0, &[1; 4096]));
}

#[test]
fn stats_count_what_the_client_did() {
    let lab = Lab::in_memory();
    serve(&lab, "1M", "");
    let mut client = connect(&lab);
    assert!(client.write(0, &[1; 8192]) && client.request(Io::Flush, 0, 0));
    (0..3).for_each(|_| drop(client.read(0, 4096).unwrap()));
    assert!(client.read(1 << 20, 4096).is_none());
    let stats = lab.json("ublk-crypt stats v --json");
    let figures = [
        "/read/requests",
        "/read/bytes",
        "/read/errors",
        "/write/bytes",
        "/flush/requests",
        "/restarts",
    ];
    assert_eq!(
        figures.map(|figure| stats.pointer(figure).unwrap().as_u64().unwrap()),
        [4, 12288, 1, 8192, 1, 0]
    );
    assert!(stats["read"]["latency_ns"]["p99"].as_u64() > Some(0));
    let text = lab.run("ublk-crypt stats --prometheus");
    assert!(
        text.contains("ublk_crypt_bytes_total{volume=\"v\",operation=\"write\"} 8192\n"),
        "{text}"
    );
    let intervals = lab.outcome("ublk-crypt stats --json --interval 0.05 | head -2").stdout;
    let requests = intervals.lines().map(|line| {
        serde_json::from_str::<serde_json::Value>(line).unwrap()[0]["requests"].clone()
    });
    assert_eq!(requests.collect::<Vec<_>>(), [6, 0]);
}

#[test]
fn cryptsetup_can_change_keys_and_uuid_but_not_move_data() {
    let lab = Lab::in_memory();
    serve(&lab, "8M", "");
    let mut client = connect(&lab);
    let mut model = Model::new(&mut client);
    model.during(&mut client, |_| {
        lab.run(
            "printf new >new; timeout 20 cryptsetup luksAddKey $QUICK -d key image new; cryptsetup luksKillSlot -q -d key image 1
             cryptsetup luksDump image; cryptsetup luksHeaderBackup image --header-backup-file backup
             uuid=$(cat /proc/sys/kernel/random/uuid); cryptsetup luksUUID -q --uuid $uuid image
             await sh -c \"ublk-crypt status v --json | grep $uuid\"",
        );
    });
    let reencrypt = lab
        .outcome("timeout 20 cryptsetup reencrypt $QUICK -d key --force-offline-reencrypt image");
    if nix::unistd::geteuid().is_root() {
        assert!(
            reencrypt.code == 5 && reencrypt.stderr.contains("already running"),
            "{reencrypt:?}"
        );
        testkit::eventually("status says what happened", || {
            lab.status("v")["reason"].as_str()?.contains("has moved no data").then_some(())
        });
        model.during(&mut client, |_| {
            drop(lab.run("ublk-crypt suspend v; ublk-crypt resume v -d key"))
        });
        drop(client);
        lab.kill("v", "keeper");
        lab.await_state("v", "dead");
        let open = "ublk-crypt open image v -d key --vhost-user socket";
        lab.refuses(open, 0, "--resume-only");
        lab.run(&format!("ublk-crypt close v; {open}"));
        client = connect(&lab);
        model.during(&mut client, |_| ());
    } else {
        // Without root, cryptsetup gets no lock either.
        assert!(reencrypt.code == 1 && reencrypt.stderr.contains("lock"), "{reencrypt:?}");
    }
    assert_eq!(lab.status("v")["state"], "active");
    drop(client);
    lab.run(
        "ublk-crypt close v; [ $(id -u) != 0 ] || cryptsetup reencrypt -q -d key --resume-only --force-offline-reencrypt image
         ublk-crypt export image out -d key",
    );
    assert!(lab.read("out") == model.expected);
}
