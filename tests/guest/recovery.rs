//! Crashes and upgrades under a mounted filesystem.

use testkit::Lab;

use crate::{is_old_kernel, lab_with_volume, under_load};

fn mounted() -> Lab {
    let lab = lab_with_volume("64M", "");
    lab.run("mkfs.ext4 -q disk; mount disk mnt");
    lab
}

const CHECK: &str = "umount mnt; e2fsck -fn disk; ublk-crypt close v";

#[test]
#[ignore = "runs in the guest"]
fn twenty_kills_lose_nothing() {
    let lab = mounted();
    let mut random = fastrand::Rng::with_seed(3);
    let requests = || lab.json("ublk-crypt stats v --json")["requests"].as_u64().unwrap();
    under_load(&lab, || {
        for kill in 0..20 {
            let before = requests();
            testkit::eventually("requests flow", || (requests() > before).then_some(()));
            std::thread::sleep(std::time::Duration::from_millis(random.u64(..200)));
            let keeper = lab.pid("v", "keeper");
            lab.kill("v", "server");
            if !is_old_kernel() && kill % 4 == 0 {
                // Its successor too, at whatever stage of recovery that has reached.
                lab.outcome(&format!("sleep 0.{:03}; pkill -9 -P {keeper}", random.u32(..300)));
            }
            lab.await_state("v", "active");
        }
    });
    assert!(lab.status("v")["restarts"].as_u64() >= Some(20));
    lab.run(CHECK);
}

#[test]
#[ignore = "runs in the guest"]
fn refresh_suspend_and_dead_keepers_are_only_pauses() {
    let lab = mounted();
    under_load(&lab, || {
        let fastest = xts_engine::Backend::fastest();
        lab.run(&format!(r#"cp "$(type -P ublk-crypt)" new; ./new refresh v --engine portable --cpus 1; for _ in $(seq 6); do ./new refresh v --engine {fastest} --cpus 0-1; sleep 0.2; done"#));
        assert_eq!(
            lab.run(&format!("readlink /proc/{}/exe", lab.pid("v", "keeper"))),
            lab.path("new").to_str().unwrap()
        );
        lab.refuses("ublk-crypt refresh v --queue-depth 8", 1, "--queue-depth cannot change");

        lab.run("timeout 15 ublk-crypt suspend v; (touch mnt/held; sync mnt/held) & sleep 1; kill -0 $!; fails ublk-crypt close v; ublk-crypt resume v -d key; wait $!");

        lab.kill("v", "keeper");
        lab.await_state("v", "unsupervised");
        lab.run("echo served >mnt/file; sync mnt/file; ublk-crypt open image v -d key");

        lab.kill("v", "keeper");
        lab.kill("v", "server");
        lab.await_state("v", "dead");
        lab.refuses("cp image copy; ublk-crypt open copy v -d key", 5, "another volume");
        lab.refuses("ublk-crypt close v", 5, "--force");
        lab.run("ublk-crypt open image v -d key");
    });
    lab.run(CHECK);
}

#[test]
#[ignore = "runs in the guest"]
fn force_closes_a_dead_or_suspended_volume_with_requests_waiting() {
    for suspended in [false, true] {
        let lab = mounted();
        if suspended {
            lab.run("ublk-crypt suspend v");
        } else {
            lab.kill("v", "keeper");
            lab.kill("v", "server");
        }
        lab.run(
            "dd if=/dev/zero of=mnt/file bs=1M count=1 conv=fsync & sleep 1; timeout 25 ublk-crypt close --force v
             fails wait $!; umount mnt; test ! -e run/v; await test -z \"$(ls /sys/class/ublk-char)\"",
        );
    }
}

#[test]
#[ignore = "runs in the guest"]
fn close_works_without_a_keeper() {
    let lab = mounted();
    lab.kill("v", "keeper");
    lab.refuses("ublk-crypt close v", 5, "mounted");
    lab.run(&format!("{CHECK}; test ! -e run/v; ublk-crypt open image v -d key"));
}

#[test]
#[ignore = "runs in the guest"]
fn a_server_that_keeps_crashing_ends_in_failed_requests() {
    let lab = lab_with_volume("1M", "");
    // These crashes land at every stage of recovery, which must never crash the kernel.
    lab.run(&format!(
        "exec 3<disk; until grep -q Failed run/v/record.json; do
             for server in $(cat /proc/{0}/task/{0}/children); do kill -ABRT $server || true; done; sleep 0.$((RANDOM % 4))$((RANDOM % 10))
         done 2>/dev/null
         [ $(timeout 60 dd iflag=direct bs=4k count=1 <&3 | wc -c) = 0 ]",
        lab.pid("v", "keeper")
    ));
    assert!(lab.await_state("v", "failed")["reason"].as_str().unwrap().contains("died"));
    lab.run("ublk-crypt close v; ublk-crypt open image v -d key");
}

#[test]
#[ignore = "runs in the guest"]
fn resize_grows_a_mounted_volume_where_the_kernel_can() {
    let lab = mounted();
    lab.run("truncate -s +32M image");
    if is_old_kernel() {
        lab.refuses("ublk-crypt resize v", 1, "after `close` and `open`");
        let status = lab.status("v");
        assert!(status["size"] == 64 << 20 && status["pending_size"] == 96 << 20, "{status}");
        lab.run(&format!("{CHECK}; ublk-crypt open image v -d key; mount disk mnt"));
    } else {
        lab.run("ublk-crypt resize v");
    }
    assert_eq!(lab.run("blockdev --getsize64 disk"), (96 << 20).to_string());
    lab.run(&format!("resize2fs disk; fallocate -l 70M mnt/large; {CHECK}"));
}

#[test]
#[ignore = "runs in the guest"]
fn disks_of_the_first_release_refuse_a_refresh_serve_on_and_close() {
    let lab = crate::lab();
    let open = "ublk-crypt-0.1.0 open image v -d key";
    lab.run(&format!("format image 64M; ln -s $({open}) disk; mkfs.ext4 -q disk; mount disk mnt"));
    under_load(&lab, || {
        lab.refuses("ublk-crypt close v", 5, "mounted");
        lab.refuses("ublk-crypt refresh v", 1, "0.1.0 made this disk");
        lab.kill("v", "server");
        lab.await_state("v", "active");
    });
    lab.run(&format!("{CHECK}; {open}; mount disk mnt; echo kept >mnt/file"));
    lab.kill("v", "keeper");
    lab.refuses("ublk-crypt open image v -d key", 1, "0.1.0 made this disk");
    lab.run(&format!(
        "{CHECK}; ublk-crypt open image v -d key; mount disk mnt; grep kept mnt/file; {CHECK}"
    ));
}

#[test]
#[ignore = "runs in the guest"]
fn a_disk_is_named_by_its_device_and_closed_once_it_is_unmounted() {
    let lab = mounted();
    let first_line = || lab.run("ublk-crypt status $(realpath disk) | sed -n 1p");
    assert_eq!(first_line(), "/dev/ublk-crypt/v is active and is in use.");
    lab.run("ublk-crypt close --deferred $(realpath disk); ublk-crypt close --cancel-deferred v; umount mnt; sleep 1");
    assert_eq!(first_line(), "/dev/ublk-crypt/v is active.");
    lab.run("mount disk mnt; ublk-crypt close --deferred v; sleep 1; touch mnt/file; umount mnt; await test ! -e run/v");
}
