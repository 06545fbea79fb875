//! Loop devices, through which others reach a store's bytes without its locks.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use super::locks::{CLAIM, placed};
use super::network::has_mandatory_locks;
use super::topology::{disk_folder, number_in};
use crate::sys::file::FileId;

struct LoopDevice {
    node: PathBuf,
    backing_path: PathBuf,
    backing: FileId,
    /// Of the backing file.
    bytes: Range<u64>,
    read_only: bool,
}

impl LoopDevice {
    fn at(folder: &Path) -> Option<Self> {
        let path = fs::read(folder.join("loop/backing_file")).ok()?;
        let backing_path = PathBuf::from(OsStr::from_bytes(path.strip_suffix(b"\n")?));
        let number = |name| number_in(&folder.join(name));
        let start = number("loop/offset")?;
        Some(Self {
            node: Path::new("/dev").join(folder.canonicalize().ok()?.file_name()?),
            backing: FileId::at(&backing_path)?,
            backing_path,
            bytes: start..start + 512 * number("size")?,
            read_only: number("ro")? == 1,
        })
    }

    fn all() -> impl Iterator<Item = Self> {
        let disks = fs::read_dir("/sys/block").into_iter().flatten().flatten();
        disks.filter_map(|disk| Self::at(&disk.path()))
    }

    fn on(backing: FileId) -> impl Iterator<Item = Self> {
        Self::all().filter(move |it| it.backing == backing)
    }

    fn is_claimed(&self) -> bool {
        let opened = File::options().read(true).custom_flags(libc::O_EXCL).open(&self.node);
        opened.is_err_and(|error| error.kind() == std::io::ErrorKind::ResourceBusy)
    }
}

/// Each one's node, and what backs it.
pub fn loop_devices() -> Vec<(PathBuf, FileId)> {
    LoopDevice::all().map(|it| (it.node, it.backing)).collect()
}

/// A loop device that is backed by the store. cryptsetup makes one for a file.
pub fn loop_device_on(store: FileId, writable_only: bool) -> Option<PathBuf> {
    LoopDevice::on(store).find(|it| !writable_only || !it.read_only).map(|it| it.node)
}

/// If the store is a loop device, or part of one: another name of its bytes that is in use.
pub(super) fn busy_alias(store: FileId, read_only: bool) -> Option<PathBuf> {
    let own = LoopDevice::at(&disk_folder(store)?)?;
    let is_locked = |file| {
        placed(CLAIM, has_mandatory_locks(&file)).would_conflict(&file, !read_only).unwrap_or(false)
    };
    if File::open(&own.backing_path).is_ok_and(is_locked) {
        return Some(own.backing_path);
    }
    let overlaps = |other: &LoopDevice| {
        other.node != own.node
            && other.bytes.start < own.bytes.end
            && own.bytes.start < other.bytes.end
    };
    let rivals = LoopDevice::on(own.backing).filter(overlaps);
    let mut rivals = rivals.filter(|other| !read_only || !other.read_only);
    rivals.find(LoopDevice::is_claimed).map(|other| other.node)
}
