//! Finding a key by its name. Keys are the admin's: none is ever made up or stored here.

use std::fs::File;
use std::io::{self, ErrorKind};
use std::os::unix::fs::FileTypeExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use super::error::{Error, Result};
use crate::secret::keyring;
use crate::unlock::connect_as;
use crate::volumes::{self, Key, Label};

/// Less than the two minutes that engines wait, so that they hear why.
const SOCKET_TIMEOUT: Duration = Duration::from_secs(90);

pub struct Keys {
    /// Holds files and sockets.
    pub folder: PathBuf,
    /// The plugin's systemd credentials.
    pub credentials: PathBuf,
}

impl Keys {
    pub(super) fn get(&self, key: &Label, volume: &Label) -> Result<Key> {
        let missing = || Error::MissingKey { key: key.clone(), file: self.folder.join(&**key) };
        self.find(key, volume)?.ok_or_else(missing)
    }

    /// `None` if no source has the key. A source that fails is an error, since it may come back.
    pub(super) fn find(&self, key: &Label, volume: &Label) -> Result<Option<Key>> {
        let paths = [
            self.folder.join(&**key),
            self.credentials.join(format!("ublk-crypt.{key}")),
            self.credentials.join(&**key),
        ];
        for path in paths {
            let read = match path.metadata().map(|found| found.file_type()) {
                Ok(kind) if kind.is_file() => {
                    File::open(&path).map_err(Into::into).and_then(Key::read)
                }
                Ok(kind) if kind.is_socket() => ask(&path, volume),
                _ => continue,
            };
            return read.map(Some).map_err(|source| Error::UnreadableKey { path, source });
        }
        let secret = keyring::read(&format!("ublk-crypt:{key}")).or_else(|_| keyring::read(key));
        Ok(secret.ok().map(Key::new).transpose()?)
    }
}

/// Connects, and reads to the end.
fn ask(path: &Path, volume: &Label) -> Result<Key, volumes::Error> {
    let connect = |volume| connect_as(path, volume, Some(SOCKET_TIMEOUT));
    let stream = match connect(Some(&**volume)) {
        // The longest names do not fit in an address, and go without one.
        Err(error) if error.kind() == ErrorKind::InvalidFilename => connect(None),
        other => other,
    };
    let answer = stream.map_err(Into::into).and_then(Key::read);
    answer.map_err(|error| match error {
        volumes::Error::Io(error) if error.kind() == ErrorKind::WouldBlock => {
            let seconds = SOCKET_TIMEOUT.as_secs();
            io::Error::new(ErrorKind::TimedOut, format!("no answer within {seconds} s")).into()
        }
        error => error,
    })
}
