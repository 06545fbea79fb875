//! Keeps `cryptsetup reencrypt` from moving data under an open volume, by holding its lock.

use std::fs::{self, DirBuilder, File, TryLockError};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use crate::failure::{Exit, Result};
use crate::luks::Header;
use crate::sys::Fd;
use crate::sys::file::FileId;

/// Where cryptsetup keeps its locks.
pub const LOCK_DIRECTORY: &str = "/run/cryptsetup";

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ReencryptionGuard {
    path: PathBuf,
    lock: Option<Fd>,
}

impl ReencryptionGuard {
    /// `None` where there is no such lock: for LUKS1, and for users other than root.
    pub fn take(header: &Header) -> Result<Option<Self>> {
        if header.version != 2
            || !header.uuid.bytes().all(|byte| byte.is_ascii_hexdigit() || byte == b'-')
        {
            return Ok(None);
        }
        let path = PathBuf::from(format!("{LOCK_DIRECTORY}/LN_LUKS2-reencryption-{}", header.uuid));
        let _ = DirBuilder::new().mode(0o700).create(LOCK_DIRECTORY);
        loop {
            let Ok(lock) = File::options().append(true).create(true).mode(0o600).open(&path) else {
                return Ok(None);
            };
            // Shared, because copies of one image have one UUID.
            match lock.try_lock_shared() {
                Err(TryLockError::WouldBlock) => {
                    return Err(Exit::Busy.because(
                        "cryptsetup is re-encrypting this volume; wait until it is done",
                    ));
                }
                other => other.map_err(std::io::Error::from)?,
            }
            // The last holder removes the file, and may just have done so.
            if FileId::at(&path) == Some(FileId::of(&lock)?) {
                return Ok(Some(Self { path, lock: Some(Fd::new(lock)) }));
            }
        }
    }
}

impl Drop for ReencryptionGuard {
    fn drop(&mut self) {
        self.lock = None;
        if let Ok(file) = File::open(&self.path)
            && file.try_lock().is_ok()
        {
            let _ = fs::remove_file(&self.path);
        }
    }
}
