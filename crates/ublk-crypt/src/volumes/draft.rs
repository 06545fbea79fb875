//! Where a volume is while it is being created or removed. Each takes effect in one rename, so a
//! crash leaves a whole volume or none, and perhaps a draft to delete.

use std::fs;
use std::io::ErrorKind;
use std::path::PathBuf;

use super::catalog::{Catalog, VolumeLock, prefixed};
use super::error::Result;
use super::files::labels_in;
use super::metadata::{IMAGE, Metadata};
use crate::daemon::Name;
use crate::error::IoContext;

const PREFIX: &str = ".draft-";

pub(super) struct Draft {
    pub folder: PathBuf,
    pub device: Name,
    pub mount_point: PathBuf,
}

impl VolumeLock<'_> {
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
        if self.host().device(&draft.device)?.is_some_and(|device| device.serves(&image)) {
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
    /// Clears away what an interrupted `create` or `remove` left.
    pub fn clear_drafts(&self) -> Result<()> {
        let names = labels_in(&self.config.data_dir, PREFIX)?;
        names.iter().try_for_each(|name| self.lock(name)?.clear_draft().map(drop))
    }
}
