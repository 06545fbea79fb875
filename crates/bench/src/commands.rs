//! Races between whole commands: unlocking against cryptsetup, and copying against dd.

use std::path::Path;
use std::time::Instant;

use anyhow::{Result, ensure};
use testkit::Lab;

use crate::report::{Report, Summary};
use crate::{Settings, host};

const OURS: &str = "ublk-crypt";
const IMAGE_MIB: u32 = 1024;

/// The seconds that a command takes, and its peak memory in MiB.
pub fn time(lab: &Lab, script: &str) -> Result<(f64, f64)> {
    host::check_interrupt()?;
    let start = Instant::now();
    let pid = lab.command(script).spawn()?.id() as i32;
    let mut status = 0;
    // SAFETY: `rusage` is plain integers, and the call writes only to its two arguments.
    let usage = unsafe {
        let mut usage: libc::rusage = std::mem::zeroed();
        ensure!(
            libc::wait4(pid, &mut status, 0, &mut usage) == pid && status == 0,
            "`{script}` failed"
        );
        usage
    };
    Ok((start.elapsed().as_secs_f64(), usage.ru_maxrss as f64 / 1024.0))
}

/// Memory that was freed long ago is slow to touch in some VMs, so neither side is always first.
pub fn in_turn<T>(mut sides: [T; 2], round: u32) -> [T; 2] {
    sides.rotate_left(round as usize % 2);
    sides
}

pub fn unlock(settings: &Settings) -> Result<Report> {
    let title = "open --test-passphrase, on headers with cryptsetup's own costs; median round";
    let mut report = Report::new("unlock", title, &["seconds", "peak MiB"], Summary::MedianTime);
    report.note("peer", host::version_of("cryptsetup"));
    let lab = Lab::on_disk();
    let cases = [
        ("argon2id", ""),
        ("argon2id, 32 MiB", "--pbkdf-memory 32768 --pbkdf-force-iterations 4"),
        ("argon2i", "--pbkdf argon2i"),
        ("pbkdf2-sha256", "--pbkdf pbkdf2"),
        ("pbkdf2-sha512", "--pbkdf pbkdf2 --hash sha512"),
        ("pbkdf2-sha1, LUKS1", "--type luks1 --hash sha1"),
    ];
    for (case, options) in cases.into_iter().filter(|(case, _)| settings.wants(case)) {
        lab.try_run(&format!(
            "truncate -s 32M image; cryptsetup luksFormat -q -d key {options} image"
        ))?;
        report.note(
            case,
            lab.json("ublk-crypt inspect image --json")["keyslots"][0]["kdf"]
                .as_str()
                .map(Into::into),
        );
        for round in settings.rounds(6) {
            for program in in_turn([OURS, "cryptsetup"], round) {
                let (seconds, memory) =
                    time(&lab, &format!("exec {program} open --test-passphrase -d key image"))?;
                report.record(case, program, vec![seconds, memory]);
            }
        }
        report.compare(case, OURS, "cryptsetup", Some(1.0));
    }
    Ok(report)
}

pub fn transfer(settings: &Settings, dir: &Path) -> Result<Report> {
    let storage = host::storage_name(dir);
    let title = format!("Copying {IMAGE_MIB} MiB on {storage}, flush included; best round");
    let mut report =
        Report::new(format!("transfer-{storage}"), title, &["MB/s", "peak MiB"], Summary::Highest);
    let lab = Lab::within(dir)?;
    lab.try_run(&format!("format image {IMAGE_MIB}M; head -c {IMAGE_MIB}M /dev/urandom >plain; ublk-crypt import -q plain image -d key"))?;
    let (export, import) = ("ublk-crypt export image -d key", "ublk-crypt import -q -d key");
    let (read, write) = (
        "dd status=none bs=1M if=image skip=2",
        "dd status=none bs=1M of=image seek=2 conv=notrunc,fsync",
    );
    let (cached, cold) = (
        "cat image plain >/dev/null",
        "sync; for file in image plain; do dd if=$file iflag=nocache count=0 status=none; done",
    );
    let cases = [
        ("export, cached", cached, format!("{export} out"), format!("{read} of=out conv=fsync")),
        ("export, cold", cold, format!("{export} out"), format!("{read} of=out conv=fsync")),
        (
            "export to a pipe",
            cached,
            format!("{export} - | cat >/dev/null"),
            format!("{read} | cat >/dev/null"),
        ),
        ("import, cached", cached, format!("{import} plain image"), format!("{write} if=plain")),
        ("import, cold", cold, format!("{import} plain image"), format!("{write} if=plain")),
        (
            "import from a pipe",
            cached,
            format!("cat plain | {import} - image"),
            format!("cat plain | {write} iflag=fullblock"),
        ),
    ];
    for (case, prepare, ours, theirs) in cases.iter().filter(|(case, ..)| settings.wants(case)) {
        if *prepare == cold && host::is_tmpfs(dir) {
            continue;
        }
        for round in settings.rounds(7) {
            for (side, script) in in_turn([(OURS, ours), ("dd", theirs)], round) {
                lab.try_run(&format!("rm -f out; {prepare}"))?;
                let (seconds, memory) = time(&lab, script)?;
                report.record(case, side, vec![f64::from(IMAGE_MIB) * 1.048576 / seconds, memory]);
            }
        }
        report.compare(case, OURS, "dd", Some(0.8));
    }
    Ok(report)
}
