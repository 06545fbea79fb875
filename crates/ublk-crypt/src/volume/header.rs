//! Reading a header from disk, in step with cryptsetup's locks.

use std::fs::{File, TryLockError};
use std::path::Path;
use std::time::Duration;

use nix::sys::stat::{major, minor};

use super::guard::LOCK_DIRECTORY;
use super::store::open_disk;
use crate::failure::{Context, Exit, Result};
use crate::luks::{self, Header, Source};
use crate::sys::file::FileId;
use crate::sys::retry_for;

const PATIENCE: Duration = Duration::from_secs(30);

/// The header with its keyslots, ready to unlock.
pub fn read(path: &Path) -> Result<Header> {
    while_locked(&open_disk(path, false, false)?, PATIENCE, Header::read)?.context(path.display())
}

/// The description alone.
pub fn describe(path: &Path) -> Result<Header> {
    while_locked(&open_disk(path, false, false)?, PATIENCE, Header::describe)?
        .context(path.display())
}

/// Reads under the lock that cryptsetup holds while it writes a header. The lock is dropped at
/// once, or `luksAddKey` would wait for it.
pub fn while_locked(
    file: &File,
    patience: Duration,
    read: fn(&dyn Source) -> Result<Header, luks::Error>,
) -> Result<Result<Header, luks::Error>> {
    let lock = match FileId::of(file)? {
        FileId::File { .. } => Some(file.try_clone()?),
        // The file exists only while a cryptsetup holds it, and only root can reach it.
        FileId::Block { device } => {
            File::open(format!("{LOCK_DIRECTORY}/L_{}:{}", major(device), minor(device))).ok()
        }
    };
    if let Some(lock) = &lock {
        retry_for(patience, || {
            (!matches!(lock.try_lock_shared(), Err(TryLockError::WouldBlock))).then_some(())
        })
        .ok_or_else(|| {
            Exit::Busy.because("another program has locked the header; try again when it is done")
        })?;
    }
    let header = read(file);
    if let Some(lock) = &lock {
        lock.unlock()?;
    }
    Ok(header)
}
