//! What the kernel says of the disk under a store.

use std::fs;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::sys::file::FileId;

/// How a client should shape its requests. A size of 0 is no advice.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct IoHints {
    pub minimum_io: u32,
    pub optimal_io: u32,
    pub rotational: bool,
}

#[derive(Debug, PartialEq, Eq)]
pub struct Topology {
    pub physical_block_size: u32,
    pub hints: IoHints,
    pub can_discard: bool,
    /// The kernel itself never flushes such a disk.
    pub write_through: bool,
}

/// A partition has these settings in its disk's folder.
pub(super) fn disk_folder(device: FileId) -> Option<PathBuf> {
    let folder = device.in_sysfs()?;
    Some(if folder.join("partition").exists() { folder.join("..") } else { folder })
}

pub(super) fn number_in(file: &Path) -> Option<u64> {
    fs::read_to_string(file).ok()?.trim().parse().ok()
}

impl Topology {
    /// A file takes only the rotation from its disk, as a loop device does.
    pub fn of(store: FileId, data_offset: u64) -> Self {
        let (FileId::Block { device } | FileId::File { device, .. }) = store;
        let queue = disk_folder(FileId::Block { device }).map(|disk| disk.join("queue"));
        let rotational = queue.as_ref().and_then(|it| number_in(&it.join("rotational"))) == Some(1);
        let queue = queue.filter(|_| matches!(store, FileId::Block { .. }));
        let number = |name| number_in(&queue.as_ref()?.join(name));
        let size = |name| number(name).and_then(|size| size.try_into().ok()).unwrap_or(0u32);
        Self {
            // Where the data starts inside a physical block, ours are not aligned with them.
            physical_block_size: size("physical_block_size")
                .min(1 << data_offset.trailing_zeros().min(31)),
            hints: IoHints {
                minimum_io: size("minimum_io_size"),
                optimal_io: size("optimal_io_size"),
                rotational,
            },
            can_discard: number("discard_max_bytes") != Some(0),
            write_through: queue
                .and_then(|queue| fs::read(queue.join("write_cache")).ok())
                .is_some_and(|mode| mode == b"write through\n"),
        }
    }
}
