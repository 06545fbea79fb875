//! Growing a volume and changing its key. Each can be repeated after a crash.

use std::fs::File;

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

    /// At every moment, the key that the volume's settings name opens it.
    pub fn rekey(&self, name: &Label, new: Label) -> Result<()> {
        let _lock = self.lock(name)?;
        let mut metadata = self.load(name)?;
        let image = locate(&self.image(name, &metadata));
        // Left by an interrupted run. If that key is gone for good, it must not block this one.
        self.remove_retired_key(name, &mut metadata).unwrap_or_else(crate::daemon::log);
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
        self.remove_retired_key(name, &mut metadata)
    }

    fn remove_retired_key(&self, name: &Label, metadata: &mut Metadata) -> Result<()> {
        let Some(retired) = metadata.retired_key.take() else { return Ok(()) };
        let image = locate(&self.image(name, metadata));
        let header = header::read(&image)?;
        // Two names may stand for the same bytes.
        let kept = self.slots_of(&header, &metadata.options.key)?;
        let old = self.slots_of(&header, &retired).context(
            "the new key is in use, but the old key's keyslot could not be found to remove it",
        )?;
        for slot in old.iter().filter(|slot| !kept.contains(slot)) {
            // cryptsetup checks once more that this key opens a slot that remains.
            let key = self.key_file(&metadata.options.key)?;
            tools::run(tools::cryptsetup("luksKillSlot", &image, &key).arg(slot.to_string()))?;
        }
        metadata.save(&self.folder(name))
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
