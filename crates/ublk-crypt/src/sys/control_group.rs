//! This process's place among the control groups.

use std::path::PathBuf;

use super::mounts::Mount;

/// The folders of our own group and of those above it, in the unified hierarchy. Ours is first.
pub fn own_and_ancestors() -> Vec<PathBuf> {
    let find = || {
        let groups = std::fs::read_to_string("/proc/self/cgroup").ok()?;
        let own = PathBuf::from(groups.lines().find_map(|line| line.strip_prefix("0::"))?);
        let mounts = Mount::all_of("self").ok()?;
        let mut hierarchies = mounts.iter().filter(|mount| mount.filesystem == "cgroup2");
        hierarchies.find_map(|mount| {
            let below = own.strip_prefix(&mount.root).ok()?;
            Some(below.ancestors().map(|group| mount.mount_point.join(group)).collect())
        })
    };
    find().unwrap_or_default()
}
