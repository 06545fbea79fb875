//! Reading a header from disk, in step with cryptsetup's locks.

use std::fs::File;
use std::path::Path;
use std::time::Duration;

use nix::sys::stat::{major, minor};

use super::error::{Error, Result};
use super::guard::LOCK_DIRECTORY;
use super::network::flock_meets_claim;
use super::store::open_disk;
use crate::luks::{self, Header};
use crate::sys::file::{FileId, lock_shared_within};

pub const TIMEOUT: Duration = Duration::from_secs(30);

/// The header with its keyslots, ready to unlock.
pub fn read(path: &Path) -> Result<Header> {
    let file = open_disk(path, false, false)?;
    locked(&file, TIMEOUT, || Header::read(&file))?.map_err(Error::at(path))
}

/// The description alone.
pub fn describe(path: &Path) -> Result<Header> {
    let file = open_disk(path, false, false)?;
    locked(&file, TIMEOUT, || Header::describe(&file))?.map_err(Error::at(path))
}

/// Whether overwriting this could destroy a volume, even one that we cannot open.
pub fn is_luks(path: &Path) -> bool {
    open_disk(path, false, false).is_ok_and(|file| {
        !matches!(
            Header::describe(&file),
            Err(luks::Error::NotLuks | luks::Error::OtherFormat(_) | luks::Error::Reused(_))
        )
    })
}

/// Reads under the lock that cryptsetup holds while it writes a header. The lock is dropped at
/// once, or `luksAddKey` would wait for it.
pub fn locked<T>(file: &File, timeout: Duration, read: impl FnOnce() -> T) -> Result<T> {
    let lock = match FileId::of(file)? {
        // Our own claim would block it, as it does cryptsetup's.
        FileId::File { .. } if flock_meets_claim(file) => None,
        FileId::File { .. } => Some(file.try_clone()?),
        // The file exists only while a cryptsetup holds it, and only root can reach it.
        FileId::Block { device } => {
            File::open(format!("{LOCK_DIRECTORY}/L_{}:{}", major(device), minor(device))).ok()
        }
    };
    if lock.as_ref().is_some_and(|lock| lock_shared_within(lock, timeout).is_none()) {
        return Err(Error::HeaderLocked);
    }
    let header = read();
    if let Some(lock) = &lock {
        lock.unlock()?;
    }
    Ok(header)
}
