//! The volume plugin, with real dockerd and Podman.

use std::io::{Read, Write};
use std::os::unix::net::UnixStream;

use serde_json::{Value, json};
use testkit::Lab;

use crate::virtual_machine::SHARED;
use crate::{admin, as_admin, boot, boot_number, install_package, lab, restart};

const VOLUMES: &str = "/var/lib/ublk-crypt/volumes";
const RUN: &str = "docker run --rm --network none";
const LOCKED: &str =
    "await sh -c '[ -z \"$(ls /sys/class/ublk-char)\" ]'; await fails pgrep -f 'ublk-crypt [ks]e'";

#[test]
fn engines_use_encrypted_volumes_and_a_fresh_guest_opens_one() {
    let host = Lab::on_disk();
    let folder = host.path("").into_os_string();
    boot(&["--systemd".as_ref(), "--share".as_ref(), &*folder], &["containers::inside_engines"]);
    boot(
        &["--kernel".as_ref(), "stable".as_ref(), "--share".as_ref(), &*folder],
        &["containers::inside_protocol"],
    );
}

#[test]
#[ignore = "runs in the guest"]
fn inside_engines() {
    let lab = lab();
    match boot_number() {
        0 => {
            set_up(&lab);
            data_is_locked_between_containers(&lab);
            containers_share_a_volume(&lab);
            mistakes_are_explained(&lab);
            podman_and_raw_devices(&lab);
            a_database_outlives_the_plugin_and_the_server(&lab);
            admin(
                &lab,
                "docker run -d --name always --restart always --network none --stop-timeout 1 -v db:/v tiny sh -c 'echo boot >>/v/boots; sync; exec sleep 9999'",
            );
            admin(&lab, "await docker exec always test -s /v/boots");
            restart("systemctl reboot")
        }
        1 => {
            admin(
                &lab,
                "await sh -c '[ $(docker exec always wc -l /v/boots | cut -c1) = 2 ]'; docker exec always sync; sync",
            );
            restart("echo b >/proc/sysrq-trigger")
        }
        _ => {
            admin(
                &lab,
                "await sh -c '[ $(docker exec always wc -l /v/boots | cut -c1) = 3 ]'; docker rm -f always",
            );
            admin(&lab, &format!("{LOCKED}; {SHARED}; cp {VOLUMES}/db/volume.luks $shared"));
        }
    }
}

fn set_up(lab: &Lab) {
    admin(
        lab,
        r#"mkdir -p /etc/docker /etc/containers/containers.conf.d /etc/systemd/system/ublk-crypt-plugin.service.d
        echo '{"bridge": "none", "iptables": false, "ip6tables": false}' >/etc/docker/daemon.json
        # Emulation is slow.
        printf '[engine]\nvolume_plugin_timeout = 120\n' >/etc/containers/containers.conf.d/slow.conf
        printf '[Service]\nEnvironment="OPTIONS=--kdf-memory 1"\n' >/etc/systemd/system/ublk-crypt-plugin.service.d/slow.conf"#,
    );
    install_package(lab);
    admin(
        lab,
        "cp key /etc/ublk-crypt/keys/prod; systemctl enable --now docker
         mkdir -p tiny/bin; cp /usr/bin/busybox tiny/bin; chroot tiny /bin/busybox --install -s /bin
         cp -L --parents /usr/bin/sqlite3 $(ldd /usr/bin/sqlite3 | grep -o '/[^ ]*') tiny
         tar -C tiny -cf tiny.tar .; docker import tiny.tar tiny",
    );
}

fn data_is_locked_between_containers(lab: &Lab) {
    admin(
        lab,
        &format!(
            "docker volume create -d ublk-crypt -o size=32M -o key=prod -o uid=70 -o mode=0750 db
             [ $(du -m {VOLUMES}/db/volume.luks | cut -f1) -ge 48 ]
             {RUN} -u 70 -v db:/v tiny sh -c '[ -z \"$(ls -A /v)\" ] && echo a known plaintext >/v/file'
             {LOCKED}; fails grep -q 'a known plaintext' {VOLUMES}/db/volume.luks
             {RUN} -v db:/v tiny grep known /v/file
             cryptsetup open {VOLUMES}/db/volume.luks dm -d key; mount /dev/mapper/dm mnt; grep known mnt/_data/file; umount mnt; cryptsetup close dm"
        ),
    );
}

fn containers_share_a_volume(lab: &Lab) {
    lab.write(
        "compose.yaml",
        "services:
          app: {image: tiny, network_mode: none, command: [grep, ' /v xfs', /proc/mounts], volumes: ['files:/v']}\n\
        volumes:
          files: {driver: ublk-crypt, driver_opts: {size: 300M, key: prod, fs: xfs, sparse: 'true'}}",
    );
    admin(
        lab,
        &format!(
            "docker run -d --name first --network none -v db:/v tiny sleep 9999
             {RUN} -v db:/v tiny touch /v/second; docker cp first:/v/file copied; docker cp copied first:/v/back
             findmnt /run/ublk-crypt-plugin/mounts/db; docker exec first ls /v/second /v/back
             ublk-crypt volume grow db 64M; docker exec first fallocate -l 40M /v/large; docker exec first rm /v/large
             fails docker volume rm db; docker rm -f first; {LOCKED}
             docker compose -p app run --rm -T app; docker compose -p app down -v; test ! -e {VOLUMES}/app_files"
        ),
    );
}

fn mistakes_are_explained(lab: &Lab) {
    let create = "docker volume create -d ublk-crypt";
    for (command, cause) in [
        (format!("{create} -o key=absent new"), "/etc/ublk-crypt/keys/absent"),
        (format!("{create} -o key=prod -o size=1T new"), "no space left"),
        (format!("{create} -o key=prod -o passphrase=x new"), "unknown option passphrase"),
        (
            format!("echo wrong >/etc/ublk-crypt/keys/prod; {RUN} -v db:/v tiny true"),
            "no key available with this passphrase",
        ),
        (
            format!("rm /etc/ublk-crypt/keys/prod; {RUN} -v db:/v tiny true"),
            "the key prod is not available",
        ),
    ] {
        let outcome = lab.outcome(&as_admin(&command));
        assert!(outcome.code != 0 && outcome.stderr.contains(cause), "{outcome:?}");
    }
    // The key comes back as a credential.
    admin(
        lab,
        &format!(
            "[ \"$(ls -A {VOLUMES})\" = db ]; {LOCKED}; mkdir -p /etc/credstore; cp key /etc/credstore/ublk-crypt.prod; systemctl restart ublk-crypt-plugin"
        ),
    );
}

fn podman_and_raw_devices(lab: &Lab) {
    admin(
        lab,
        &format!(
            "podman import -q tiny.tar tiny; podman volume create -d ublk-crypt -o size=16M -o key=prod pod
             podman run --rm --network none -v pod:/v tiny sh -c 'echo kept >/v/file'; {LOCKED}
             podman run --rm --network none -v pod:/v tiny grep kept /v/file
             fails podman volume create -d ublk-crypt -o key=absent other; podman volume rm pod; test ! -e {VOLUMES}/pod
             format raw 1M; ublk-crypt open raw raw -d key
             {RUN} --device /dev/ublk-crypt/raw:/dev/disk tiny sh -c 'echo written raw >/dev/disk'
             ublk-crypt close raw; ublk-crypt export raw out -d key; grep -aq 'written raw' out"
        ),
    );
}

fn a_database_outlives_the_plugin_and_the_server(lab: &Lab) {
    // Each number is printed once its row is committed, and any error ends the container.
    let commit = r#"sqlite3 /v/db "create table t(n); pragma journal_mode=wal" >/dev/null; n=0; while sqlite3 /v/db "insert into t values($n)"; do echo $((n += 1)); done"#;
    admin(
        lab,
        &format!(
            r#"docker run -d --name database --network none -v db:/v tiny sh -c '{commit}'
            committed() {{ docker logs --tail 1 database; }}; beyond() {{ [ "$(committed)" -gt $1 ]; }}; progress() {{ await beyond $(($(committed) + 5)); }}
            await beyond 0; systemctl kill -s KILL ublk-crypt-plugin; progress; await systemctl is-active ublk-crypt-plugin
            pkill -9 -f 'ublk-crypt server volume-d[b]'; progress
            pkill -9 -f 'ublk-crypt keeper volume-d[b]'; await sh -c 'ublk-crypt status volume-db | grep " active"'; progress
            docker kill database; rows=$({RUN} -v db:/v tiny sqlite3 /v/db 'select count(*) from t'); [ $rows -ge $(committed) ]; docker rm database"#
        ),
    );
}

fn call(method: &str, body: Value) -> Result<Value, String> {
    let connect = || UnixStream::connect("/run/docker/plugins/ublk-crypt.sock").ok();
    let mut socket = testkit::eventually("the plugin listens", connect);
    let body = if body.is_null() { String::new() } else { body.to_string() };
    write!(
        socket,
        "POST /VolumeDriver.{method} HTTP/1.0\r\nContent-Length: {}\r\n\r\n{body}",
        body.len()
    )
    .unwrap();
    let mut response = String::new();
    let _ = socket.read_to_string(&mut response);
    let (head, reply) = response.split_once("\r\n\r\n").ok_or("the plugin hung up")?;
    let reply: Value = serde_json::from_str(reply).unwrap();
    if head.contains(" 200 ") { Ok(reply) } else { Err(reply["Err"].as_str().unwrap().to_owned()) }
}

/// The protocol without an engine, for what engines do only by accident.
#[test]
#[ignore = "runs in the guest"]
fn inside_protocol() {
    let lab = lab();
    let folders = "--data-dir volumes --key-dir keys --kdf-memory 1";
    lab.run(&format!("{SHARED}; mkdir keys allowed; cp key keys/prod; echo other >keys/next; cp $shared/volume.luks allowed/copy; cp allowed/copy forbidden"));
    let start = || {
        lab.command(&format!(
            "exec ublk-crypt volume-plugin {folders} --default-key prod --allow-adopt allowed"
        ))
        .spawn()
        .unwrap()
    };
    let mut plugin = start();
    let create =
        |name: &str, options: Value| call("Create", json!({ "Name": name, "Opts": options }));
    let by_id =
        |method: &str, name: &str, id: &str| call(method, json!({ "Name": name, "ID": id }));
    let mount = |name: &str, id: &str| {
        by_id("Mount", name, id).unwrap()["Mountpoint"].as_str().unwrap().to_owned()
    };
    let is_open = |name: &str| lab.outcome(&format!("ublk-crypt status volume-{name}")).code == 0;

    assert!(create("../x", json!({})).is_err() && create("x", json!({ "key": "../key" })).is_err());
    assert!(create("x", json!({ "discard": "true" })).unwrap_err().contains("sparse"));
    assert!(
        create("x", json!({ "adopt": lab.path("allowed/../forbidden") }))
            .unwrap_err()
            .contains("--allow-adopt")
    );
    assert_eq!(lab.run("stat -c %a /run/docker/plugins/ublk-crypt.sock"), "600");

    create("copy", json!({ "adopt": lab.path("allowed/copy") })).unwrap();
    lab.run(&format!("grep known {}/file", mount("copy", "a")));
    mount("copy", "a");
    by_id("Unmount", "copy", "a").unwrap();
    assert!(is_open("copy") && by_id("Remove", "copy", "").unwrap_err().contains("in use"));
    by_id("Unmount", "copy", "a").unwrap();
    assert!(
        !is_open("copy")
            && by_id("Remove", "copy", "").is_ok()
            && lab.path("allowed/copy").exists()
    );

    // Killed at any point of Create, it leaves a whole volume or none.
    for tenths in [1, 4, 8, 12, 17, 25] {
        std::thread::scope(|scope| {
            call("List", Value::Null).unwrap();
            scope.spawn(|| create("crash", json!({ "size": "16M" })));
            std::thread::sleep(std::time::Duration::from_millis(100 * tenths));
            lab.run(&format!("kill -STOP {0}; pkill -9 -P {0} || true; kill -9 {0}", plugin.id()));
        });
        plugin.wait().unwrap();
        plugin = start();
        create("crash", json!({ "size": "16M" })).unwrap();
        lab.run(&format!("touch {}/file", mount("crash", "a")));
        by_id("Unmount", "crash", "a").and(by_id("Remove", "crash", "")).unwrap();
        assert_eq!(lab.run("ls -A volumes run"), "run:\n\nvolumes:");
    }

    create("v", json!({ "size": "16M" })).unwrap();
    lab.run(&format!("echo kept >{}/file; keyctl link @u @s; printf third | keyctl padd user ublk-crypt:third @u", mount("v", "a")));
    lab.refuses(&format!("ublk-crypt volume grow v 48M {folders}"), 0, "next mounted");
    lab.run(&format!(
        "opens() {{ cryptsetup open --test-passphrase volumes/v/volume.luks -d $1; }}
         ublk-crypt volume rekey v next {folders}; opens keys/next; fails opens key
         cp keys/next keys/twin; ublk-crypt volume rekey v twin {folders}; opens keys/next
         fails ublk-crypt volume rekey v absent {folders}; ublk-crypt volume rekey v third {folders}; fails opens keys/next"
    ));
    // Its Unmount never comes.
    lab.run("touch -d '-1 min' /run/ublk-crypt-plugin/users/v; await test ! -e run/volume-v");
    lab.run(&format!("cd {}; grep kept file; fallocate -l 30M large", mount("v", "b")));
    by_id("Unmount", "v", "b").unwrap();

    lab.run("mkdir volumes/n{1..1000}; touch volumes/n{1..1000}/volume.json");
    assert_eq!(call("List", Value::Null).unwrap()["Volumes"].as_array().unwrap().len(), 1001);
    plugin.kill().and(plugin.wait()).unwrap();
}
