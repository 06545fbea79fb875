//! System sleep and CPU hotplug.

use std::process::Command;

use testkit::Lab;

use crate::{GUEST, admin, lab_with_volume};

/// The kernel goes through the steps of sleep up to the named one, and wakes at once.
const REHEARSE: &str = "rehearse() { echo 0 >/sys/module/suspend/parameters/pm_test_delay; echo deep >/sys/power/mem_sleep; echo $1 >/sys/power/pm_test; }";

/// The shared folders do not survive sleep, so this is a script with a boot of its own.
#[test]
fn the_machine_sleeps_and_wakes_with_requests_in_flight_on_every_cpu() {
    let script = format!(
        r#"{REHEARSE}; cp "$0" /usr/bin; cd /; umount -a -t 9p; rmmod 9pnet_virtio
        trap 'modprobe 9pnet_virtio; mount -t 9p -o trans=virtio exchange /run/exchange' EXIT
        echo >key; modprobe brd rd_nr=1 rd_size=16384
        cryptsetup luksFormat -q --pbkdf pbkdf2 --pbkdf-force-iterations 1000 -d key --offset 4096 /dev/ram0
        disk=$(ublk-crypt open /dev/ram0 v -d key)
        fio --name=load --filename=$disk --direct=1 --ioengine=io_uring --iodepth=32 \
            --rw=randwrite --numjobs=2 --cpus_allowed=0,1 --cpus_allowed_policy=split --time_based --runtime=600 >fio.log 2>&1 &
        writes() {{ awk '{{ print $5 }}' /sys/block/ublkb0/stat; }}
        progress() {{ local goal=$(($(writes) + 500)); until [ $(writes) -gt $goal ]; do sleep 0.2; done; }}
        rehearse processors; for _ in 1 2; do progress; echo mem >/sys/power/state; done; progress
        [ $(dmesg | grep -c 'Disabling non-boot CPUs') = 2 ]"#
    );
    for kernel in ["stable", "backports"] {
        let mut guest = Command::new(GUEST);
        guest.args(["--kernel", kernel, "bash", "-ec", &script]).arg(testkit::program());
        assert!(guest.status().unwrap().success(), "{kernel}");
    }
}

#[test]
#[ignore = "runs in the guest"]
fn a_cpu_goes_offline_while_its_request_waits_for_a_server() {
    lab_with_volume("1M", "").run(
        "ublk-crypt suspend v; taskset -c 1 dd if=disk of=/dev/null bs=4k count=1 iflag=direct & await grep -q '(dd) D' /proc/$!/stat
         online=/sys/devices/system/cpu/cpu1/online; echo 0 >$online; ublk-crypt resume v -d key; wait $!
         echo 1 >$online; taskset -c 1 dd if=disk of=/dev/null bs=4k count=1 iflag=direct",
    );
}

#[test]
#[ignore = "runs in the guest"]
fn a_cpu_that_comes_back_is_used_by_a_server_that_started_without_it() {
    for (options, cpus) in [("", "0-1\n0-1"), ("--queues 2", "0\n0-1")] {
        let lab = lab_with_volume("1M", options);
        lab.run("online=/sys/devices/system/cpu/cpu1/online; echo 0 >$online; trap 'echo 1 >$online' EXIT; ublk-crypt refresh v");
        let server = lab.pid("v", "server");
        let masks = format!(
            "grep -l queue- /proc/{server}/task/*/status | xargs grep -h Cpus_allowed_list | cut -f2 | sort"
        );
        assert_eq!(lab.run(&masks), cpus);
    }
}

/// With the package installed, and a volume mounted on /data.
pub fn systemd_sleeps_while_a_service_waits_for_its_writes(lab: &Lab) {
    admin(
        lab,
        &format!(
            r#"{REHEARSE}; rehearse freezer; echo 3000 >/sys/power/pm_freeze_timeout
            systemd-run --unit=writer -p WorkingDirectory=/data sh -c 'for n in 1 2; do dd if=/dev/zero of=busy$n bs=4k count=9999 oflag=dsync & done; wait'
            await test -s /data/busy2; /usr/lib/systemd/systemd-sleep suspend
            [ $(cat /sys/power/suspend_stats/success)$(cat /sys/power/suspend_stats/fail) = 10 ]
            grep -x 0 /sys/fs/cgroup/system.slice/writer.service/cgroup.freeze
            systemctl stop writer; rm /data/busy?; echo none >/sys/power/pm_test"#
        ),
    );
}
