//! Finding a key by its name. Keys are the admin's: none is ever made up or stored here.

use std::fs::File;
use std::io::{self, ErrorKind};
use std::net::Shutdown;
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileTypeExt;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::time::Duration;

use nix::sys::socket::{AddressFamily, SockFlag, SockType, UnixAddr, bind, connect, socket};

use super::error::{Error, Result};
use crate::secret::keyring;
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
    let answer = connect_for(volume, path).map_err(Into::into).and_then(Key::read);
    answer.map_err(|error| match error {
        volumes::Error::Io(error) if error.kind() == ErrorKind::WouldBlock => {
            let seconds = SOCKET_TIMEOUT.as_secs();
            io::Error::new(ErrorKind::TimedOut, format!("no answer within {seconds} s")).into()
        }
        error => error,
    })
}

/// As with crypttab, our own address tells the service which volume the key is for.
fn connect_for(volume: &Label, path: &Path) -> io::Result<UnixStream> {
    let own = socket(AddressFamily::Unix, SockType::Stream, SockFlag::SOCK_CLOEXEC, None)?;
    let stream = UnixStream::from(own);
    stream.set_read_timeout(Some(SOCKET_TIMEOUT))?;
    // This also limits the wait for a place in the service's backlog.
    stream.set_write_timeout(Some(SOCKET_TIMEOUT))?;
    let unique = nix::sys::stat::fstat(&stream)?.st_ino;
    // The longest names do not fit in an address, and go without one.
    if let Ok(name) = UnixAddr::new_abstract(format!("{unique:x}/cryptsetup/{volume}").as_bytes()) {
        bind(stream.as_raw_fd(), &name)?;
    }
    connect(stream.as_raw_fd(), &UnixAddr::new(path)?)?;
    stream.shutdown(Shutdown::Write)?;
    Ok(stream)
}
