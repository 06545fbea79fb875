//! Keeps `cryptsetup reencrypt` from moving data under an open volume, by holding its lock.

use std::fs::{self, DirBuilder, File};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::PathBuf;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::error::{Error, Result};
use crate::luks::Header;
use crate::sys::Fd;
use crate::sys::file::{is_still_at, lock_shared_within};

/// Where cryptsetup keeps its locks.
pub const LOCK_DIRECTORY: &str = "/run/cryptsetup";
/// Whoever removes a lock file holds it exclusively for a moment, as a re-encryption would.
const REMOVAL_TIME: Duration = Duration::from_secs(2);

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
        Self::take_at(path)
    }

    fn take_at(path: PathBuf) -> Result<Option<Self>> {
        loop {
            let Ok(lock) = File::options().append(true).create(true).mode(0o600).open(&path) else {
                return Ok(None);
            };
            // Shared, because copies of one image have one UUID.
            lock_shared_within(&lock, REMOVAL_TIME).ok_or(Error::Reencrypting)??;
            if is_still_at(&path, &lock)? {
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
            && is_still_at(&self.path, &file).unwrap_or(false)
        {
            let _ = fs::remove_file(&self.path);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn copies_that_come_and_go_neither_refuse_nor_unguard_each_other() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("lock");
        let cycle = || {
            for _ in 0..100_000 {
                let guard = ReencryptionGuard::take_at(path.clone()).unwrap().unwrap();
                std::thread::yield_now();
                assert!(is_still_at(&path, guard.lock.as_ref().unwrap()).unwrap());
            }
        };
        std::thread::scope(|scope| (0..3).for_each(|_| drop(scope.spawn(cycle))));
        assert!(!path.exists());
    }

    #[test]
    fn a_lasting_lock_is_taken_for_cryptsetups() {
        let file = tempfile::NamedTempFile::new().unwrap();
        file.as_file().lock().unwrap();
        let refusal = ReencryptionGuard::take_at(file.path().into()).unwrap_err();
        assert!(matches!(refusal, Error::Reencrypting) && file.path().exists());
    }
}
