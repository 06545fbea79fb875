//! Commands on an open volume, when they overlap or the files under it have changed.

use testkit::{Lab, Model, eventually, noise};

use crate::{connect, serve};

fn await_reason(lab: &Lab, cause: &str) -> String {
    eventually(&format!("the reason has {cause:?}"), || {
        lab.status("v")["reason"].as_str().filter(|it| it.contains(cause)).map(str::to_owned)
    })
}

#[test]
fn overlapping_commands_take_turns() {
    let lab = Lab::in_memory();
    serve(&lab, "16M", "");
    let mut client = connect(&lab);
    Model::new(&mut client).during(&mut client, |_| {
        lab.run(
            "repeat() { for _ in $(seq 15); do \"$@\"; done; }
             pause() { ublk-crypt suspend v; ublk-crypt resume v -d key; }
             for command in 'ublk-crypt refresh v' 'ublk-crypt refresh v' 'ublk-crypt resize v -d key' pause; do
                 repeat $command & jobs+=($!)
             done
             for job in ${jobs[@]}; do wait $job; done",
        );
    });
    assert_eq!(lab.status("v")["restarts"], 0);
}

#[test]
fn a_refresh_whose_server_cannot_start_leaves_the_old_one_serving() {
    let lab = Lab::in_memory();
    serve(&lab, "16M", "");
    let (keeper, server) = (lab.pid("v", "keeper"), lab.pid("v", "server"));
    let mut client = connect(&lab);
    Model::new(&mut client).during(&mut client, |_| {
        // Enough for a keeper, but not for a server's buffers.
        lab.run(&format!("prlimit --pid {keeper} --as=30000000:"));
        assert_ne!(lab.outcome("ublk-crypt refresh v --poll 9").code, 0);
        let status = lab.status("v");
        assert!(
            status["server_pid"] == server
                && status["poll"].is_null()
                && status["reason"].is_null(),
            "{status}"
        );
    });
    // The new keeper can still give it orders.
    client.replace_memory().unwrap();
    assert!(client.write(0, &[1; 4096]) && lab.pid("v", "server") == server);

    Model::new(&mut client).during(&mut client, |_| {
        lab.kill("v", "server");
        await_reason(&lab, "I/O waits for a server");
        lab.run(&format!("sleep 2; prlimit --pid {keeper} --as=unlimited:"));
    });
    assert!(lab.await_state("v", "active")["reason"].is_null());
}

#[test]
fn a_deleted_store_is_not_closed_before_it_can_be_saved() {
    for removal in ["rm image", "cp image other; mv other image"] {
        let lab = Lab::in_memory();
        serve(&lab, "1M", "");
        lab.run(removal);
        assert!(connect(&lab).write(0, &noise(1, 4096)));
        lab.refuses("ublk-crypt close v", 5, "deleted or replaced");
        let reason = await_reason(&lab, "deleted or replaced");
        lab.run("ublk-crypt suspend v; ublk-crypt resume v -d key; ublk-crypt suspend v");
        // Only root may look into the keeper.
        if nix::unistd::geteuid().is_root() {
            let source = reason.rsplit(' ').next().unwrap();
            lab.run(&format!("cp {source} saved; ublk-crypt export saved out -d key"));
            assert!(lab.read("out")[..4096] == noise(1, 4096));
        }
        lab.run("ublk-crypt close --force v");
    }
}

#[test]
fn a_renamed_store_is_followed() {
    let lab = Lab::in_memory();
    serve(&lab, "1M", "");
    lab.run("ublk-crypt suspend v; mv image moved; format image 1M; ublk-crypt resume v -d key");
    eventually("status has the new name", || {
        (lab.status("v")["device"] == lab.path("moved").to_str().unwrap()).then_some(())
    });
    assert!(lab.status("v")["reason"].is_null());
    lab.run("ublk-crypt close v");
}

#[test]
fn closing_without_a_keeper_flushes_or_says_that_it_could_not() {
    let lab = Lab::on_disk();
    serve(&lab, "1M", "");
    lab.kill("v", "keeper");
    lab.await_state("v", "dead");
    // Someone else's claim does not stand in the way of a flush.
    lab.run(
        "mkfifo gate; ublk-crypt export image - -d gate >/dev/null & exec 3>gate
         strace -fy -e trace=fdatasync -o calls ublk-crypt close v; grep 'image>) *= 0' calls; cat key >&3; exec 3>&-; wait $!
         ublk-crypt open image v -d key --vhost-user socket",
    );
    lab.kill("v", "keeper");
    lab.await_state("v", "dead");
    lab.refuses("mv image moved; ublk-crypt close v", 1, "could not be flushed");
    lab.run("test ! -e run/v");
}

#[test]
fn a_limit_on_file_sizes_is_lifted_or_refused_or_fails_only_its_write() {
    let lab = Lab::on_disk();
    let open = "ublk-crypt open image v -d key --vhost-user socket";
    lab.refuses(&format!("format image 4M; ulimit -f 4096; {open}"), 1, "ulimit -f");
    lab.run(&format!("ulimit -Sf 1; {open}"));
    let mut client = connect(&lab);
    assert!(client.write(3 << 20, &[1; 4096]));
    lab.run(&format!("prlimit --pid {} --fsize=4194304", lab.pid("v", "server")));
    assert!(!client.write(3 << 20, &[2; 4096]));
    let status = lab.status("v");
    assert!(
        status["reason"].as_str().unwrap().contains("EFBIG") && status["restarts"] == 0,
        "{status}"
    );
    assert!(client.write(0, &[1; 4096]));
}

#[test]
fn a_deferred_close_waits_for_the_client_and_can_be_called_off() {
    let lab = Lab::in_memory();
    serve(&lab, "1M", "");
    let client = connect(&lab);
    lab.run("ublk-crypt close v --deferred; ublk-crypt close v --cancel-deferred");
    drop(client);
    lab.run("sleep 1; ublk-crypt status v");
    let mut client = connect(&lab);
    lab.run("ublk-crypt close v --deferred; ublk-crypt refresh v; sleep 0.5");
    assert!(lab.status("v")["deferred_close"] == true && client.write(0, &[1; 4096]));
    drop(client);
    lab.run(
        "await test ! -e run/v
         ublk-crypt open image v -d key --vhost-user socket; ublk-crypt close v --deferred; test ! -e run/v",
    );
}

#[test]
fn status_reads_as_cryptsetups_does() {
    let lab = Lab::in_memory();
    serve(&lab, "1M", "");
    let field = |name: &str| {
        lab.run(&format!("ublk-crypt status v | awk '$1 == \"{name}:\" {{ print $2, $3 }}'"))
    };
    assert_eq!(
        lab.run("ublk-crypt status v | sed -n 1p"),
        format!("{} is active.", lab.path("socket").display())
    );
    assert_eq!(
        ["size", "offset", "keysize", "mode"].map(field),
        ["2048 sectors", "4096 sectors", "512 bits", "read/write"]
    );
    let absent = lab.outcome("ublk-crypt status w");
    assert!(absent.code == 4 && absent.stdout == "/dev/ublk-crypt/w is inactive.\n", "{absent:?}");
}

#[test]
fn short_tweaks_are_served_up_to_two_tebibytes_and_no_further() {
    let lab = Lab::on_disk();
    lab.write("image", noise(1, 1 << 20));
    lab.run(
        "cp image plain; encrypt image header --cipher aes-xts-plain
         ublk-crypt export image - --header header -d key | cmp - plain
         ublk-crypt open image v -d key --header header --vhost-user socket; truncate -s 2T image; ublk-crypt resize v",
    );
    assert_eq!(lab.status("v")["cipher"], "aes-xts-plain");
    lab.refuses("truncate -s +4k image; ublk-crypt resize v", 1, "2 TiB");
    assert_eq!(lab.status("v")["size"], 2u64 << 40);
    lab.refuses(
        "ublk-crypt close v; ublk-crypt open image v -d key --header header --vhost-user socket",
        1,
        "2 TiB",
    );
}
