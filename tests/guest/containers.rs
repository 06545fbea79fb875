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
            copied_and_adopted_volumes_work(&lab);
            mistakes_are_explained(&lab);
            podman_works_beside_docker(&lab);
            a_raw_device_works(&lab);
            crate::namespaces::leaves_its_container(&lab, "docker", "");
            postgresql_loses_no_committed_row(&lab);
            admin(
                &lab,
                "docker run -d --name always --restart always --network none --stop-timeout 1 -v db:/v tiny sh -c 'echo boot >>/v/boots; sync; exec sleep 9999'",
            );
            admin(&lab, "await docker exec always test -s /v/boots");
            // Docker will start with one volume damaged, and with only the socket to start the plugin.
            admin(
                &lab,
                &format!(
                    ": >{VOLUMES}/pg/volume.json; rm /etc/systemd/system/*.wants/ublk-crypt-plugin.service"
                ),
            );
            restart("systemctl reboot")
        }
        1 => {
            admin(
                &lab,
                "await sh -c '[ $(docker exec always wc -l /v/boots | cut -c1) = 2 ]'; docker exec always sync; sync",
            );
            assert_refused(&lab, &format!("{RUN} -v pg:/v tiny touch /v/plain"), "volume.json");
            admin(&lab, "test ! -e /var/lib/docker/volumes/pg");
            restart("echo b >/proc/sysrq-trigger")
        }
        _ => {
            admin(
                &lab,
                "await sh -c '[ $(docker exec always wc -l /v/boots | cut -c1) = 3 ]'; docker rm -f always",
            );
            admin(&lab, &format!("{LOCKED}; {SHARED}; cp {VOLUMES}/db/volume.luks $shared"));
            // As if the volumes' filesystem had not mounted.
            admin(
                &lab,
                &format!(
                    "mount -t tmpfs empty {VOLUMES}; systemctl restart ublk-crypt-plugin docker"
                ),
            );
            assert_refused(&lab, &format!("{RUN} -v db:/v tiny touch /v/plain"), "is missing");
            admin(&lab, "test ! -e /var/lib/docker/volumes/db");
        }
    }
}

#[track_caller]
fn assert_refused(lab: &Lab, command: &str, cause: &str) {
    let outcome = lab.outcome(&as_admin(command));
    assert!(outcome.code != 0 && outcome.stderr.contains(cause), "{outcome:?}");
}

fn set_up(lab: &Lab) {
    admin(
        lab,
        r#"mkdir -p /etc/docker /etc/systemd/system/ublk-crypt-plugin.service.d
        echo '{"bridge": "none", "iptables": false, "ip6tables": false}' >/etc/docker/daemon.json
        # Emulation is slow.
        printf '[Service]\nEnvironment="OPTIONS=--kdf-memory 1 --allow-adopt /srv"\n' >/etc/systemd/system/ublk-crypt-plugin.service.d/slow.conf"#,
    );
    install_package(lab);
    admin(
        lab,
        "cp key /etc/ublk-crypt/keys/prod; systemctl enable --now docker
         mkdir -p tiny/bin; cp /usr/bin/busybox tiny/bin; chroot tiny /bin/busybox --install -s /bin
         ln -s usr/lib usr/lib64 tiny
         tar -C tiny -cf tiny.tar .; docker import tiny.tar tiny",
    );
}

fn data_is_locked_between_containers(lab: &Lab) {
    admin(
        lab,
        &format!(
            "docker volume create -d ublk-crypt -o size=32M -o key=prod -o uid=70 -o mode=0750 db
             [ $(du -m {VOLUMES}/db/volume.luks | cut -f1) -ge 48 ]
             {RUN} -u 70 --mount src=db,dst=/v,volume-driver=ublk-crypt tiny sh -c '[ -z \"$(ls -A /v)\" ] && echo a known plaintext >/v/file'
             {LOCKED}; fails grep -q 'a known plaintext' {VOLUMES}/db/volume.luks
             systemctl stop ublk-crypt-plugin.service; {RUN} -v db:/v tiny grep known /v/file
             cryptsetup open {VOLUMES}/db/volume.luks dm -d key; mount /dev/mapper/dm mnt; grep known mnt/_data/file; umount mnt; cryptsetup close dm"
        ),
    );
}

fn containers_share_a_volume(lab: &Lab) {
    admin(
        lab,
        &format!(
            "docker run -d --name first --network none -v db:/v tiny sleep 9999
             {RUN} -v db:/v tiny touch /v/second; docker cp first:/v/file copied; docker cp copied first:/v/back
             findmnt /run/ublk-crypt-plugin/mounts/db; ublk-crypt volume grow db 64M
             docker exec first sh -ec 'ls /v/second /v/back; fallocate -l 40M /v/large; rm /v/large; sync'
             fails docker volume rm db
             # The first container is left with a dead filesystem, which the next must not get.
             ublk-crypt close --force volume-db; {RUN} -v db:/v tiny sh -ec 'cp /v/back /v/alive; sync /v/alive'
             docker rm -f first; {LOCKED}"
        ),
    );
}

fn copied_and_adopted_volumes_work(lab: &Lab) {
    lab.write(
        "compose.yaml",
        "services:
          app: {image: tiny, network_mode: none, command: [sh, -ec, 'grep \" /v xfs rw,noatime\" /proc/mounts; touch /v/file; mkdir /old/_data'], volumes: ['files:/v', 'old:/old']}\n\
        volumes:
          files: {driver: ublk-crypt, driver_opts: {size: 300M, key: prod, fs: xfs, sparse: 'true', o: noatime}}
          old: {driver: ublk-crypt, driver_opts: {adopt: /srv/old, key: prod}}",
    );
    admin(
        lab,
        &format!(
            "mkdir files; touch files/file; format /srv/old 16M --type luks1; echo next >/etc/ublk-crypt/keys/next
             cryptsetup open /srv/old dm -d key; mkfs.ext4 -q -d files /dev/mapper/dm; cryptsetup close dm
             docker compose -p app run --rm -T app; {LOCKED}
             cp -r {VOLUMES}/app_files {VOLUMES}/copy; ublk-crypt volume rekey app_old next
             {RUN} -v app_files:/v -v copy:/copy -v app_old:/old tiny ls /v/file /copy/file /old/file
             docker compose -p app down -v; docker volume rm copy; test ! -e {VOLUMES}/app_files; test -e /srv/old"
        ),
    );
}

fn mistakes_are_explained(lab: &Lab) {
    let create = "docker volume create -d ublk-crypt";
    for (command, cause) in [
        (format!("{create} -o key=absent new"), "/etc/ublk-crypt/keys/absent"),
        (format!("{create} -o key=prod -o size=1T new"), "no space left"),
        (format!("{create} -o key=prod -o size=16M -o o=nonsense new"), "nonsense"),
        (
            format!(
                "ublk-crypt open /srv/old volume-db -d /etc/ublk-crypt/keys/next; {RUN} -v db:/v tiny true"
            ),
            "an unrelated volume is open as volume-db",
        ),
        (
            format!(
                "ublk-crypt close volume-db; echo wrong >/etc/ublk-crypt/keys/prod; {RUN} -v db:/v tiny true"
            ),
            "no key available with this passphrase",
        ),
        (
            format!("rm /etc/ublk-crypt/keys/prod; {RUN} -v db:/v tiny true"),
            "the key prod is not available",
        ),
    ] {
        assert_refused(lab, &command, cause);
    }
    // The key comes back as a credential.
    admin(
        lab,
        &format!(
            "[ \"$(ls -A {VOLUMES})\" = db ]; {LOCKED}; mkdir -p /etc/credstore; cp key /etc/credstore/ublk-crypt.prod; systemctl restart ublk-crypt-plugin"
        ),
    );
}

/// Its key comes from a socket, which answers only when there is no file `/run/hold`.
fn podman_works_beside_docker(lab: &Lab) {
    admin(
        lab,
        &format!(
            r#"printf '[Socket]\nListenStream=/etc/ublk-crypt/keys/vault\nSocketMode=0600\nAccept=yes\n' >/etc/systemd/system/vault-key.socket
            printf '[Service]\nExecStart=sh -c "while [ -e /run/hold ]; do sleep 1; done; echo secret"\nStandardOutput=socket\nStandardError=journal\n' >/etc/systemd/system/vault-key@.service
            systemctl start vault-key.socket
            podman import -q tiny.tar tiny; podman volume create -d ublk-crypt -o size=16M -o key=vault -o o=uid=70,noatime pod
            podman volume inspect pod | grep '"Timeout": 120'
            podman run --rm --network none -u 70 -v pod:/v tiny sh -c 'echo kept >/v/file'; {LOCKED}

            touch /run/hold; printf '[engine]\nvolume_plugin_timeout = 5\n' >hasty.conf
            CONTAINERS_CONF_OVERRIDE=hasty.conf fails podman volume mount pod; rm /run/hold
            await sh -c 'journalctl -t ublk-crypt | grep "stopped waiting for pod"'; {LOCKED}

            docker volume ls -qf dangling=true >dangling; grep -x db dangling; fails grep -x pod dangling; fails docker volume rm pod
            podman volume mount pod; podman volume export pod -o pod.tar; podman volume unmount pod; tar -xOf pod.tar | grep kept
            podman volume create -d ublk-crypt db; podman run --rm --network none -v db:/v tiny grep known /v/file
            podman system reset -f; [ "$(ls -A {VOLUMES})" = db ]; {LOCKED}"#
        ),
    );
}

fn a_raw_device_works(lab: &Lab) {
    admin(
        lab,
        &format!(
            "format raw 1M; ublk-crypt open raw raw -d key
             {RUN} --device /dev/ublk-crypt/raw:/dev/disk tiny sh -c 'echo written raw >/dev/disk'
             ublk-crypt close raw; ublk-crypt export raw out -d key; grep -aq 'written raw' out"
        ),
    );
}

/// The containers borrow the guest's /usr, which is quicker than importing an image of it.
fn postgresql_loses_no_committed_row(lab: &Lab) {
    // Each number is printed once its row is committed, and any error ends the container.
    lab.write(
        "commit",
        r#"initdb --no-sync --no-locale --auth=trust --wal-segsize=1 --data-checksums -c max_connections=10 -c shared_buffers=8MB; sync
        pg_ctl start -w -t 600 -o "-k /v -h ''"
        { echo 'create table t(n int);'; n=0; while sleep 0.1; do echo "insert into t values($((n += 1))) returning n;"; done; } |
            psql -h /v -Atq -v ON_ERROR_STOP=1 >>/committed"#,
    );
    lab.write(
        "count",
        r#"rm /v/data/postmaster.pid; pg_ctl start -w -t 600 -o "-k /v -h ''" >&2
        psql -h /v -Atc "select count(distinct n) from t where n <= $(tail -n 1 /committed)""#,
    );
    admin(
        lab,
        r#"user=$(id -u postgres); docker volume create -d ublk-crypt -o size=128M -o key=prod -o uid=$user pg
        install -m 666 /dev/null committed; chmod 644 commit count; programs=$(echo /usr/lib/postgresql/*/bin)
        options="--network none -u $user -v pg:/v -v /usr:/usr:ro -v /etc/passwd:/etc/passwd:ro -v $PWD/committed:/committed
                 -e PATH=/bin:$programs -e PGDATA=/v/data -e TZ=UTC"
        docker run -d --name database $options -v $PWD/commit:/script tiny sh -e /script
        trap 'docker logs database || true' ERR
        committed() { tail -n 1 committed; }; beyond() { [ "$(committed)" -gt $1 ]; }; progress() { await beyond $(($(committed) + 10)); }
        await beyond 0 || await beyond 0 || await beyond 0
        before_snapshot=$(committed); ublk-crypt snapshot volume-pg snapshot
        systemctl kill -s KILL ublk-crypt-plugin.service; progress; await systemctl is-active ublk-crypt-plugin
        pkill -9 -f 'ublk-crypt server volume-p[g]'; progress
        pkill -9 -f 'ublk-crypt keeper volume-p[g]'; await sh -c 'ublk-crypt status volume-pg | grep -E state:.+active'; progress
        # Like a power cut, this loses whatever is only in the page cache.
        pkill -9 -f 'ublk-crypt (keeper|server) volume-p[g]'; await sh -c 'ublk-crypt close --force volume-pg; test ! -e /run/ublk-crypt/volume-pg'
        recover() { rows=$(docker run --rm $options -v $PWD/count:/script tiny sh -e /script); [ "$rows" = "$(committed)" ]; }
        docker rm -f database; recover
        await test ! -e /run/ublk-crypt/volume-pg; cp snapshot /var/lib/ublk-crypt/volumes/pg/volume.luks; echo $before_snapshot >committed; recover"#,
    );
}
