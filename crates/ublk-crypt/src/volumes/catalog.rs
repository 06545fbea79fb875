//! Which volumes exist, and the lock that every change to one is made under.

use std::fs::{self, File, TryLockError};
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Condvar, Mutex, PoisonError};

use super::cryptsetup::{Cryptsetup, HEADER_SIZE};
use super::error::{Error, Result};
use super::files::{labels_in, private_folder};
use super::host::{Device, Host};
use super::label::Label;
use super::metadata::{IMAGE, Metadata};
use super::mount_table::MountTable;
use super::size::Size;
use crate::daemon::Name;
use crate::error::IoContext;
use crate::sys::file::is_still_at;

/// However many containers start at once, only this many keys are derived at a time.
const DERIVATIONS: usize = 4;

/// Two catalogs on one host need different folders and prefixes.
pub struct Config {
    pub data_dir: PathBuf,
    /// For locks and mount points. It must not outlast a reboot.
    pub runtime_dir: PathBuf,
    /// An unlocked volume is open under this, followed by its name.
    pub device_prefix: &'static str,
    /// The same, while it is being created.
    pub draft_prefix: &'static str,
    pub cryptsetup: Cryptsetup,
}

pub struct Catalog {
    pub(super) config: Config,
    pub(super) host: Arc<dyn Host>,
    derivations: Mutex<usize>,
    derivation_ended: Condvar,
}

/// The right to change one volume, which need not exist. It excludes threads and processes alike.
pub struct VolumeLock<'a> {
    pub(super) catalog: &'a Catalog,
    pub(super) name: Label,
    file: File,
}

impl Catalog {
    pub fn new(mut config: Config, host: Arc<dyn Host>) -> Result<Self> {
        for folder in ["locks", "mounts"] {
            private_folder(&config.runtime_dir.join(folder))?;
        }
        private_folder(&config.data_dir)?;
        config.data_dir = std::path::absolute(&config.data_dir)?;
        // As the mount table spells it.
        config.runtime_dir = fs::canonicalize(&config.runtime_dir)?;
        Ok(Self { config, host, derivations: Mutex::new(0), derivation_ended: Condvar::new() })
    }

    pub fn lock(&self, name: &Label) -> Result<VolumeLock<'_>> {
        Ok(self.take_lock(name, |file| file.lock().map_err(TryLockError::Error))?)
    }

    /// `None` if someone else is changing the volume.
    pub fn try_lock(&self, name: &Label) -> Result<Option<VolumeLock<'_>>> {
        match self.take_lock(name, File::try_lock) {
            Err(error) if error.kind() == ErrorKind::WouldBlock => Ok(None),
            other => Ok(Some(other?)),
        }
    }

    fn take_lock(
        &self,
        name: &Label,
        take: impl Fn(&File) -> Result<(), TryLockError>,
    ) -> io::Result<VolumeLock<'_>> {
        let path = self.lock_path(name);
        loop {
            let file = File::create(&path).doing(path.display())?;
            take(&file)?;
            // The last holder may have deleted it.
            if is_still_at(&path, &file)? {
                return Ok(VolumeLock { catalog: self, name: name.clone(), file });
            }
        }
    }

    fn lock_path(&self, name: &Label) -> PathBuf {
        self.config.runtime_dir.join("locks").join(&**name)
    }

    /// True unless the volume's folder is known to be absent. A volume that is damaged, or on a
    /// failing disk, must never pass for a free name.
    pub fn contains(&self, name: &Label) -> bool {
        match fs::symlink_metadata(self.folder(name)) {
            Ok(found) => !found.is_file(),
            Err(error) => error.kind() != ErrorKind::NotFound,
        }
    }

    pub fn list(&self) -> Result<Vec<Label>> {
        let mut names = labels_in(&self.config.data_dir, "")?;
        names.retain(|name| self.contains(name));
        Ok(names)
    }

    pub fn metadata(&self, name: &Label) -> Result<Metadata> {
        match self.contains(name) {
            true => Metadata::load(&self.folder(name)),
            false => Err(Error::NotFound(name.clone())),
        }
    }

    /// The LUKS file or device.
    pub fn image(&self, name: &Label) -> Result<PathBuf> {
        Ok(self.metadata(name)?.image(&self.folder(name)))
    }

    /// What a volume that we formatted holds, without its header.
    pub fn size(&self, name: &Label) -> Result<Size> {
        let image = self.image(name)?;
        Ok(Size(image.metadata().doing(image.display())?.len().saturating_sub(HEADER_SIZE)))
    }

    /// `None` if the volume is locked. Anyone may open something else under its device's name,
    /// and that is never taken for it.
    pub fn device(&self, name: &Label) -> Result<Option<Device>> {
        let Some(device) = self.host.device(&self.device_name(name)?)? else { return Ok(None) };
        let ours = match self.image(name) {
            Ok(image) => device.serves(&image),
            // It must still be possible to lock a volume that was damaged while in use.
            Err(_) => {
                let mounted = self.host.mounted(&self.mount_point(name))?;
                device.serves(&self.folder(name).join(IMAGE))
                    || mounted.is_some() && mounted == device.number
            }
        };
        Ok(ours.then_some(device))
    }

    /// The folder that containers get, if the volume is mounted.
    pub fn path(&self, name: &Label) -> Result<Option<PathBuf>> {
        let mount_point = self.mount_point(name);
        match self.host.mounted(&mount_point)? {
            Some(_) => Ok(Some(self.metadata(name)?.root(&mount_point))),
            None => Ok(None),
        }
    }

    /// For [`VolumeLock::is_in_use`]. It is slow to read, and serves for many volumes.
    pub fn mount_table(&self) -> MountTable {
        self.host.mount_table()
    }

    pub fn folder(&self, name: &Label) -> PathBuf {
        self.config.data_dir.join(&**name)
    }

    pub(super) fn mount_point(&self, name: &str) -> PathBuf {
        self.config.runtime_dir.join("mounts").join(name)
    }

    /// What the volume is open as, while it is unlocked.
    pub fn device_name(&self, name: &Label) -> Result<Name> {
        prefixed(self.config.device_prefix, name)
    }

    /// Runs `work`, which derives a key, when its turn comes.
    pub(super) fn deriving<T>(&self, work: impl FnOnce() -> T) -> T {
        struct Permit<'a>(&'a Catalog);
        impl Drop for Permit<'_> {
            fn drop(&mut self) {
                *self.0.derivations.lock().unwrap_or_else(PoisonError::into_inner) -= 1;
                self.0.derivation_ended.notify_one();
            }
        }
        let running = self.derivations.lock().unwrap_or_else(PoisonError::into_inner);
        *self
            .derivation_ended
            .wait_while(running, |running| *running == DERIVATIONS)
            .unwrap_or_else(PoisonError::into_inner) += 1;
        let _permit = Permit(self);
        work()
    }
}

pub(super) fn prefixed(prefix: &str, name: &Label) -> Result<Name> {
    format!("{prefix}{name}").parse().map_err(Error::InvalidSettings)
}

impl Drop for VolumeLock<'_> {
    /// Closing would not be enough while another thread's new child has a copy of the descriptor.
    fn drop(&mut self) {
        if !self.catalog.contains(&self.name) {
            let _ = fs::remove_file(self.catalog.lock_path(&self.name));
        }
        let _ = self.file.unlock();
    }
}

impl VolumeLock<'_> {
    pub fn name(&self) -> &Label {
        &self.name
    }

    pub fn metadata(&self) -> Result<Metadata> {
        self.catalog.metadata(&self.name)
    }

    pub fn device(&self) -> Result<Option<Device>> {
        self.catalog.device(&self.name)
    }

    pub fn size(&self) -> Result<Size> {
        self.catalog.size(&self.name)
    }

    pub fn set_tag(&self, tag: &str, value: &str) -> Result<()> {
        let mut metadata = self.metadata()?;
        metadata.settings.tags.insert(tag.into(), value.into());
        metadata.save(&self.folder())
    }

    pub(super) fn host(&self) -> &dyn Host {
        &*self.catalog.host
    }

    pub(super) fn data_dir(&self) -> &Path {
        &self.catalog.config.data_dir
    }

    pub(super) fn folder(&self) -> PathBuf {
        self.catalog.folder(&self.name)
    }

    pub(super) fn mount_point(&self) -> PathBuf {
        self.catalog.mount_point(&self.name)
    }
}
