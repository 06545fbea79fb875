//! A crypttab on disk.

use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use super::crypttab::{self, Line};
use super::error::Error;
use crate::daemon::Name;
use crate::error::IoContext;
use crate::sys::file::FileId;
use crate::volume::locate;

pub struct Table {
    path: PathBuf,
    pub lines: Vec<Result<Line, String>>,
}

impl Table {
    /// A file that does not exist lists nothing.
    pub fn read(path: &Path) -> Result<Self, Error> {
        let lines = match std::fs::read(path) {
            Err(error) if error.kind() == ErrorKind::NotFound => Vec::new(),
            text => crypttab::parse(&text.doing(path.display())?),
        };
        Ok(Self { path: path.to_owned(), lines })
    }

    pub fn find(&self, name: &Name) -> Result<&Line, Error> {
        let line = self.lines.iter().flatten().find(|line| line.name == *name);
        line.ok_or_else(|| Error::NotListed { table: self.path.clone(), name: name.clone() })
    }

    /// Refuses a device that systemd-cryptsetup would open too.
    pub fn check_not_systemds(line: &Line) -> Result<(), Error> {
        let device = locate(&line.device);
        for other in Self::read("/etc/crypttab".as_ref())?.lines.into_iter().flatten() {
            let theirs = locate(&other.device);
            if theirs == device
                || FileId::at(&theirs).is_some_and(|id| Some(id) == FileId::at(&device))
            {
                return Err(Error::ListedBySystemd(other.name));
            }
        }
        Ok(())
    }
}
