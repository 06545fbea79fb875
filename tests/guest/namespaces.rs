//! Volumes that are opened inside containers.

use testkit::{Lab, noise};

use crate::{admin, as_admin, lab};

#[test]
#[ignore = "runs in the guest"]
fn a_number_from_another_pid_namespace_is_never_signalled() {
    let lab = lab();
    // The server gets the number that a bystander has on the host.
    lab.run(
        r#"format image 1M; sleep 600 >/dev/null 2>&1 & echo $! >bystander
        unshare -pf --mount-proc bash -c 'echo $(($(cat bystander) - 3)) >/proc/sys/kernel/ns_last_pid
            ublk-crypt open image v -d key --no-recovery; ublk-crypt status v --json >inside; exec sleep 600' >/dev/null 2>&1 &
        echo $! >container; await test -s inside"#,
    );
    let (inside, outside) = (lab.json("cat inside"), lab.status("v"));
    assert!(inside["server_pid"].is_u64() && outside["server_pid"] != inside["server_pid"]);
    lab.kill("v", "keeper");
    lab.run(&format!(
        r#"sed -i "s/\"server_pid\":null/\"server_pid\":$(cat bystander)/" run/v/record.json
        ublk-crypt close v; fails grep -q server /proc/{}/cmdline; kill $(cat bystander); pkill -9 -P $(cat container)"#,
        outside["server_pid"]
    ));
}

#[test]
#[ignore = "runs in the guest"]
fn the_end_of_a_pid_namespace_never_hangs_the_host() {
    let lab = lab();
    lab.refuses(
        "format image 16M; unshare -pf --mount-proc ublk-crypt open image v -d key",
        2,
        "--pid=host",
    );
    lab.run(
        r#"timeout 100 unshare -pf --mount-proc sh -ec 'disk=$(ublk-crypt open image v -d key --no-recovery)
            mkfs.ext4 -q $disk; mount $disk mnt; echo cached >mnt/file'
        timeout 100 sync; await ublk-crypt open image v -d key; ublk-crypt close v; [ -z "$(ls /sys/class/ublk-char)" ]"#,
    );
}

#[test]
#[ignore = "runs in the guest"]
fn without_systemd_it_leaves_a_podman_container_too() {
    leaves_its_container(
        &lab(),
        "podman --cgroup-manager cgroupfs --events-backend none",
        "--log-driver k8s-file",
    );
}

pub fn leaves_its_container(lab: &Lab, engine: &str, options: &str) {
    let program = testkit::program().display().to_string();
    lab.write("data", noise(1, 100_000));
    lab.run(&format!(
        "modprobe ublk_drv; mkdir -p tree/bin shared; cp /usr/bin/busybox {program} tree/bin; chroot tree /bin/busybox --install -s /bin
         cp -L --parents $(ldd {program} | grep -o '/[^ ]*') key data tree; format shared/image 16M; cp shared/image tree/private
         tar -C tree -c . | {engine} import - localhost/opener"
    ));
    let run = format!(
        "{engine} run {options} --network none --privileged -v /dev:/dev -v $PWD/shared:/volumes"
    );
    for (mode, device, cause) in
        [("", "/volumes/image", "--pid=host"), ("--pid=host", "/private", "only in this container")]
    {
        let outcome = lab.outcome(&as_admin(&format!(
            "{run} --rm {mode} localhost/opener ublk-crypt open {device} v -d /key"
        )));
        assert!(outcome.code != 0 && outcome.stderr.contains(cause), "{outcome:?}");
    }
    admin(
        lab,
        &format!(
            r#"{run} -d --name opener --pid=host localhost/opener sh -ec 'ublk-crypt open /volumes/image v -d /key; exec sleep 9999'
            await test -e /dev/ublk-crypt/v; await sh -c '{program} status v | grep "state: *active"'; mkfs.ext4 -q /dev/ublk-crypt/v
            {engine} exec opener sh -ec 'ublk-crypt refresh v; mkdir /mnt; mount /dev/ublk-crypt/v /mnt; cp /data /mnt'
            timeout 100 {engine} stop -t 1 opener; {engine} rm opener; {engine} rmi localhost/opener; timeout 100 sync
            field() {{ {program} status v | sed -n "s/^$1: *//p"; }}; [ $(field state) = active ]; [ $(field device) = $PWD/shared/image ]
            for pid in $(field 'keeper pid') $(field 'server pid'); do
                for kind in mnt net ipc uts cgroup; do [ /proc/$pid/ns/$kind -ef /proc/1/ns/$kind ]; done
                grep -xE '0::/(system.slice/ublk-crypt-v-[0-9]+.scope)?' /proc/$pid/cgroup
            done
            kill -9 $(field 'server pid'); mount /dev/ublk-crypt/v mnt; cmp data mnt/data; umount mnt; {program} close v"#
        ),
    );
}
