//! What is really mounted, here and in every container.

use std::collections::BTreeSet;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use nix::sys::stat::{major, minor};

pub(super) fn is_mount_point(path: &Path) -> bool {
    let device = |path: &Path| Some(fs::metadata(path).ok()?.dev());
    device(path).is_some_and(|own| Some(own) != path.parent().and_then(device))
}

/// Every mount in every mount namespace, as its device and its mount point.
pub(super) struct MountTable(BTreeSet<(String, String)>);

impl MountTable {
    pub fn read() -> Self {
        let children = |folder: &Path| {
            fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path())
        };
        let (mut namespaces, mut mounts) = (BTreeSet::new(), BTreeSet::new());
        // Threads too: `docker cp` mounts volumes in a namespace that only one thread is in.
        for thread in children("/proc".as_ref()).flat_map(|process| children(&process.join("task")))
        {
            let Ok(namespace) = fs::read_link(thread.join("ns/mnt")) else { continue };
            if !namespaces.contains(&namespace)
                && let Ok(table) = fs::read(thread.join("mountinfo"))
            {
                namespaces.insert(namespace);
                mounts.extend(String::from_utf8_lossy(&table).lines().filter_map(|line| {
                    let mut fields = line.split(' ').map(str::to_owned);
                    Some((fields.nth(2)?, fields.nth(1)?))
                }));
            }
        }
        Self(mounts)
    }

    /// Our own mount does not count, nor its copies in namespaces that merely inherited it.
    pub fn has_other_mount(&self, device: &Path, own_mount_point: &Path) -> bool {
        let Ok(number) = fs::metadata(device).map(|device| device.rdev()) else { return false };
        let wanted = format!("{}:{}", major(number), minor(number));
        self.0.iter().any(|(device, place)| {
            *device == wanted && !place.ends_with(&*own_mount_point.to_string_lossy())
        })
    }
}
