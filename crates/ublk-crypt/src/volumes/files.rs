//! Durable changes to files and folders.

use std::fs::{self, DirBuilder, File};
use std::io;
use std::ops::Range;
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::Path;

use nix::fcntl::{FallocateFlags, fallocate};
use nix::sys::statvfs::fstatvfs;

use super::error::{Error, Result};
use super::label::Label;
use crate::error::IoContext;
use crate::volume::{Access, Store, StoreCopy, header, open_disk};

pub(crate) fn private_folder(path: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(path).doing(path.display())
}

pub(super) fn private_file(path: &Path) -> io::Result<File> {
    File::options().write(true).create_new(true).mode(0o600).open(path).doing(path.display())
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
        check_room(file, new - old)?;
        reserve(file, old..new)?;
    }
    Ok(file.set_len(new).and_then(|()| file.sync_all()).doing("cannot extend the volume's file")?)
}

/// Trying anyway would fill the disk for everyone for a moment.
pub(super) fn check_room(on: &File, needed: u64) -> Result<()> {
    let space = fstatvfs(on).doing("cannot measure the free space")?;
    match space.blocks_available() * space.fragment_size() {
        free if needed > free => Err(Error::NoSpace { needed, free }),
        _ => Ok(()),
    }
}

/// Leaves the length as it is. That changes in one step, so that a crash leaves whole sectors.
pub(super) fn reserve(file: &File, range: Range<u64>) -> Result<()> {
    let (start, len) = (range.start as i64, (range.end - range.start) as i64);
    let reserved = fallocate(file, FallocateFlags::FALLOC_FL_KEEP_SIZE, start, len);
    if reserved.is_err() {
        file.set_len(file.metadata()?.len())?;
    }
    Ok(reserved.doing("cannot reserve the volume's space; sparse=true does without")?)
}

/// Copies a LUKS file or device that nobody is writing to, and keeps it so meanwhile.
pub(super) fn copy_locked(image: &Path, target: &File) -> Result<()> {
    let (_claim, source) = (Store::claim(image, true)?, open_disk(image, false, false)?);
    let (mut copy, mut done) = (StoreCopy::new(&source, Access::Buffered, target)?, 0);
    // cryptsetup may be changing a key.
    header::locked(&source, header::TIMEOUT, || {
        while done < copy.size() {
            let range = copy.next_range(done, copy.size());
            done = range.end;
            copy.copy(range)?;
        }
        target.sync_all().doing("cannot flush the snapshot")
    })??;
    Ok(())
}
