//! The names of the plugin's volumes, kept apart from the volumes themselves.
//!
//! A data folder whose filesystem did not mount looks like one without volumes, and Docker makes an
//! unencrypted volume under any name that no plugin knows. So a name stays ours until it is removed.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::path::PathBuf;

use crate::error::IoContext;
use crate::volumes::{Label, labels_in, private_folder};

/// A folder with an empty file for each name.
pub(super) struct KnownNames(PathBuf);

impl KnownNames {
    pub fn open(folder: PathBuf) -> io::Result<Self> {
        private_folder(&folder).map(|()| Self(folder))
    }

    /// True unless the name is known to be absent.
    pub fn contains(&self, name: &Label) -> bool {
        self.0.join(&**name).try_exists().unwrap_or(true)
    }

    pub fn list(&self) -> io::Result<Vec<Label>> {
        labels_in(&self.0, "")
    }

    pub fn add(&self, name: &Label) -> io::Result<()> {
        File::create(self.0.join(&**name)).and_then(|_| self.sync()).doing(self.0.display())
    }

    pub fn remove(&self, name: &Label) -> io::Result<()> {
        match fs::remove_file(self.0.join(&**name)) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
            outcome => outcome.and_then(|()| self.sync()).doing(self.0.display()),
        }
    }

    fn sync(&self) -> io::Result<()> {
        File::open(&self.0)?.sync_all()
    }
}
