//! Reading a key from a file, a pipe or a socket, by cryptsetup's rules.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::os::fd::OwnedFd;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::Path;

use super::error::{Error, Result};
use super::key_service::connect_as;
use crate::luks::KEY_FILE_LIMIT;
use crate::secret::Secret;

/// The part of a key file that is the key.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Extent {
    pub offset: u64,
    /// Zero is up to the end.
    pub size: u32,
    /// systemd takes `size` as a limit, and cryptsetup as a demand.
    pub may_be_shorter: bool,
}

impl Extent {
    /// `volume` is the name to give if the file is a socket.
    pub(super) fn read_file(self, path: &Path, volume: Option<&str>) -> Result<Secret> {
        let open = || -> io::Result<_> {
            let found = path.metadata()?;
            let file = match found.file_type().is_socket() {
                true => OwnedFd::from(connect_as(path, volume, None)?).into(),
                false => File::open(path)?,
            };
            Ok((file, found.is_file().then_some(found.len())))
        };
        let (file, len) = open().map_err(Error::unreadable(path))?;
        self.read(file, len, path, None)
    }

    pub fn read_stdin(self, input: File, terminator: Option<u8>) -> Result<Secret> {
        self.read(input, None, "standard input".as_ref(), terminator)
    }

    /// Only a regular file has a `len`, and only that may be empty.
    fn read(
        self,
        mut source: File,
        len: Option<u64>,
        path: &Path,
        terminator: Option<u8>,
    ) -> Result<Secret> {
        let Self { offset, size, may_be_shorter } = self;
        let short = |option| Err(Error::ShortKeyFile { path: path.to_owned(), option });
        let skipped = match source.seek(SeekFrom::Current(offset.try_into().unwrap_or(i64::MAX))) {
            Ok(_) => len.map_or(offset, |len| len.min(offset)),
            Err(_) => discard(&mut source, offset).map_err(Error::unreadable(path))?,
        };
        if skipped < offset {
            return short("--keyfile-offset");
        }
        let size = Some(size as usize).filter(|&size| size > 0);
        let (key, terminated) =
            Secret::read(source, size.unwrap_or(KEY_FILE_LIMIT + 1), terminator)
                .map_err(Error::unreadable(path))?;
        match size {
            Some(size) if key.len() < size && !may_be_shorter => short("--keyfile-size"),
            None if key.len() > KEY_FILE_LIMIT => Err(Error::LongKeyFile(path.to_owned())),
            _ if key.is_empty() && !terminated && len.is_none() => {
                Err(Error::EmptyInput(path.to_owned()))
            }
            _ => Ok(key),
        }
    }
}

/// What is skipped may be another volume's key, so it passes through secret memory too.
fn discard(source: &mut File, count: u64) -> io::Result<u64> {
    let mut scratch = Secret::zeroed(4096)?;
    let mut rest = source.take(count);
    while rest.read(&mut scratch)? > 0 {}
    Ok(count - rest.limit())
}

/// Removes a regular file, and overwrites its bytes unless they have another name.
pub(super) fn erase(path: &Path) -> io::Result<()> {
    let Some(found) = path.symlink_metadata().ok().filter(|found| found.is_file()) else {
        return Ok(());
    };
    let mut file = File::options().write(true).open(path)?;
    std::fs::remove_file(path)?;
    if file.metadata()?.nlink() == 0 {
        io::copy(&mut io::repeat(0).take(found.len()), &mut file)?;
        file.sync_all()?;
    }
    Ok(())
}
