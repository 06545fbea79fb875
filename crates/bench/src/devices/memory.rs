//! What an idle volume costs the machine, after it has been used hard.

use std::time::Duration;

use anyhow::{Context, Result};
use testkit::Lab;

use super::sides::{DEFAULT, OURS, Volume, set_up};
use crate::host;
use crate::report::Report;

/// Enough that the kernel's lists of free pages are only noise.
const VOLUMES: usize = 16;
/// Longer than a queue keeps its loans.
const REST: Duration = Duration::from_secs(3);
const LOAD: &str = "fio --name=load --direct=1 --ioengine=io_uring --iodepth=64 --rw=randrw --bssplit=4k/70:1M/30 --numjobs=2 --output=/dev/null";

fn available_mib() -> Result<f64> {
    std::thread::sleep(REST);
    let text = std::fs::read_to_string("/proc/meminfo")?;
    let figure = text.split("MemAvailable:").nth(1).and_then(|rest| rest.split_whitespace().next());
    // It leaves out the free pages that each CPU keeps at hand, of which there can be many.
    let zones = std::fs::read_to_string("/proc/zoneinfo")?;
    let counts = zones.lines().filter_map(|line| line.trim().strip_prefix("count:"));
    let at_hand: f64 = counts.filter_map(|count| count.trim().parse::<f64>().ok()).sum();
    let page = nix::unistd::sysconf(nix::unistd::SysconfVar::PAGE_SIZE)?.context("no page size")?;
    Ok((figure.context("no MemAvailable")?.parse::<f64>()? + at_hand * page as f64 / 1024.0)
        / 1024.0)
}

pub fn measure(lab: &Lab, tuning: &[String], report: &mut Report) -> Result<()> {
    lab.try_run(&format!("for n in $(seq 0 {VOLUMES}); do truncate -s 8M idle$n; done"))?;
    for side in [OURS, DEFAULT] {
        let open = |number| {
            host::check_interrupt()?;
            let volume = Volume { store: &format!("idle{number}"), header: "header-4096", tuning };
            let (device, undo) = set_up(lab, side, &volume)?;
            lab.try_run(&format!("{LOAD} --filename={}", device.display())).map(|_| undo)
        };
        // The first also brings in the program and the kernel's caches.
        let before = available_mib()?;
        let _first = open(0)?;
        let with_one = available_mib()?;
        let _others = (1..=VOLUMES).map(open).collect::<Result<Vec<_>>>()?;
        let each = (with_one - available_mib()?) / VOLUMES as f64;
        let target = if host::cpu_count() <= 2 { 4.0 } else { 8.0 };
        let verdict = format!(" ({} {target})", if each <= target { "meets" } else { "MISSES" });
        let (first, verdict) = (before - with_one, if side == OURS { &*verdict } else { "" });
        let figure = format!("{each:.1} MiB{verdict}; {first:.1} MiB for the first");
        report.note(&format!("memory per idle volume, {side}"), Some(figure));
    }
    Ok(())
}
