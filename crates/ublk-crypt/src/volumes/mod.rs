//! Encrypted volumes for container engines.
//!
//! [`Volumes`] manages them and knows nothing of HTTP; `docker` speaks the plugin protocol. No
//! state lives in this process, so it can be killed at any moment.
//!
//! ```text
//! DATA-DIR/NAME/volume.luks    the LUKS2 file, unless the volume is adopted
//! DATA-DIR/NAME/volume.json    its settings
//! DATA-DIR/.draft-NAME         being created or removed; never seen, and deleted if found
//! /run/ublk-crypt-plugin/      mount points, locks, and who has asked for each volume
//! ```

mod catalog;
mod create;
mod keys;
mod maintain;
mod mount_table;
mod mounting;
mod options;
mod tools;

use std::fs::{self, DirBuilder, File};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

pub use options::{Label, Size};

use crate::failure::{Context, Exit, Result};

const RUNTIME: &str = "/run/ublk-crypt-plugin";

pub struct Settings {
    pub data_dir: PathBuf,
    pub key_dir: PathBuf,
    pub kdf_mib: u32,
    pub default_key: Option<Label>,
    pub adoptable: Vec<PathBuf>,
}

pub struct Volumes {
    settings: Settings,
}

impl Volumes {
    pub fn new(settings: Settings) -> Result<Self> {
        if !nix::unistd::geteuid().is_root() {
            return Err(Exit::Denied.because("container volumes need root; use sudo"));
        }
        let runtime = ["locks", "mounts", "users"].map(|folder| Path::new(RUNTIME).join(folder));
        for folder in runtime.iter().chain([&settings.data_dir]) {
            private_folder(folder)?;
        }
        Ok(Self { settings })
    }

    /// Serialises all changes to one volume, between threads and between processes.
    fn lock(&self, name: &Label) -> Result<File> {
        let lock = File::create(runtime_path("locks", name)).context(RUNTIME)?;
        lock.lock()?;
        Ok(lock)
    }
}

fn runtime_path(folder: &str, name: &Label) -> PathBuf {
    Path::new(RUNTIME).join(folder).join(&**name)
}

pub(crate) fn private_folder(path: &Path) -> Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(path).context(path.display())
}

/// The volume names that entries of `folder` have after `prefix`, in order.
fn labels_in(folder: &Path, prefix: &str) -> Result<Vec<Label>> {
    let entries = fs::read_dir(folder).context(folder.display())?.flatten();
    let mut names: Vec<_> = entries
        .filter_map(|entry| entry.file_name().to_str()?.strip_prefix(prefix)?.parse().ok())
        .collect();
    names.sort();
    Ok(names)
}
