//! Unlocking and mounting a volume, and undoing both.

use std::path::{Path, PathBuf};

use nix::sys::stat::major;

use super::catalog::VolumeLock;
use super::error::{Error, Result};
use super::host::Device;
use super::key::Key;
use super::metadata::Layout;
use super::mount_table::MountTable;
use super::settings::{MountOptions, Settings};
use super::size::Size;
use crate::daemon::{Name, State, log};
use crate::error::{Categorized, Category};

impl VolumeLock<'_> {
    /// Whether [`Self::unlock`] has anything to do.
    pub fn needs_key(&self) -> Result<bool> {
        Ok(self.device()?.is_none_or(|device| device.needs_key()))
    }

    /// Gives the volume a block device, or revives the one that it has.
    pub fn unlock(&self, key: &Key) -> Result<Device> {
        let metadata = self.metadata()?;
        let name = self.catalog.device_name(&self.name)?;
        match self.device()? {
            Some(device) if !device.needs_key() => return self.working_device(),
            Some(_) => {}
            None if self.host().device(&name)?.is_some() => {
                return Err(Error::NameTaken { name: self.name.clone(), device: name });
            }
            // Whatever is mounted belongs to a device that was closed by force.
            None => self.host().unmount(&self.mount_point(), true)?,
        }
        self.open(&metadata.image(&self.folder()), &name, key, &metadata.settings)?;
        self.working_device()
    }

    /// Mounts an unlocked volume, with `extra` options after its own, and returns the folder that
    /// containers get. The filesystem is grown if the device has.
    pub fn mount(&self, extra: &MountOptions) -> Result<PathBuf> {
        let mut metadata = self.metadata()?;
        if metadata.settings.is_raw() {
            return Err(Error::Raw(self.name.clone()));
        }
        let (device, mount_point) = (self.working_device()?, self.mount_point());
        // Btrfs has a number of its own, under major 0.
        let is_live = |number| Some(number) == device.number || major(number) == 0;
        if !self.host().mounted(&mount_point)?.is_some_and(is_live) {
            self.host().unmount(&mount_point, true)?;
            self.mount_at(&device.path, &mount_point, &metadata.settings, extra)?;
        }
        if metadata.layout.is_none() {
            metadata.layout = Some(Layout::in_use(&mount_point));
            // A full disk is no reason to keep anyone from their data.
            metadata.save(&self.folder()).unwrap_or_else(log);
        }
        // Nor is a filesystem that cannot grow.
        if let Err(error) = self.fill(&device) {
            log(format_args!("cannot grow the filesystem of {}: {error}", self.name));
        }
        Ok(metadata.root(&mount_point))
    }

    /// Whether anyone else has the volume mounted. Our own unmount would succeed all the same.
    pub fn is_in_use(&self, mounts: &MountTable) -> Result<bool> {
        let Some(device) = self.device()? else { return Ok(false) };
        let mount_point = self.mount_point();
        let mut numbers = device.number.into_iter().chain(self.host().mounted(&mount_point)?);
        Ok(numbers.any(|number| mounts.has_other_mount(number, &mount_point)))
    }

    /// Unmounts and locks the volume, unless it is [in use](Error::InUse).
    pub fn detach(&self) -> Result<()> {
        let Some(device) = self.device()? else {
            return self.host().unmount(&self.mount_point(), true);
        };
        if self.is_in_use(&self.catalog.mount_table())? {
            return Err(Error::InUse(self.name.clone()));
        }
        // Unmounting would wait for a server.
        if !matches!(device.state, State::Active | State::Unsupervised | State::Failed) {
            return Err(self.unavailable(device));
        }
        self.host().unmount(&self.mount_point(), false).map_err(|error| {
            match error.category() {
                Category::Busy => Error::InUse(self.name.clone()),
                _ => error,
            }
        })?;
        self.host().close(&device.name, false)
    }

    /// Grows the mounted filesystem to the size of its device.
    pub(super) fn fill(&self, device: &Device) -> Result<()> {
        let mut metadata = self.metadata()?;
        let size = Some(Size(device.size));
        match metadata.settings.filesystem() {
            Some(fs) if metadata.filesystem_size < size => {
                self.host().grow_filesystem(fs, &device.path, &self.mount_point())?;
                metadata.filesystem_size = size;
                metadata.save(&self.folder())
            }
            _ => Ok(()),
        }
    }

    pub(super) fn open(
        &self,
        image: &Path,
        device: &Name,
        key: &Key,
        settings: &Settings,
    ) -> Result<()> {
        let opened =
            self.catalog.deriving(|| self.host().open(image, device, key, settings.discard));
        opened.map_err(|error| Error::Unlock {
            name: self.name.clone(),
            key: settings.key.clone(),
            source: error.into(),
        })
    }

    pub(super) fn mount_at(
        &self,
        device: &Path,
        mount_point: &Path,
        settings: &Settings,
        extra: &MountOptions,
    ) -> Result<()> {
        let discard = settings.discard.then_some("discard").into_iter();
        let options: Vec<_> =
            discard.chain(settings.mount_options.iter()).chain(extra.iter()).collect();
        self.host().mount(device, mount_point, settings.filesystem(), &options)
    }

    /// An error unless the volume is unlocked, and its I/O is being served.
    pub fn working_device(&self) -> Result<Device> {
        match self.device()? {
            Some(device) if matches!(device.state, State::Active | State::Recovering) => Ok(device),
            Some(device) => Err(self.unavailable(device)),
            None => Err(Error::Locked(self.name.clone())),
        }
    }

    fn unavailable(&self, device: Device) -> Error {
        Error::Unavailable { name: self.name.clone(), device: device.name, state: device.state }
    }
}
