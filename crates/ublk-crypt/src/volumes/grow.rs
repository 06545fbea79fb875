//! Growing a volume: its file, then its device, then its filesystem. None needs the key.

use std::fs::File;

use super::catalog::VolumeLock;
use super::cryptsetup::HEADER_SIZE;
use super::error::{Error, Result};
use super::files::extend;
use super::size::Size;
use crate::error::IoContext;

impl VolumeLock<'_> {
    /// Returns whether the filesystem, or a raw volume's device, has the new size. If not, because
    /// the volume is not mounted or the kernel cannot resize a live device, it follows when it is
    /// next unlocked and mounted.
    pub fn grow(&self, size: Size) -> Result<bool> {
        let metadata = self.metadata()?;
        let format = metadata.settings.format().ok_or_else(|| Error::Adopted(self.name.clone()))?;
        let image = metadata.image(&self.folder());
        let file = File::options().write(true).open(&image).doing(image.display())?;
        let current = self.size()?.0;
        if size.0 < current {
            return Err(Error::CannotShrink { name: self.name.clone(), size: current });
        }
        extend(&file, HEADER_SIZE + size.0, format.sparse)?;
        if let Some(device) = self.device()?.filter(|device| device.size < size.0) {
            self.host().resize(&device.name)?;
        }
        if metadata.settings.is_raw() {
            return Ok(self.device()?.is_none_or(|device| device.size >= size.0));
        }
        if let Some(device) = self.device()?
            && self.host().mounted(&self.mount_point())?.is_some_and(|it| Some(it) == device.number)
        {
            self.fill(&device)?;
        }
        Ok(self.metadata()?.filesystem_size >= Some(size))
    }
}
