//! Making a volume from another, in use or not. No filesystem is ever frozen: the copy is of one
//! instant, as after a power cut, and it is the copy whose journal is replayed.

use std::fs::File;
use std::path::Path;

use super::catalog::VolumeLock;
use super::cryptsetup::HEADER_SIZE;
use super::draft::Draft;
use super::error::Result;
use super::files::{check_room, copy_locked, extend, private_file, reserve};
use super::key::Key;
use super::metadata::{IMAGE, Metadata};
use super::settings::{MountOptions, Origin, Settings};
use crate::error::IoContext;
use crate::sys::file::overwrite_in_place;

impl VolumeLock<'_> {
    /// Makes this volume a locked copy of `source`, which may be in another catalog. It never
    /// replaces one that [exists](super::Error::Exists).
    ///
    /// `settings` are the source's, with any changes to tags, options, `sparse` or a larger size.
    /// Without `key`, the copy's journal is replayed when it is first mounted.
    pub fn snapshot_of(
        &self,
        source: &VolumeLock,
        mut settings: Settings,
        key: Option<&Key>,
    ) -> Result<()> {
        settings.check()?;
        if let Origin::Adopted(_) = settings.origin {
            settings.origin = Origin::Copied;
        }
        let mut metadata = source.metadata()?;
        metadata.settings = settings;
        self.make(metadata, |draft, metadata| {
            let (image, format) = (draft.folder.join(IMAGE), metadata.settings.format());
            if let Some(format) = format.filter(|format| !format.sparse) {
                let size = format.size.max(source.size()?);
                check_room(&File::open(&draft.folder)?, HEADER_SIZE + size.0)?;
            }
            // The file inherits this from its folder.
            overwrite_in_place(&File::open(&draft.folder)?);
            source.copy_to(&image)?;
            if let Some(format) = format {
                let file = File::options().write(true).open(&image).doing(image.display())?;
                if !format.sparse {
                    reserve(&file, 0..file.metadata()?.len())?;
                }
                extend(&file, HEADER_SIZE + format.size.0, format.sparse)?;
            }
            match key.filter(|_| !metadata.blank && !metadata.settings.is_raw()) {
                Some(key) => self.replay_journal(draft, metadata, key),
                None => Ok(()),
            }
        })
    }

    fn copy_to(&self, target: &Path) -> Result<()> {
        if self.device()?.is_none() {
            return copy_locked(&self.catalog.image(&self.name)?, &private_file(target)?);
        }
        self.host().snapshot(&self.working_device()?.name, target)
    }

    fn replay_journal(&self, draft: &Draft, metadata: &Metadata, key: &Key) -> Result<()> {
        let settings = &metadata.settings;
        let device = self.open_draft(draft, &draft.folder.join(IMAGE), key, settings)?;
        self.mount_at(&device.path, &draft.mount_point, settings, &MountOptions::default())?;
        self.close_draft(draft)
    }
}
