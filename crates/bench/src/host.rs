//! The machine that a race runs on.

use std::fs;
use std::path::Path;
use std::process::Command;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, LazyLock};
use std::time::Instant;

use anyhow::{Result, ensure};
use nix::sched::{CpuSet, sched_getaffinity};
use nix::sys::statfs::{TMPFS_MAGIC, statfs};
use nix::unistd::Pid;
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};

static INTERRUPTED: LazyLock<Arc<AtomicBool>> = LazyLock::new(Arc::default);

/// An interrupted race ends with an error, so that what it made is dropped and removed.
pub fn catch_interrupts() -> Result<()> {
    for signal in [SIGINT, SIGTERM, SIGHUP] {
        signal_hook::flag::register(signal, INTERRUPTED.clone())?;
    }
    Ok(())
}

pub fn check_interrupt() -> Result<()> {
    ensure!(!INTERRUPTED.load(Ordering::Relaxed), "interrupted");
    Ok(())
}

pub fn cpu_count() -> usize {
    std::thread::available_parallelism().map_or(1, usize::from)
}

pub fn allowed_cpus() -> Result<Vec<usize>> {
    let allowed = sched_getaffinity(Pid::from_raw(0))?;
    Ok((0..CpuSet::count()).filter(|&cpu| allowed.is_set(cpu) == Ok(true)).collect())
}

pub fn describe() -> Vec<(String, String)> {
    let cpuinfo = fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
    let field = |name| {
        cpuinfo
            .lines()
            .find_map(|line| Some(line.strip_prefix(name)?.split_once(": ")?.1))
            .unwrap_or("?")
    };
    let model = match cfg!(target_arch = "aarch64") {
        true => {
            format!("Arm (implementer {}, part {})", field("CPU implementer"), field("CPU part"))
        }
        false => format!("{} (family {})", field("model name"), field("cpu family")),
    };
    let cpu = format!("{} x {model}", cpu_count());
    vec![
        ("cpu".into(), cpu),
        (
            "kernel".into(),
            fs::read_to_string("/proc/sys/kernel/osrelease").unwrap_or_default().trim().into(),
        ),
        (
            "ublk-crypt".into(),
            format!("{}, {} engine", env!("CARGO_PKG_VERSION"), xts_engine::Backend::fastest()),
        ),
    ]
}

/// The first line of `PROGRAM --version`.
pub fn version_of(program: &str) -> Option<String> {
    let output = Command::new(program).arg("--version").output().ok()?;
    let text = String::from_utf8_lossy(&output.stdout);
    Some(text.lines().next()?.split(" flags:").next()?.to_owned())
}

pub fn is_tmpfs(path: &Path) -> bool {
    statfs(path).is_ok_and(|status| status.filesystem_type() == TMPFS_MAGIC)
}

pub fn storage_name(path: &Path) -> &'static str {
    if is_tmpfs(path) { "tmpfs" } else { "disk" }
}

/// Runs `work`, and returns the CPU seconds that the whole system used meanwhile.
pub fn with_system_cpu<T>(work: impl FnOnce() -> Result<T>) -> Result<(T, f64)> {
    // Busy time is sampled on ticks and misses short bursts. Idle and stolen time are measured.
    let unused = || -> Result<(f64, usize)> {
        let text = fs::read_to_string("/proc/stat")?;
        let fields: Vec<f64> =
            text.split_whitespace().skip(1).map_while(|field| field.parse().ok()).collect();
        Ok((
            (fields[3] + fields[4] + fields[7]) / 100.0,
            text.lines().filter(|line| line.starts_with("cpu")).count() - 1,
        ))
    };
    let (start, (before, cpus)) = (Instant::now(), unused()?);
    let result = work()?;
    Ok((result, (start.elapsed().as_secs_f64() * cpus as f64 - (unused()?.0 - before)).max(0.0)))
}
