//! The files through which others find a ublk volume: its link, its udev name, and ublksrv's record.

use std::fs::{self, DirBuilder};
use std::io;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use serde_json::json;

use super::disk::Disk;
use crate::error::IoContext;
use crate::frontend::error::{Error, Result};
use crate::frontend::interface::Takeover;

/// Root's runtime directory, where our udev rules look.
pub const RUNTIME_DIRECTORY: &str = "/run/ublk-crypt";
pub const LINKS: &str = "/dev/ublk-crypt";
pub const MAPPER_LINKS: &str = "/dev/mapper";
const UBLKSRV: &str = "/run/ublksrvd";

/// The first is the one that its user was given.
fn links(name: &str, disk: &Disk) -> Vec<PathBuf> {
    let folders = disk.in_mapper.then_some(MAPPER_LINKS).into_iter().chain([LINKS]);
    folders.map(|folder| Path::new(folder).join(name)).collect()
}

pub(super) fn path(name: &str, disk: &Disk) -> PathBuf {
    links(name, disk).swap_remove(0)
}

/// Our udev rules import this.
fn udev_path(disk: &Disk) -> PathBuf {
    format!("{RUNTIME_DIRECTORY}/.ublkb{}", disk.id).into()
}

fn ublksrv_path(disk: &Disk) -> PathBuf {
    format!("{UBLKSRV}/{}.pid", disk.id).into()
}

/// The link's target, as udev would write it.
fn link_target(disk: &Disk) -> PathBuf {
    format!("../ublkb{}", disk.id).into()
}

/// Before the disk starts, so that udev knows its name at the first event.
pub(super) fn name(name: &str, uuid: &str, disk: &Disk) -> Result<()> {
    for link in links(name, disk) {
        if link.exists() {
            return Err(Error::PathTaken(link));
        }
        let _ = fs::remove_file(&link);
        let folder = link.parent().expect("it was joined to one");
        DirBuilder::new().recursive(true).mode(0o755).create(folder).doing(folder.display())?;
        std::os::unix::fs::symlink(link_target(disk), &link).doing(link.display())?;
    }
    DirBuilder::new()
        .recursive(true)
        .mode(0o700)
        .create(RUNTIME_DIRECTORY)
        .doing(RUNTIME_DIRECTORY)?;
    // A header's UUID field can hold any text.
    let is_plain = uuid.bytes().all(|byte| byte.is_ascii_hexdigit() || byte == b'-');
    let uuid = if is_plain { uuid } else { "" };
    let in_mapper = if disk.in_mapper { "UBLK_CRYPT_MAPPER=1\n" } else { "" };
    let properties = format!("UBLK_CRYPT_NAME={name}\nUBLK_CRYPT_UUID={uuid}\n{in_mapper}");
    Ok(fs::write(udev_path(disk), properties).doing(RUNTIME_DIRECTORY)?)
}

/// What `ublk list`, `del` and `recover` read: a pid, and JSON from byte 32 on.
pub(super) fn for_ublksrv(disk: &Disk, volume: &Takeover<'_>) -> io::Result<()> {
    let workers = volume.workers.iter().take(disk.shape.queues.into());
    let queues = workers.enumerate().map(|(index, (thread, placement))| {
        (
            index.to_string(),
            json!({ "qid": index, "tid": thread, "affinity": placement.cpus.to_string() }),
        )
    });
    let mut target = json!({ "name": "crypt", "type": 0, "volume": volume.name, "dev_size": volume.properties.size });
    let device = json!(volume.store.to_string_lossy());
    // ublksrv has 512 bytes for the whole object.
    if device.to_string().len() < 256 {
        target["backing_file"] = device;
    }
    let description =
        json!({ "queues": queues.collect::<serde_json::Map<_, _>>(), "target": target });
    DirBuilder::new().recursive(true).mode(0o755).create(UBLKSRV)?;
    fs::write(
        ublksrv_path(disk),
        format!("{:\0<32}{description}\0", format!("{}\n", std::process::id())),
    )
}

/// Leaves alone whatever a later disk with the same number has written.
pub(super) fn withdraw(name: &str, disk: &Disk) {
    for link in links(name, disk) {
        if fs::read_link(&link).is_ok_and(|target| target == link_target(disk)) {
            let _ = fs::remove_file(link);
        }
    }
    for (path, mark) in [
        (udev_path(disk), format!("_NAME={name}\n")),
        (ublksrv_path(disk), format!("\"volume\":\"{name}\"")),
    ] {
        if fs::read_to_string(&path).is_ok_and(|text| text.contains(&mark)) {
            let _ = fs::remove_file(path);
        }
    }
}
