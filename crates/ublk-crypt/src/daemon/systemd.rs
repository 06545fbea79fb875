//! Fitting in with systemd, where it runs.

use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::process::Command;

use super::record::Record;

pub(super) fn manages_us() -> bool {
    nix::unistd::geteuid().is_root() && sd_notify::booted().unwrap_or(false)
}

/// Tells a `Type=notify` unit that it has started.
pub fn notify_ready() {
    let _ = sd_notify::notify(&[sd_notify::NotifyState::Ready]);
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
    fn paths_become_unit_names() {
        assert_eq!(escape_path("/dev/ublk-crypt/a.b".as_ref()), r"dev-ublk\x2dcrypt-a.b");
        let units: Vec<_> = mount_units("/srv//my %n/".as_ref()).collect();
        assert_eq!(units, [r"srv-my\x20\x25n.mount", "srv.mount"]);
    }
}
