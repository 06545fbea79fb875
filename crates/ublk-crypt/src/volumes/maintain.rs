//! Growing a volume and changing its key. Each can be repeated after a crash.

use std::fs::File;
use std::path::Path;

use super::catalog::Metadata;
use super::mount_table::MountTable;
use super::mounting::{device_of, open_name};
use super::options::Origin;
use super::{Label, Size, Volumes, tools};
use crate::daemon::commands;
use crate::failure::{Context, Exit, Result};
use crate::luks::{Header, KEY_FILE_LIMIT};
use crate::secret::Secret;
use crate::volume::{header, locate};

impl Volumes {
    /// Returns a note if the new size does not show yet.
    pub fn grow(&self, name: &Label, size: Size) -> Result<Option<String>> {
        let _lock = self.lock(name)?;
        let mut metadata = self.load(name)?;
        let Origin::Created(format) = metadata.options.origin else {
            return Err(Exit::Invalid.because(format_args!(
                "{name} is adopted; grow its file and filesystem with their own tools"
            )));
        };
        let image = self.image(name, &metadata);
        let file = File::options().write(true).open(&image).context(image.display())?;
        let current = file.metadata()?.len().saturating_sub(tools::HEADER_SIZE);
        if size.0 < current {
            return Err(Exit::Invalid.because(format_args!(
                "{name} has {} MiB already, and cannot shrink",
                current >> 20
            )));
        }
        tools::extend(&file, size.0, format.sparse)?;
        if device_of(name)?.is_some_and(|found| found.record.properties.size < size.0)
            && commands::resize(&open_name(name))?.is_some()
        {
            return Ok(Some("this kernel cannot resize a live ublk device; the volume will grow when it is next mounted".into()));
        }
        let attached = self.attach(name, &mut metadata);
        self.release_if_unused(name, &MountTable::read())?;
        attached?;
        match metadata.filesystem_size >= Some(size) {
            true => Ok(None),
            false => Err(Exit::Invalid.because(
                "the file has grown, but the filesystem has not; the system log says why",
            )),
        }
    }

    /// At every moment, the key that the volume's settings name opens it. Returns a note if an
    /// earlier key had to be left in place.
    pub fn rekey(&self, name: &Label, new: Label) -> Result<Option<String>> {
        let _lock = self.lock(name)?;
        let mut metadata = self.load(name)?;
        let image = locate(&self.image(name, &metadata));
        // An interrupted run leaves a retired key. It may be wanted back, or be gone for good.
        metadata.retired_key.take_if(|retired| *retired == new);
        let gone = metadata.retired_key.take_if(|retired| self.key_file(retired).is_err());
        self.remove_retired_key(name, &mut metadata)?;
        if self.slots_of(&header::read(&image)?, &new)?.is_empty() {
            let keys = (self.key_file(&metadata.options.key)?, self.key_file(&new)?);
            tools::run_making_keyslot(
                tools::cryptsetup("luksAddKey", &image, &keys.0).arg(&keys.1.path),
                self.settings.kdf_mib,
            )?;
            File::open(&image)?.sync_all()?;
            if self.slots_of(&header::read(&image)?, &new)?.is_empty() {
                return Err(Exit::Invalid
                    .because("the new key does not open the volume, so the old one was kept"));
            }
        }
        metadata.retired_key = Some(std::mem::replace(&mut metadata.options.key, new));
        metadata.save(&self.folder(name))?;
        self.remove_retired_key(name, &mut metadata)?;
        Ok(gone.map(|old| {
            format!(
                "{}, but is not available; use cryptsetup luksKillSlot",
                still_opens(name, &old)
            )
        }))
    }

    fn remove_retired_key(&self, name: &Label, metadata: &mut Metadata) -> Result<()> {
        let Some(retired) = metadata.retired_key.take() else { return Ok(()) };
        let image = locate(&self.image(name, metadata));
        self.remove_key(&image, &retired, &metadata.options.key)
            .context(still_opens(name, &retired))?;
        metadata.save(&self.folder(name))
    }

    fn remove_key(&self, image: &Path, old: &Label, current: &Label) -> Result<()> {
        let header = header::read(image)?;
        // Two names may stand for the same bytes.
        let kept = self.slots_of(&header, current)?;
        for slot in self.slots_of(&header, old)?.iter().filter(|slot| !kept.contains(slot)) {
            // cryptsetup checks once more that this key opens a slot that remains.
            let key = self.key_file(current)?;
            tools::run(tools::cryptsetup("luksKillSlot", image, &key).arg(slot.to_string()))?;
        }
        Ok(())
    }

    fn slots_of(&self, header: &Header, key: &Label) -> Result<Vec<u32>> {
        let key_file = self.key_file(key)?;
        let (passphrase, _) = Secret::read(File::open(&key_file.path)?, KEY_FILE_LIMIT, None)?;
        let mut opened = Vec::new();
        for slot in header.candidates(None)?.into_iter().filter(|slot| slot.recipe.is_ok()) {
            opened.extend(slot.open(&passphrase)?.map(|_| slot.id));
        }
        Ok(opened)
    }
}

fn still_opens(name: &Label, old: &Label) -> String {
    format!("{name} has a new key, and the old key {old} may still open it")
}
