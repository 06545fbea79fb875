//! Too few processes, too little memory, and a full runtime directory.

use crate::{lab, under_load};

/// Defines `limited COMMAND...`, which runs in the control group `$group`.
const GROUP: &str = r#"group=/sys/fs/cgroup/$(basename $PWD); echo +pids +memory >/sys/fs/cgroup/cgroup.subtree_control; mkdir -p $group
    limited() { (echo 0 >$group/cgroup.procs; exec "$@"); }"#;

#[test]
#[ignore = "runs in the guest"]
fn a_shortage_of_processes_is_waited_out() {
    let lab = lab();
    lab.run(&format!(
        "{GROUP}; format image 64M; limited ublk-crypt open image v -d key; mkfs.ext4 -q /dev/ublk-crypt/v; mount /dev/ublk-crypt/v mnt"
    ));
    let limit = |count: &str| lab.run(&format!("{GROUP}; echo {count} >$group/pids.max"));
    under_load(&lab, || {
        let server = lab.pid("v", "server");
        limit("1");
        let mut refresh = lab.command("ublk-crypt refresh v").spawn().unwrap();
        lab.run("sleep 1");
        assert_eq!(lab.pid("v", "server"), server);
        limit("max");
        refresh.wait().unwrap();

        limit("1");
        lab.kill("v", "server");
        testkit::eventually("status says why", || {
            lab.status("v")["reason"].as_str()?.contains("temporarily unavailable").then_some(())
        });
        lab.run("sleep 2");
        limit("max");
        lab.await_state("v", "active");

        // A new keeper that cannot start a server leaves the orphan serving, too.
        let orphan = lab.pid("v", "server");
        lab.kill("v", "keeper");
        lab.run(&format!(
            "{GROUP}; echo $(($(cat $group/pids.current) + 2)) >$group/pids.max; fails limited ublk-crypt open image v -d key"
        ));
        assert_eq!(lab.pid("v", "server"), orphan);
        limit("max");
        lab.run("ublk-crypt refresh v || ublk-crypt open image v -d key");
    });
    lab.run("umount mnt; e2fsck -fn /dev/ublk-crypt/v; ublk-crypt close v");
}

#[test]
#[ignore = "runs in the guest"]
fn opening_without_enough_memory_fails_and_leaves_nothing() {
    let lab = lab();
    lab.run(&format!("{GROUP}; format image 1M; echo 4M >$group/memory.max"));
    lab.refuses(
        &format!("{GROUP}; limited timeout 100 ublk-crypt open image v -d key --queues 2 --queue-depth 4096"),
        3,
        "memory",
    );
    lab.run(&format!(
        r#"{GROUP}; await rmdir $group; [ -z "$(ls /sys/class/ublk-char)$(ls run)" ]; ublk-crypt open image v -d key"#
    ));
}

#[test]
#[ignore = "runs in the guest"]
fn a_full_runtime_directory_hinders_nothing() {
    let lab = lab();
    lab.run(
        "mkdir run; mount -t tmpfs -o size=1M tmpfs run; format image 1M; ublk-crypt open image v -d key
         fails dd if=/dev/zero of=run/.filler; ublk-crypt suspend v",
    );
    assert_eq!(lab.status("v")["state"], "suspended");
    lab.run("ublk-crypt resume v -d key; ublk-crypt refresh v");
    lab.kill("v", "server");
    lab.run("head -c 4k /dev/ublk-crypt/v >/dev/null; ublk-crypt close v");
}
