//! Creating or adopting a volume. `mkfs` only ever sees one that was encrypted a moment ago, and
//! has never been handed out.

use std::fs::{self, Permissions};
use std::os::unix::fs::{PermissionsExt, chown};
use std::path::Path;

use super::catalog::VolumeLock;
use super::cryptsetup::HEADER_SIZE;
use super::draft::Draft;
use super::error::{Error, Result};
use super::files::{extend, private_file};
use super::key::Key;
use super::metadata::{DATA, IMAGE, Layout, Metadata};
use super::settings::{Filesystem, Format, MountOptions, Settings};
use super::size::Size;
use crate::error::IoContext;
use crate::sys::file::overwrite_in_place;

impl VolumeLock<'_> {
    /// Leaves the volume locked. Succeeds if one with the same settings exists already.
    pub fn create(&self, settings: Settings, key: &Key) -> Result<()> {
        self.make_once(settings, |draft, metadata| {
            let image = metadata.image(&draft.folder);
            match metadata.settings.format() {
                Some(format) => allocate(&image, format)?,
                None => {
                    self.check_adoptable(&image)?;
                    // After a crash, this tells which device is the draft's.
                    metadata.save(&draft.folder)?;
                }
            }
            self.initialise(draft, &image, metadata, key)
        })
    }

    /// As [`Self::create`], for a caller that has no key yet. The volume has its name and its
    /// space, and is [blank](Metadata::blank) until [`Self::format`].
    pub fn create_blank(&self, settings: Settings) -> Result<()> {
        let format = settings.format().ok_or_else(|| Error::Adopted(self.name.clone()))?;
        self.make_once(settings, |draft, metadata| {
            metadata.blank = true;
            allocate(&draft.folder.join(IMAGE), format)
        })
    }

    /// Gives a blank volume its key and its filesystem. Any other is left as it is.
    pub fn format(&self, key: &Key) -> Result<()> {
        let mut metadata = self.metadata()?;
        if !metadata.blank {
            return Ok(());
        }
        self.with_draft(|draft| {
            self.initialise(draft, &metadata.image(&self.folder()), &mut metadata, key)?;
            metadata.blank = false;
            metadata.save(&self.folder())
        })
    }

    fn make_once(
        &self,
        settings: Settings,
        fill: impl FnOnce(&Draft, &mut Metadata) -> Result<()>,
    ) -> Result<()> {
        settings.check()?;
        match self.catalog.contains(&self.name) && self.metadata()?.settings == settings {
            true => Ok(()),
            false => self.make(Metadata::new(settings), fill),
        }
    }

    /// Formats `image`, unless it is adopted, and proves that it mounts.
    fn initialise(
        &self,
        draft: &Draft,
        image: &Path,
        metadata: &mut Metadata,
        key: &Key,
    ) -> Result<()> {
        let (settings, format) = (&metadata.settings, metadata.settings.format());
        if format.is_some() {
            self.catalog.deriving(|| self.catalog.config.cryptsetup.format(image, key))?;
        }
        if settings.is_raw() {
            return Ok(());
        }
        let device = self.open_draft(draft, image, key, settings)?;
        if let Some(format @ Format { fs: Some(fs), .. }) = format {
            self.make_filesystem(&device.path, &draft.mount_point, fs, format)?;
            metadata.filesystem_size = Some(Size(device.size));
        }
        // Options that the filesystem refuses are found now, and not by the first container.
        if format.is_none() || !settings.mount_options.is_empty() {
            self.host().unmount(&draft.mount_point, false)?;
            self.mount_at(&device.path, &draft.mount_point, settings, &MountOptions::default())?;
        }
        metadata.layout = Some(Layout::choose(&draft.mount_point)?);
        self.close_draft(draft)
    }

    /// Leaves it mounted.
    fn make_filesystem(
        &self,
        device: &Path,
        mount_point: &Path,
        fs: Filesystem,
        format: Format,
    ) -> Result<()> {
        self.host().make_filesystem(fs, device)?;
        self.host().mount(device, mount_point, Some(fs), &[])?;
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

fn allocate(image: &Path, format: Format) -> Result<()> {
    let file = private_file(image)?;
    overwrite_in_place(&file);
    extend(&file, HEADER_SIZE + format.size.0, format.sparse)
}
