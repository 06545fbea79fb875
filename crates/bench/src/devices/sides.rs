//! The sides of the race, and how each is set up.

use std::fs;
use std::path::PathBuf;

use anyhow::Result;
use testkit::Lab;

use super::backing::Undo;
use crate::host;

pub const OURS: &str = "ublk-crypt";
pub const PLAIN: &str = "no encryption";
pub const DEFAULT: &str = "dm-crypt, default";
pub const INLINE: &str = "dm-crypt, no_workqueue";
/// Both on the submitter's CPU alone.
pub const OURS_CONFINED: &str = "ublk-crypt, one CPU";
pub const DEFAULT_CONFINED: &str = "dm-crypt, same_cpu_crypt";

pub struct Volume<'a> {
    pub store: &'a str,
    pub header: &'a str,
    /// Options for `ublk-crypt open`.
    pub tuning: &'a [String],
}

/// Returns the device to test, and how to take it down.
pub fn set_up<'a>(
    lab: &'a Lab,
    side: &str,
    volume: &Volume<'_>,
) -> Result<(PathBuf, Vec<Undo<'a>>)> {
    let Volume { store, header, tuning } = *volume;
    let name = format!("ublk-crypt-bench-{}-{store}", std::process::id());
    let unlock = format!("{name} -d key --header {header}");
    let mut undo = Vec::new();
    let device = match side {
        PLAIN => lab.path(store),
        OURS | OURS_CONFINED => {
            let confined = format!("--cpus={}", host::allowed_cpus()?[0]);
            let words = tuning.iter().chain((side == OURS_CONFINED).then_some(&confined));
            lab.write("tuning", words.map(|word| format!("{word}\0")).collect::<String>());
            let path =
                lab.try_run(&format!("xargs -0 -a tuning ublk-crypt open {store} {unlock}"))?;
            undo.push(Undo(lab, format!("ublk-crypt close {name}")));
            path.into()
        }
        _ => {
            let mut lower = store.to_owned();
            if lab.path(store).is_file() {
                lower = lab
                    .try_run(&format!("modprobe -q loop || true; losetup --find --show {store}"))?;
                undo.push(Undo(lab, format!("losetup -d {lower}")));
                // Not every filesystem allows it, and then we do without it too.
                lab.outcome(&format!("losetup --direct-io=on {lower}"));
            }
            let flags = match side {
                INLINE => "--perf-no_read_workqueue --perf-no_write_workqueue",
                DEFAULT_CONFINED => "--perf-same_cpu_crypt --perf-submit_from_crypt_cpus",
                _ => "",
            };
            lab.try_run(&format!("cryptsetup open {flags} {lower} {unlock}"))?;
            undo.insert(0, Undo(lab, format!("cryptsetup close {name}")));
            format!("/dev/mapper/{name}").into()
        }
    };
    lab.outcome("udevadm settle");
    Ok((device, undo))
}

/// The implementation that dm-crypt gets: the one with the highest priority.
pub fn kernel_xts_driver() -> Option<String> {
    let listing = fs::read_to_string("/proc/crypto").ok()?;
    let drivers = listing.split("\n\n").filter_map(|entry| {
        let field = |name| {
            entry.lines().find_map(|line| Some(line.strip_prefix(name)?.split_once(": ")?.1))
        };
        (field("name")? == "xts(aes)")
            .then_some((field("priority")?.parse::<u32>().ok()?, field("driver")?))
    });
    Some(drivers.max()?.1.to_owned())
}
