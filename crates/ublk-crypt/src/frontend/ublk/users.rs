//! Finding out whether a disk is in use. The kernel would stop it all the same.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::time::Duration;

use crate::error::IoContext;
use crate::frontend::error::{Error, Result};
use crate::frontend::stack::Stack;
use crate::sys::file::FileId;
use crate::sys::retry_until_ok;

/// udev opens a disk for a moment after each change.
const PROBE_TIME: Duration = Duration::from_secs(1);

/// Proves the disk unused. The file returned keeps it from being mounted.
pub(super) fn claim_if_unused(path: &Path, wait_briefly: bool) -> Result<File> {
    retry_until_ok(if wait_briefly { PROBE_TIME } else { Duration::ZERO }, || claim(path))
}

fn claim(path: &Path) -> Result<File> {
    let in_kernel = || Stack::on(path).describe_user().map(Error::InUse);
    let disk = match File::options().read(true).custom_flags(libc::O_EXCL).open(path) {
        Err(error) if error.kind() == io::ErrorKind::ResourceBusy => {
            let unseen =
                "it is mounted in a container, or held by ZFS or the like; release it first";
            return Err(in_kernel()
                .or_else(|| open_in_process(path))
                .unwrap_or(Error::InUse(unseen.into())));
        }
        other => other.doing(path.display())?,
    };
    // A loop device does not claim what backs it.
    in_kernel().or_else(|| open_in_process(path)).map_or(Ok(disk), Err)
}

fn open_in_process(path: &Path) -> Option<Error> {
    let pid = opener(&with_partitions(path))?;
    let name = fs::read_to_string(format!("/proc/{pid}/comm")).unwrap_or_default();
    Some(Error::InUse(format!("process {pid} ({}) has it open; end that first", name.trim_end())))
}

/// Unlike a claim, this does not open the disk, so it cannot get in the way of a mount.
pub(super) fn is_in_use(path: &Path) -> bool {
    Stack::on(path).describe_user().is_some() || open_in_process(path).is_some()
}

fn with_partitions(path: &Path) -> Vec<FileId> {
    let name = path.file_name().unwrap_or_default();
    let children = fs::read_dir(Path::new("/sys/block").join(name)).into_iter().flatten().flatten();
    let partitions = children.filter(|child| child.path().join("partition").exists());
    let paths = partitions.map(|partition| path.with_file_name(partition.file_name()));
    paths.chain([path.to_owned()]).filter_map(|path| FileId::at(&path)).collect()
}

/// Another process that has one of the devices open. O_EXCL notices only exclusive openers.
fn opener(devices: &[FileId]) -> Option<u32> {
    let processes = fs::read_dir("/proc").ok()?.flatten();
    let pids = processes.filter_map(|entry| entry.file_name().to_str()?.parse().ok());
    pids.filter(|&pid| pid != std::process::id()).find(|pid| {
        fs::read_dir(format!("/proc/{pid}/fd")).into_iter().flatten().flatten().any(|link| {
            // Following any other link could wait on a dead network filesystem.
            fs::read_link(link.path()).is_ok_and(|target| target.starts_with("/dev"))
                && FileId::at(&link.path()).is_some_and(|id| devices.contains(&id))
        })
    })
}
