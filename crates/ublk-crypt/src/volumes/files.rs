//! Durable changes to files and folders.

use std::fs::{self, DirBuilder, File};
use std::io;
use std::os::unix::fs::DirBuilderExt;
use std::path::Path;

use nix::fcntl::{FallocateFlags, fallocate};
use nix::sys::statvfs::fstatvfs;

use super::error::{Error, Result};
use super::label::Label;
use crate::error::IoContext;

pub(crate) fn private_folder(path: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(path).doing(path.display())
}

/// The names that entries of `folder` have after `prefix`, in order.
pub(crate) fn labels_in(folder: &Path, prefix: &str) -> io::Result<Vec<Label>> {
    let entries = fs::read_dir(folder).doing(folder.display())?.flatten();
    let mut names: Vec<_> = entries
        .filter_map(|entry| entry.file_name().to_str()?.strip_prefix(prefix)?.parse().ok())
        .collect();
    names.sort();
    Ok(names)
}

pub(super) fn rename_durably(from: &Path, to: &Path) -> io::Result<()> {
    fs::rename(from, to)?;
    File::open(to.parent().unwrap_or(to))?.sync_all()
}

/// Unless the file is sparse, the new space is reserved.
pub(super) fn extend(file: &File, new: u64, sparse: bool) -> Result<()> {
    let old = file.metadata()?.len();
    if new <= old {
        return Ok(());
    }
    if !sparse {
        // Trying anyway would fill the disk for everyone for a moment.
        let space = fstatvfs(file).doing("cannot measure the free space")?;
        let (needed, free) = (new - old, space.blocks_available() * space.fragment_size());
        if needed > free {
            return Err(Error::NoSpace { needed, free });
        }
        // The length changes in one step afterwards, so that a crash leaves whole sectors.
        let reserved =
            fallocate(file, FallocateFlags::FALLOC_FL_KEEP_SIZE, old as i64, needed as i64);
        if reserved.is_err() {
            file.set_len(old)?;
        }
        reserved.doing("cannot reserve the volume's space; sparse=true does without")?;
    }
    Ok(file.set_len(new).and_then(|()| file.sync_all()).doing("cannot extend the volume's file")?)
}
