//! Creating or adopting a volume. `mkfs` only ever sees a draft that was formatted a moment ago.

use std::fs::{self, File, Permissions};
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt, chown};
use std::path::Path;

use super::catalog::VolumeLock;
use super::cryptsetup::HEADER_SIZE;
use super::draft::Draft;
use super::error::{Error, Result};
use super::files::{extend, private_folder, rename_durably};
use super::key::Key;
use super::metadata::{DATA, Layout, Metadata};
use super::settings::{Format, MountOptions, Settings};
use crate::daemon::log;
use crate::error::IoContext;
use crate::sys::file::overwrite_in_place;

impl VolumeLock<'_> {
    /// Leaves the volume locked. Succeeds if one with the same settings exists already.
    pub fn create(&self, settings: Settings, key: &Key) -> Result<()> {
        settings.check()?;
        if self.catalog.contains(&self.name) {
            return match self.metadata()?.settings == settings {
                true => Ok(()),
                false => Err(Error::Exists(self.name.clone())),
            };
        }
        self.build(&self.clear_draft()?, Metadata::new(settings), key).inspect_err(|_| {
            if let Err(error) = self.clear_draft() {
                log(format_args!("cannot remove the draft of {}: {error}", self.name));
            }
        })
    }

    fn build(&self, draft: &Draft, mut metadata: Metadata, key: &Key) -> Result<()> {
        let (image, settings) = (metadata.image(&draft.folder), &metadata.settings);
        private_folder(&draft.folder)?;
        match settings.format() {
            Some(format) => self.make_image(&image, format, key)?,
            None => {
                self.check_adoptable(&image)?;
                // After a crash, this tells which device is the draft's.
                metadata.save(&draft.folder)?;
            }
        }
        self.open(&image, &draft.device, key, settings)?;
        let device = self.host().device(&draft.device)?;
        let device = device.ok_or_else(|| Error::Locked(self.name.clone()))?.path;
        if let Some(format) = settings.format() {
            self.make_filesystem(&device, &draft.mount_point, format)?;
        }
        // Options that the filesystem refuses are found now, and not by the first container.
        if settings.format().is_none() || !settings.mount_options.is_empty() {
            self.host().unmount(&draft.mount_point, false)?;
            self.mount_at(&device, &draft.mount_point, settings, &MountOptions::default())?;
        }
        metadata.layout = Some(Layout::choose(&draft.mount_point)?);
        self.host().unmount(&draft.mount_point, false)?;
        self.host().close(&draft.device, false)?;
        metadata.save(&draft.folder)?;
        Ok(rename_durably(&draft.folder, &self.folder()).doing("cannot put the volume in place")?)
    }

    fn make_image(&self, image: &Path, format: Format, key: &Key) -> Result<()> {
        let file = File::options().write(true).create_new(true).mode(0o600).open(image);
        let file = file.doing(image.display())?;
        overwrite_in_place(&file);
        extend(&file, HEADER_SIZE + format.size.0, format.sparse)?;
        self.catalog.deriving(|| self.catalog.config.cryptsetup.format(image, key))
    }

    /// Leaves it mounted.
    fn make_filesystem(&self, device: &Path, mount_point: &Path, format: Format) -> Result<()> {
        self.host().make_filesystem(format.fs, device)?;
        self.host().mount(device, mount_point, Some(format.fs), &[])?;
        let data = mount_point.join(DATA);
        fs::create_dir(&data)?;
        chown(&data, Some(format.uid), Some(format.gid))?;
        Ok(fs::set_permissions(&data, Permissions::from_mode(format.mode))?)
    }

    fn check_adoptable(&self, image: &Path) -> Result<()> {
        if !image.is_absolute() {
            return Err(Error::InvalidSettings("the path to adopt must be absolute"));
        }
        // Removing the volume that owns it would delete it.
        let real = fs::canonicalize(image).doing(image.display())?;
        match real.starts_with(fs::canonicalize(self.data_dir())?) {
            true => Err(Error::OwnFile(image.into())),
            false => Ok(()),
        }
    }
}
