//! Where a volume is while it is being created or removed. Each takes effect in one rename, so a
//! crash leaves a whole volume or none, and perhaps a draft to delete.

use std::fs;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use super::catalog::{Catalog, VolumeLock, prefixed};
use super::error::{Error, Result};
use super::files::{labels_in, private_folder, rename_durably};
use super::host::Device;
use super::key::Key;
use super::metadata::{IMAGE, Metadata};
use super::settings::Settings;
use crate::daemon::{Name, log};
use crate::error::IoContext;

const PREFIX: &str = ".draft-";

pub(super) struct Draft {
    pub folder: PathBuf,
    pub device: Name,
    pub mount_point: PathBuf,
}

impl VolumeLock<'_> {
    /// Puts a new volume in place, once `fill` has given it an image.
    pub(super) fn make(
        &self,
        mut metadata: Metadata,
        fill: impl FnOnce(&Draft, &mut Metadata) -> Result<()>,
    ) -> Result<()> {
        if self.catalog.contains(&self.name) {
            return Err(Error::Exists(self.name.clone()));
        }
        self.with_draft(|draft| {
            fill(draft, &mut metadata)?;
            metadata.save(&draft.folder)?;
            let renamed = rename_durably(&draft.folder, &self.folder());
            Ok(renamed.doing("cannot put the volume in place")?)
        })
    }

    /// Gives `work` an empty draft, and deletes whatever it leaves of that.
    pub(super) fn with_draft(&self, work: impl FnOnce(&Draft) -> Result<()>) -> Result<()> {
        let draft = self.clear_draft()?;
        private_folder(&draft.folder)?;
        let outcome = work(&draft);
        if let Err(error) = self.clear_draft() {
            log(format_args!("cannot remove the draft of {}: {error}", self.name));
        }
        outcome
    }

    pub(super) fn open_draft(
        &self,
        draft: &Draft,
        image: &Path,
        key: &Key,
        settings: &Settings,
    ) -> Result<Device> {
        self.open(image, &draft.device, key, settings)?;
        self.host().device(&draft.device)?.ok_or_else(|| Error::Locked(self.name.clone()))
    }

    pub(super) fn close_draft(&self, draft: &Draft) -> Result<()> {
        self.host().unmount(&draft.mount_point, false)?;
        self.host().close(&draft.device, false)
    }

    /// Deletes any earlier one, and makes nothing yet.
    pub(super) fn clear_draft(&self) -> Result<Draft> {
        let hidden = format!("{PREFIX}{}", self.name);
        let draft = Draft {
            folder: self.data_dir().join(&hidden),
            device: prefixed(self.catalog.config.draft_prefix, &self.name)?,
            mount_point: self.catalog.mount_point(&hidden),
        };
        self.host().unmount(&draft.mount_point, false)?;
        let image = Metadata::load(&draft.folder)
            .map_or_else(|_| draft.folder.join(IMAGE), |metadata| metadata.image(&draft.folder));
        // A blank volume is formatted where it lies.
        let is_draft =
            |device: Device| device.serves(&image) || device.serves(&self.folder().join(IMAGE));
        if self.host().device(&draft.device)?.is_some_and(is_draft) {
            self.host().close(&draft.device, true)?;
        }
        match fs::remove_dir_all(&draft.folder) {
            Err(error) if error.kind() == ErrorKind::NotFound => {}
            other => other.doing(draft.folder.display())?,
        }
        Ok(draft)
    }
}

impl Catalog {
    /// Clears away what interrupted steps left.
    pub fn clear_drafts(&self) -> Result<()> {
        let names = labels_in(&self.config.data_dir, PREFIX)?;
        names.iter().try_for_each(|name| self.lock(name)?.clear_draft().map(drop))
    }
}
