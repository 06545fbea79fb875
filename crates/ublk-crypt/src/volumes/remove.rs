//! Removing a volume.

use super::catalog::VolumeLock;
use super::error::Result;
use super::files::rename_durably;
use crate::error::IoContext;
use crate::volume::Store;

impl VolumeLock<'_> {
    /// Succeeds if there is no such volume. An adopted file or device is left as it is, and so is
    /// a volume that is damaged, since nothing says whose it is.
    pub fn remove(&self) -> Result<()> {
        let draft = self.clear_draft()?;
        if !self.catalog.contains(&self.name) {
            return Ok(());
        }
        let metadata = self.metadata()?;
        self.detach()?;
        // Someone may have opened its file by hand.
        let image = metadata.image(&self.folder());
        let is_ours = !metadata.settings.is_adopted() && image.exists();
        let _claim = is_ours.then(|| Store::claim(&image, false)).transpose()?;
        rename_durably(&self.folder(), &draft.folder).doing("cannot remove the volume")?;
        self.clear_draft().map(drop)
    }
}
