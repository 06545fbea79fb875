//! The listening socket. Whoever connects reads plaintext, so it is private from the start.

use std::fs::{self, Permissions};
use std::io;
use std::os::unix::fs::{FileTypeExt, PermissionsExt};
use std::os::unix::net::{UnixDatagram, UnixListener};

use nix::sys::stat::{Mode, umask};
use serde::{Deserialize, Serialize};

use crate::error::IoContext;
use crate::frontend::error::{Error, Result};
use crate::sys::ExactPath;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct SocketSpec {
    pub path: ExactPath,
    pub owner: Option<u32>,
    pub group: Option<u32>,
    pub mode: u32,
}

impl SocketSpec {
    /// Removes the socket if nothing listens on it, and leaves any other file alone.
    pub fn remove_if_stale(&self) {
        // A datagram socket tells a live listener from none without becoming its client.
        let probe = UnixDatagram::unbound().and_then(|probe| probe.connect(&*self.path));
        if fs::symlink_metadata(&*self.path).is_ok_and(|found| found.file_type().is_socket())
            && probe.is_err_and(|error| error.kind() == io::ErrorKind::ConnectionRefused)
        {
            let _ = fs::remove_file(&*self.path);
        }
    }

    /// Changes the umask for a moment, so no other thread may be creating files.
    pub fn listen(&self) -> Result<UnixListener> {
        self.remove_if_stale();
        let usual = umask(Mode::from_bits_truncate(0o177));
        let bound = UnixListener::bind(&*self.path);
        umask(usual);
        let shown = self.path.display();
        let listener = match bound {
            Err(error) if error.kind() == io::ErrorKind::AddrInUse => {
                return Err(Error::PathTaken(self.path.to_path_buf()));
            }
            other => other.doing(format_args!("cannot listen on {shown}"))?,
        };
        if let Err(error) = self.grant_access() {
            let _ = fs::remove_file(&*self.path);
            Err(error).doing(format_args!("cannot set the owner and mode of {shown}"))?;
        }
        listener.set_nonblocking(true)?;
        Ok(listener)
    }

    /// The folder may be the VM user's, who could swap the socket for a link to any other file.
    fn grant_access(&self) -> io::Result<()> {
        let flags = nix::fcntl::OFlag::O_PATH
            | nix::fcntl::OFlag::O_NOFOLLOW
            | nix::fcntl::OFlag::O_CLOEXEC;
        let node = fs::File::from(nix::fcntl::open(&*self.path, flags, Mode::empty())?);
        if !node.metadata()?.file_type().is_socket() {
            return Err(io::Error::other("it was replaced"));
        }
        let pinned = crate::sys::file::path_of(&node);
        std::os::unix::fs::chown(&pinned, self.owner, self.group)?;
        fs::set_permissions(&pinned, Permissions::from_mode(self.mode))
    }
}
