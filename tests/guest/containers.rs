//! The volume plugin, with real dockerd and Podman.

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
    boot(&["--kernel".as_ref(), "stable".as_ref(), "--share".as_ref(), &*folder], &["plugin::"]);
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
