//! What is really mounted, here and in every container.

use std::collections::BTreeSet;
use std::fs;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use nix::sys::stat::makedev;

use crate::sys::unescape_octal;

/// Mounts, each as its filesystem's device number and its mount point. Unlike `stat`, this needs
/// no answer from a filesystem, which may be dead or waiting.
#[derive(Default)]
pub struct MountTable(Vec<(u64, PathBuf)>);

impl FromIterator<(u64, PathBuf)> for MountTable {
    fn from_iter<T: IntoIterator<Item = (u64, PathBuf)>>(mounts: T) -> Self {
        Self(mounts.into_iter().collect())
    }
}

impl MountTable {
    fn parse(mountinfo: &[u8]) -> Self {
        let mount = |line: &[u8]| {
            let mut fields = line.split(|&byte| byte == b' ');
            let (major, minor) = str::from_utf8(fields.nth(2)?).ok()?.split_once(':')?;
            let number = makedev(major.parse().ok()?, minor.parse().ok()?);
            Some((number, unescape_octal(fields.nth(1)?).into()))
        };
        mountinfo.split(|&byte| byte == b'\n').filter_map(mount).collect()
    }

    pub(super) fn own_namespace() -> io::Result<Self> {
        Ok(Self::parse(&fs::read("/proc/self/mountinfo")?))
    }

    pub(super) fn every_namespace() -> Self {
        let children = |folder: &Path| {
            fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path())
        };
        let (mut namespaces, mut mounts) = (BTreeSet::new(), Vec::new());
        // Threads too: `docker cp` mounts volumes in a namespace that only one thread is in.
        for thread in children("/proc".as_ref()).flat_map(|process| children(&process.join("task")))
        {
            let Ok(namespace) = fs::read_link(thread.join("ns/mnt")) else { continue };
            if !namespaces.contains(&namespace)
                && let Ok(table) = fs::read(thread.join("mountinfo"))
            {
                namespaces.insert(namespace);
                mounts.extend(Self::parse(&table).0);
            }
        }
        Self(mounts)
    }

    pub(super) fn at(&self, mount_point: &Path) -> Option<u64> {
        self.0.iter().rfind(|(_, place)| place == mount_point).map(|&(number, _)| number)
    }

    /// Our own mount does not count, nor its copies in namespaces that merely inherited it.
    pub(super) fn has_other_mount(&self, number: u64, own_mount_point: &Path) -> bool {
        let own = own_mount_point.as_os_str().as_bytes();
        self.0
            .iter()
            .any(|(it, place)| *it == number && !place.as_os_str().as_bytes().ends_with(own))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn inherited_copies_of_a_mount_are_not_users() {
        let own = Path::new("/run/my mounts/v");
        let copies = "30 1 259:1 / /run/my\\040mounts/v rw - ext4 /dev/ublkb0 rw\n\
                      31 1 259:1 / /host/run/my\\040mounts/v rw - ext4 /dev/ublkb0 rw\n";
        let (table, number) = (MountTable::parse(copies.as_bytes()), makedev(259, 1));
        assert!(table.at(own) == Some(number) && !table.has_other_mount(number, own));
        let used = format!("{copies}32 1 259:1 /_data /v rw - ext4 /dev/ublkb0 rw\n");
        assert!(MountTable::parse(used.as_bytes()).has_other_mount(number, own));
    }
}
