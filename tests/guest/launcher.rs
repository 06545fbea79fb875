//! `ublk add -t crypt`, and the same commands without ublksrv.

use serde_json::Value;

use crate::lab;

/// Runs `ublk.crypt` as ublksrv does, and prints the number that it is sent, if any.
pub const LAUNCH: &str = r#"ln -sf "$(type -P ublk-crypt)" ublk.crypt
    launch() { { ./ublk.crypt "$@" --eventfd 7 7>&1 <&- >&- 2>&- || true; } | od -An -tu8 | tr -d ' '; }"#;

#[test]
#[ignore = "runs in the guest"]
fn the_handshake_and_record_are_ublksrvs() {
    let lab = lab();
    lab.run("format image 1M; echo no >wrong");
    let launch = |arguments: &str| lab.run(&format!("{LAUNCH}; launch {arguments}"));
    for refused in [
        "-f image --key-file wrong",
        "-f image",
        "-f image --key-file key -e 1",
        "-f image --key-file key -z",
    ] {
        assert_eq!(launch(&format!("add -t crypt {refused}")), "", "{refused}");
    }
    assert_eq!(
        launch(
            "add -t crypt -f image --key-file key --name v -n 5 -q 1 -d 16 -r 1 -i 1 -e 0 --max_io_buf_bytes 65536"
        ),
        "6"
    );
    assert_eq!(lab.run("cat /sys/block/ublkb5/{mq/0/nr_tags,queue/max_hw_sectors_kb}"), "16\n64");

    let file = std::fs::read("/run/ublksrvd/5.pid").unwrap();
    assert!(file.starts_with(format!("{}\n", lab.pid("v", "keeper")).as_bytes()));
    let record: Value = serde_json::from_slice(file[32..].strip_suffix(b"\0").unwrap()).unwrap();
    assert!(record["target"]["name"] == "crypt" && record["queues"]["0"]["affinity"].is_string());
    assert_eq!(lab.run(&format!("cat /proc/{}/comm", record["queues"]["0"]["tid"])), "queue-0");

    lab.kill("v", "keeper");
    lab.kill("v", "server");
    assert_eq!(launch("recover -n 5 --key-file key"), "6");
    lab.run(
        "head -c 4k /dev/ublkb5 >/dev/null; ublk-crypt del -n 5; test ! -e /run/ublksrvd/5.pid",
    );

    lab.run(r#"ublk-crypt add -f image --key-file key; ublk-crypt list | grep "luks-$(cryptsetup luksUUID image)"; ublk-crypt del -a"#);
    assert_eq!(lab.run("ls run"), "");
}

#[test]
#[ignore = "runs in the guest"]
fn a_device_stopped_from_outside_is_closed_and_not_recovered() {
    let lab = crate::lab_with_volume("1M", "");
    stop_from_outside(&lab);
    lab.run("await test ! -e run/v; await fails ls /dev/ublkc0; test ! -L /dev/ublk-crypt/v");
}

/// As `ublk del` does.
fn stop_from_outside(lab: &testkit::Lab) {
    let (_, record): (u32, ublk_crypt::daemon::Record) =
        serde_json::from_slice(&lab.read("run/v/record.json")).unwrap();
    let ublk_crypt::frontend::Endpoint::Ublk(disk) = record.endpoint else { panic!("{record:?}") };
    disk.stop().unwrap();
}

#[test]
#[ignore = "runs in the guest"]
fn without_recovery_a_stop_keeps_cached_writes_and_a_death_fails_requests() {
    let lab = lab();
    let add = "ublk-crypt add -f image --key-file key --name v -r 0";
    lab.run(&format!("format image 16M; {add}; mkfs.ext4 -q /dev/ublk-crypt/v; mount /dev/ublk-crypt/v mnt; echo cached >mnt/file"));
    lab.refuses("ublk-crypt refresh v", 1, "without recovery");
    lab.refuses("ublk-crypt suspend v", 1, "without recovery");
    stop_from_outside(&lab);
    lab.run(&format!("umount mnt; await test ! -e run/v; {add}; mount /dev/ublk-crypt/v mnt; grep cached mnt/file"));
    lab.kill("v", "server");
    assert!(
        lab.await_state("v", "failed")["reason"].as_str().unwrap().contains("without recovery")
    );
    lab.run("fails dd if=key of=mnt/more conv=fsync; umount mnt; ublk-crypt close v");
}
