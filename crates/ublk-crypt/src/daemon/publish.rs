//! The files through which others find a ublk volume: its link, its udev name, and ublksrv's record.

use std::fs::{self, DirBuilder};
use std::io;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use serde_json::json;

use super::messages::Placement;
use super::registry::{SYSTEM_DIRECTORY, name_taken};
use super::{Name, Record};
use crate::failure::{Context, Result};
use crate::frontend::ublk::Disk;

const LINKS: &str = "/dev/ublk-crypt";
const UBLKSRV: &str = "/run/ublksrvd";

pub(super) fn link_path(name: &Name) -> PathBuf {
    Path::new(LINKS).join(&**name)
}

/// Our udev rules import this.
fn udev_path(disk: &Disk) -> PathBuf {
    format!("{SYSTEM_DIRECTORY}/.ublkb{}", disk.id).into()
}

fn ublksrv_path(disk: &Disk) -> PathBuf {
    format!("{UBLKSRV}/{}.pid", disk.id).into()
}

/// The link's target, as udev would write it.
fn link_target(disk: &Disk) -> PathBuf {
    format!("../ublkb{}", disk.id).into()
}

/// Before the disk starts, so that udev knows its name at the first event.
pub(super) fn name(name: &Name, disk: &Disk) -> Result<()> {
    let link = link_path(name);
    if link.exists() {
        return Err(name_taken(name));
    }
    let _ = fs::remove_file(&link);
    DirBuilder::new().recursive(true).mode(0o755).create(LINKS).context(LINKS)?;
    std::os::unix::fs::symlink(link_target(disk), &link).context(link.display())?;
    DirBuilder::new()
        .recursive(true)
        .mode(0o700)
        .create(SYSTEM_DIRECTORY)
        .context(SYSTEM_DIRECTORY)?;
    fs::write(udev_path(disk), format!("UBLK_CRYPT_NAME={name}\n")).context(SYSTEM_DIRECTORY)
}

/// What `ublk list`, `del` and `recover` read: a pid, and JSON from byte 32 on.
pub(super) fn for_ublksrv(
    record: &Record,
    disk: &Disk,
    threads: &[i32],
    placements: &[Placement],
) -> io::Result<()> {
    let queues = threads.iter().zip(placements).enumerate().map(|(index, (thread, placement))| {
        (
            index.to_string(),
            json!({ "qid": index, "tid": thread, "affinity": placement.cpus.to_string() }),
        )
    });
    let mut target = json!({ "name": "crypt", "type": 0, "volume": record.name, "dev_size": record.properties.size });
    let device = json!(record.location.device.to_string_lossy());
    // ublksrv has 512 bytes for the whole object.
    if device.to_string().len() < 256 {
        target["backing_file"] = device;
    }
    let description =
        json!({ "queues": queues.collect::<serde_json::Map<_, _>>(), "target": target });
    DirBuilder::new().recursive(true).mode(0o755).create(UBLKSRV)?;
    fs::write(
        ublksrv_path(disk),
        format!("{:\0<32}{description}\0", format!("{}\n", record.keeper_pid)),
    )
}

/// Leaves alone whatever a later disk with the same number has written.
pub(super) fn withdraw(name: &Name, disk: &Disk) {
    if fs::read_link(link_path(name)).is_ok_and(|target| target == link_target(disk)) {
        let _ = fs::remove_file(link_path(name));
    }
    for (path, mark) in [
        (udev_path(disk), format!("={name}\n")),
        (ublksrv_path(disk), format!("\"volume\":\"{name}\"")),
    ] {
        if fs::read_to_string(&path).is_ok_and(|text| text.contains(&mark)) {
            let _ = fs::remove_file(path);
        }
    }
}
