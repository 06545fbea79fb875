//! The steps that need root. The order in which they are taken is decided elsewhere.

use std::path::{Path, PathBuf};

use super::error::Result;
use super::key::Key;
use super::mount_table::MountTable;
use super::settings::Filesystem;
use crate::daemon::{Name, State};
use crate::sys::file::FileId;

/// The block device of an unlocked volume.
#[derive(Clone, Debug)]
pub struct Device {
    pub name: Name,
    pub path: PathBuf,
    /// `None` while there is no device node.
    pub number: Option<u64>,
    /// The path that it was opened by, and what that led to.
    pub image: PathBuf,
    pub store: FileId,
    pub size: u64,
    pub state: State,
    /// How many it has completed.
    pub requests: u64,
}

impl Device {
    pub(super) fn serves(&self, image: &Path) -> bool {
        self.image == image || FileId::at(image) == Some(self.store)
    }

    /// Whether it has lost its keeper, so that it must be opened again.
    pub fn needs_key(&self) -> bool {
        matches!(self.state, State::Unsupervised | State::Dead)
    }
}

pub trait Host: Send + Sync {
    fn device(&self, name: &Name) -> Result<Option<Device>>;
    /// Also revives a device that needs its key.
    fn open(&self, image: &Path, name: &Name, key: &Key, discard: bool) -> Result<()>;
    /// Without `force`, an error of the category `Busy` if it is in use.
    fn close(&self, name: &Name, force: bool) -> Result<()>;
    /// Follows the image's size, where the kernel can.
    fn resize(&self, name: &Name) -> Result<()>;
    /// Makes the file `target` a durable copy of the image at one instant, after a sync.
    fn snapshot(&self, name: &Name, target: &Path) -> Result<()>;

    fn make_filesystem(&self, fs: Filesystem, device: &Path) -> Result<()>;
    fn grow_filesystem(&self, fs: Filesystem, device: &Path, mount_point: &Path) -> Result<()>;
    /// Makes the mount point too. With no `fs`, it takes what it finds.
    fn mount(
        &self,
        device: &Path,
        mount_point: &Path,
        fs: Option<Filesystem>,
        options: &[&str],
    ) -> Result<()>;
    /// Removes the mount point too, and does nothing if there is none. Unless it is `lazy`, an
    /// error of the category `Busy` if the mount is in use.
    fn unmount(&self, mount_point: &Path, lazy: bool) -> Result<()>;
    /// The device number of the filesystem that is mounted there.
    fn mounted(&self, mount_point: &Path) -> Result<Option<u64>>;
    /// Of every mount namespace.
    fn mount_table(&self) -> MountTable;
}
