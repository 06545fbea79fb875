//! Tests against real kernels, in the guest of `scripts/guest`.
//!
//! The tests in this file boot a guest, and run this same program inside it on the ignored tests of
//! some modules. So those share a boot, and never run on the host. Tests start in the order of their
//! names, so short ones are named to come after `systemd`, the last of the long ones.

mod containers;
mod csi;
mod failing_stores;
mod full_store;
mod interop;
mod interruptions;
mod launcher;
mod lifecycle;
mod memory;
mod namespaces;
mod nfs;
mod plugin;
mod power;
mod quiesce;
mod recovery;
mod shared_stores;
mod shortages;
mod snapshots;
mod stalls;
mod stores;
mod swap;
mod systemd;
mod ublksrv;
mod virtual_machine;
mod vm_migration;

use std::ffi::OsStr;
use std::path::Path;
use std::process::Command;

use testkit::Lab;

const GUEST: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/scripts/guest");

/// Where the ublk driver, or what we ask of it, differs between kernels.
const ON_EVERY_KERNEL: &[&str] = &[
    "interop::fio",
    "interruptions::a_kill",
    "interruptions::close_without",
    "interruptions::some_steps",
    "launcher::a_device",
    "launcher::without_recovery",
    "lifecycle::a_volume",
    "namespaces::the_end",
    "power::a_cpu",
    "recovery::a_server_that",
    "recovery::force",
    "recovery::refresh",
    "recovery::resize",
    "recovery::twenty",
    "stores::a_disk",
    "stores::a_slow",
];

/// The other tests run once, and are divided so that both boots take about as long.
#[test]
fn linux_6_12() {
    let own = [
        "failing_stores::",
        "interruptions::the_servers_death",
        "launcher::",
        "namespaces::without",
        "recovery::",
        "shared_stores::",
        "shortages::",
        "stalls::",
        "swap::only",
    ];
    boot(&["--kernel", "stable"], &[ON_EVERY_KERNEL, &own].concat());
}

#[test]
fn linux_backports() {
    let own = [
        "csi::",
        "full_store::",
        "interop::",
        "lifecycle::",
        "memory::a_volume",
        "memory::keys",
        "memory::secrets",
        "namespaces::a_number",
        "nfs::",
        "quiesce::",
        "snapshots::",
        "stores::a_second",
        "stores::a_store_with",
        "stores::an_image",
    ];
    boot(&["--kernel", "backports"], &[ON_EVERY_KERNEL, &own].concat());
}

#[test]
#[cfg_attr(not(has_ublksrv), ignore = "UBLK_CRYPT_TEST_UBLK is not set")]
fn with_a_real_ublksrv() {
    let ublk = std::fs::canonicalize(std::env::var_os("UBLK_CRYPT_TEST_UBLK").unwrap()).unwrap();
    let folder = ublk.parent().unwrap().to_str().unwrap();
    for kernel in ["stable", "backports"] {
        boot(&["--kernel", kernel, "--share", folder], &["ublksrv::"]);
    }
}

#[test]
fn with_little_memory() {
    let host = Lab::on_disk();
    host.run("truncate -s 402M disk");
    let disk = host.path("disk").into_os_string().into_string().unwrap();
    let small =
        |kernel| ["--kernel", kernel, "--memory", "256", "--timeout", "600", "--disk", &disk];
    boot(&small("stable"), &["memory::heavy", "swap::twenty"]);
    boot(&small("backports"), &["swap::twenty"]);
}

/// Linux patches its own code whenever, say, fio makes a ring beside ours.
#[test]
fn the_guest_survives_patching_its_kernel() {
    boot(&["--kernel", "backports"], &["inside_patches_code_that_the_other_cpu_runs"]);
}

#[test]
#[ignore = "runs in the guest"]
fn inside_patches_code_that_the_other_cpu_runs() {
    lab().run(
        "taskset -c 1 sh -c 'dd if=/dev/zero bs=1 | dd of=/dev/null bs=1 & sleep 5; kill $!' &
         taskset -cp 0 $$; switch=/proc/sys/kernel/sched_schedstats
         while kill -0 $! 2>/dev/null; do echo 1 >$switch; echo 0 >$switch; done",
    );
}

/// Runs the ignored tests whose names contain any of `filters` in a new guest.
fn boot<S: AsRef<OsStr>>(options: &[S], filters: &[&str]) {
    let mut guest = Command::new(GUEST);
    guest.args(["--timeout", "2400"]).args(options);
    let output = guest
        .arg("--")
        .arg(std::env::current_exe().unwrap())
        .args(["--ignored", "--test-threads=1", "--color=never"])
        .args(filters)
        .output()
        .unwrap();
    let report = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    assert!(output.status.success() && report.contains("test result: ok"), "{report}");
    for filter in filters {
        let ran = report.lines().any(|line| line.starts_with("test ") && line.contains(filter));
        assert!(ran, "no test matches {filter}: {report}");
    }
    // Written directly, because the test harness would hide `println!`.
    std::io::Write::write_all(
        &mut std::io::stderr(),
        report.replace("test result", "guest result").as_bytes(),
    )
    .unwrap();
}

fn assert_in_guest() {
    assert!(
        Path::new("/guest/run").exists(),
        "this test changes its machine, and runs only in scripts/guest"
    );
}

/// A lab on the guest's disk, with a folder `mnt`.
fn lab() -> Lab {
    assert_in_guest();
    let lab = Lab::on_disk();
    lab.run("mkdir mnt");
    lab
}

/// A lab with a new volume in the file `image`, open as `v`, and linked as `disk`.
fn lab_with_volume(size: &str, options: &str) -> Lab {
    let lab = lab();
    lab.run(&format!(
        r#"format image {size}; ln -s "$(ublk-crypt open image v -d key {options})" disk"#
    ));
    lab
}

/// Counts the boots of a guest that has run this, from 0.
fn boot_number() -> u64 {
    let lab = lab();
    lab.run("echo >>/boots; sync; wc -l </boots").parse::<u64>().unwrap() - 1
}

/// Never returns. The guest runs the same tests again when it is back.
fn restart(command: &str) -> ! {
    assert!(Command::new("sh").args(["-c", command]).status().unwrap().success());
    loop {
        std::thread::park();
    }
}

fn is_old_kernel() -> bool {
    std::fs::read_to_string("/proc/sys/kernel/osrelease").unwrap().starts_with("6.12.")
}

/// Random reads and writes of mixed sizes with verification, on every CPU and so every queue.
const FIO: &str = "fio --name=verify --direct=1 --ioengine=io_uring --iodepth=32 --rw=randrw --bsrange=4k-768k --bssplit=4k/60:12k/20:68k/15:768k/5 \
    --verify=crc32c --verify_backlog=64 --verify_fatal=1 --verify_state_save=0 --numjobs=2 --cpus_allowed=0,1 --cpus_allowed_policy=split";

/// Keeps fio verifying files in `mnt` while `upset` runs. Any error or wrong byte panics.
fn under_load(lab: &Lab, upset: impl FnOnce()) {
    let script = format!(
        "until [ -e stop ]; do {FIO} --directory=mnt --size=12M --loops=3 --fsync=50 >fio.log; done"
    );
    lab.run("rm -f stop");
    let mut load = lab.command(&script).spawn().unwrap();
    lab.run("await test -s mnt/verify.1.0");
    let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(upset));
    lab.write("stop", "");
    if let Err(panic) = outcome {
        lab.outcome("ublk-crypt close --force v");
        std::panic::resume_unwind(panic);
    }
    assert!(load.wait().unwrap().success(), "{}", lab.run("cat fio.log"));
}

/// Installs the package that `scripts/package` built.
fn install_package(lab: &Lab) {
    lab.run(&format!("dpkg -i '{}'", package().display()));
}

fn package() -> std::path::PathBuf {
    let folder = testkit::program().ancestors().nth(2).unwrap().to_owned();
    let architecture = if cfg!(target_arch = "aarch64") { "arm64" } else { "amd64" };
    let package =
        folder.join(format!("ublk-crypt_{}_{architecture}.deb", env!("CARGO_PKG_VERSION")));
    assert!(package.exists(), "run scripts/package first");
    package
}

/// Runs a script with the installed program and the system's runtime directory, as an admin would.
#[track_caller]
fn admin(lab: &Lab, script: &str) -> String {
    lab.run(&as_admin(script))
}

fn as_admin(script: &str) -> String {
    format!("unset UBLK_CRYPT_RUNTIME_DIR; PATH=/usr/sbin:/usr/bin; {script}")
}
