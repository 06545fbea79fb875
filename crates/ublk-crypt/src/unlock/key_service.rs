//! Asking a socket for a key, as crypttab(5) describes.

use std::io::{self, ErrorKind};
use std::net::Shutdown;
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::Duration;

use nix::sys::socket::{AddressFamily, SockFlag, SockType, UnixAddr, bind, connect, socket};

/// The service learns from our address which `volume` the key is for. A name that does not fit in
/// an address is an error of the kind `InvalidFilename`.
pub fn connect_as(
    path: &Path,
    volume: Option<&str>,
    timeout: Option<Duration>,
) -> io::Result<UnixStream> {
    let own = socket(AddressFamily::Unix, SockType::Stream, SockFlag::SOCK_CLOEXEC, None)?;
    let stream = UnixStream::from(own);
    stream.set_read_timeout(timeout)?;
    // This also limits the wait for a place in the service's backlog.
    stream.set_write_timeout(timeout)?;
    if let Some(volume) = volume {
        // The inode number of a socket is unique, so no other client has this address.
        let unique = nix::sys::stat::fstat(&stream)?.st_ino;
        let address = UnixAddr::new_abstract(format!("{unique:x}/cryptsetup/{volume}").as_bytes());
        let too_long = "the volume's name is too long for a socket's address";
        let address = address.map_err(|_| io::Error::new(ErrorKind::InvalidFilename, too_long))?;
        bind(stream.as_raw_fd(), &address)?;
    }
    connect(stream.as_raw_fd(), &UnixAddr::new(path)?)?;
    stream.shutdown(Shutdown::Write)?;
    Ok(stream)
}
