//! `ublk add -t crypt`, and the same commands without ublksrv.

use serde_json::Value;

use crate::lab;

/// Runs `ublk.crypt` as ublksrv does, and prints the number that it is sent, if any.
const LAUNCH: &str = r#"ln -sf "$(type -P ublk-crypt)" ublk.crypt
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
    let record: (u32, ublk_crypt::daemon::Record) =
        serde_json::from_slice(&lab.read("run/v/record.json")).unwrap();
    record.1.disk().unwrap().stop().unwrap();
    lab.run("await test ! -e run/v; await fails ls /dev/ublkc0; test ! -L /dev/ublk-crypt/v");
}

#[test]
#[ignore = "runs in the guest"]
fn a_real_ublksrv_drives_us_if_one_is_named() {
    let Some(ublk) = std::env::var_os("UBLK_CRYPT_TEST_UBLK") else {
        return std::io::Write::write_all(
            &mut std::io::stderr(),
            b"(left out: UBLK_CRYPT_TEST_UBLK is not set) ",
        )
        .unwrap();
    };
    let lab = lab();
    std::fs::copy(ublk, lab.path("ublk")).unwrap();
    lab.run(&format!("{LAUNCH}; modprobe ublk_drv; format image 1M; echo no >wrong; ./ublk help -t crypt | grep -- --key-file"));
    lab.run("fails ./ublk add -t crypt -f image --key-file wrong; ./ublk add -t crypt -f image --key-file key --name v -n 3 -q 2 -d 32 -r 1 -i 1");
    let listed = lab.run("./ublk list");
    assert!(
        ["queue_depth 32", "state LIVE", "queue 1: tid", r#""name":"crypt""#]
            .iter()
            .all(|part| listed.contains(part)),
        "{listed}"
    );
    lab.kill("v", "keeper");
    lab.kill("v", "server");
    lab.run("./ublk recover -n 3 --key-file key; head -c 4k /dev/ublk-crypt/v >/dev/null; ./ublk del -n 3; await test ! -e run/v; test ! -e /dev/ublkc3");
}
