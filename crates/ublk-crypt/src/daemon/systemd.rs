//! Fitting in with systemd, where it runs.

use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::process::{Command, Stdio};

use super::lifecycle::Shutdown;
use super::record::Record;

pub(super) fn manages_us() -> bool {
    nix::unistd::geteuid().is_root() && sd_notify::booted().unwrap_or(false)
}

/// Tells a `Type=notify` unit that it has started.
pub fn notify_ready() {
    let _ = sd_notify::notify(&[sd_notify::NotifyState::Ready]);
}

/// How far the host has got with shutting down. `None` if systemd does not answer.
pub(super) fn shutdown() -> Option<Shutdown> {
    if !manages_us() {
        return Some(Shutdown::NotBegun);
    }
    // Process 1 becomes this program once it has no more units to stop.
    if std::fs::read("/proc/1/comm").is_ok_and(|name| name.starts_with(b"systemd-shutdow")) {
        return Some(Shutdown::AwaitsVolumes);
    }
    let mut list = Command::new("systemctl");
    list.args(["list-jobs", "--no-legend", "--full"]).env("SYSTEMD_COLORS", "0");
    let output = list.stdin(Stdio::null()).output().ok().filter(|it| it.status.success())?;
    Some(shutdown_by_jobs(&String::from_utf8_lossy(&output.stdout)))
}

/// Each line has a job's number, unit, type and state.
fn shutdown_by_jobs(list: &str) -> Shutdown {
    let jobs = || {
        list.lines().filter_map(|line| match line.split_whitespace().collect::<Vec<_>>()[..] {
            [_, unit, _, state] => Some((unit, state)),
            _ => None,
        })
    };
    let is_volume = |unit: &str| {
        unit.starts_with("ublk-crypt@")
            || unit.starts_with("ublk-crypt-") && unit.ends_with(".scope")
    };
    if !jobs().any(|(unit, _)| unit == "final.target") {
        Shutdown::NotBegun
    } else if jobs().any(|(unit, state)| state == "running" && !is_volume(unit)) {
        Shutdown::StopsOthers
    } else {
        Shutdown::AwaitsVolumes
    }
}

/// As `systemd-escape` does.
pub fn escape(text: &[u8]) -> String {
    let escape_byte = |(index, &byte): (usize, &u8)| match byte {
        b'/' => "-".to_owned(),
        b'.' if index > 0 => ".".to_owned(),
        _ if byte.is_ascii_alphanumeric() || b":_".contains(&byte) => char::from(byte).to_string(),
        _ => format!("\\x{byte:02x}"),
    };
    text.iter().enumerate().map(escape_byte).collect()
}

/// As `systemd-escape --path` does.
pub fn escape_path(path: &Path) -> String {
    let tidy: std::path::PathBuf = path.components().skip(1).collect();
    if tidy.as_os_str().is_empty() { "-".into() } else { escape(tidy.as_os_str().as_bytes()) }
}

/// The mount units that would hold `path`, whether or not they exist. Unlike a path, a unit's name
/// needs no quoting.
pub fn mount_units(path: &Path) -> impl Iterator<Item = String> {
    let units = path.ancestors().map(|folder| format!("{}.mount", escape_path(folder)));
    units.filter(|unit| unit != "-.mount" && unit.len() < 256)
}

/// A volume's unit stops after whatever is stacked on it, which its keeper waits for, and before
/// whatever it is stored on.
pub const STOP_ORDER: [&str; 3] = [
    "DefaultDependencies=no",
    "Conflicts=umount.target",
    "Before=umount.target blk-availability.service",
];

/// Killing a volume's processes would hang its users. libvirt gives guests five minutes to stop.
pub const STOP_SETTINGS: [&str; 3] =
    ["SendSIGKILL=no", "TimeoutStopSec=6min", "OOMPolicy=continue"];

/// Runs the rest of its command line in a unit of its own, out of reach of any login or plugin.
pub(super) fn scope_for(record: &Record) -> Command {
    let mut command = Command::new("systemd-run");
    // The process id keeps the name clear of a scope that systemd has not collected yet.
    let unit =
        format!("--unit=ublk-crypt-{:.200}-{}", escape(record.name.as_bytes()), std::process::id());
    command.args(["--scope", "--quiet", "--collect", "--slice=system.slice", &unit]);
    command.arg(format!("--description=Encrypted volume {}", record.name));
    let device = std::fs::canonicalize(&*record.location.device).unwrap_or_default();
    // `--property` takes a backslash as an escape.
    let after = mount_units(&device).map(|unit| format!("After={}", unit.replace('\\', "\\\\")));
    let fixed = STOP_ORDER.into_iter().chain(STOP_SETTINGS).map(String::from);
    command.args(fixed.chain(after).map(|property| format!("--property={property}")));
    command.arg("--");
    command
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_shutdown_awaits_only_volumes_once_no_other_job_runs() {
        let volumes =
            "7 ublk-crypt@a.service stop running\n 8 ublk-crypt-b-12.scope stop running\n";
        let ending = format!("{volumes}9 final.target start waiting\n10 srv.mount stop waiting\n");
        let busy = format!("{ending}11 ublk-crypt-plugin.service stop running\n");
        assert_eq!(shutdown_by_jobs(volumes), Shutdown::NotBegun);
        assert_eq!(shutdown_by_jobs(&busy), Shutdown::StopsOthers);
        assert_eq!(shutdown_by_jobs(&ending), Shutdown::AwaitsVolumes);
    }

    #[test]
    fn paths_become_unit_names() {
        assert_eq!(escape_path("/dev/ublk-crypt/a.b".as_ref()), r"dev-ublk\x2dcrypt-a.b");
        let units: Vec<_> = mount_units("/srv//my %n/".as_ref()).collect();
        assert_eq!(units, [r"srv-my\x20\x25n.mount", "srv.mount"]);
    }
}
