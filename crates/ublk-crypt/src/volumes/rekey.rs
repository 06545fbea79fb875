//! Changing a volume's key. At every moment, the key that its settings name opens it.

use std::path::Path;

use super::catalog::VolumeLock;
use super::error::{Error, Result};
use super::key::Key;
use super::label::Label;
use super::metadata::Metadata;
use crate::luks::{self, Kdf, Priority};
use crate::volume::header;

/// An old key is needed to find its keyslot. It is `None` if the caller no longer has it.
pub struct Rekey<'a> {
    pub name: Label,
    pub new: &'a Key,
    /// The key that the settings name.
    pub current: Option<&'a Key>,
    /// The [one](Metadata::retired_key) that an interrupted change left.
    pub retired: Option<&'a Key>,
}

struct Keyslot {
    id: u32,
    kdf: Kdf,
    /// Whether it is tried without being named.
    is_tried: bool,
}

impl VolumeLock<'_> {
    /// Adds the new key, tests it, and removes the old. Returns the names of old keys that were wrong
    /// or not given, and so may still open the volume.
    pub fn rekey(&self, change: Rekey<'_>) -> Result<Vec<Label>> {
        let mut metadata = self.metadata()?;
        let mut left = Vec::new();
        // A retired key may be wanted back.
        metadata.retired_key.take_if(|retired| *retired == change.name);
        if metadata.settings.key == change.name {
            self.check_opens(&metadata, change.new)?;
            return Ok(Vec::from_iter(self.retire(&mut metadata, change.retired, change.new)?));
        }
        // A key that opens nothing is as good as lost: its keyslot cannot be found.
        let image = metadata.image(&self.folder());
        let slots = change.current.map(|key| self.keyslots(&image, key)).transpose()?;
        let current = change.current.zip(slots.into_iter().flatten().next());
        match &current {
            Some((key, _)) => left.extend(self.retire(&mut metadata, change.retired, key)?),
            None => left.extend(metadata.retired_key.clone()),
        }
        if self.working_keyslot(&image, change.new)?.is_none() {
            let needed = || Error::KeyNeeded(metadata.settings.key.clone());
            let (key, slot) = current.as_ref().ok_or_else(needed)?;
            self.add_key(&image, key, &slot.kdf, change.new)?;
        }
        metadata.retired_key = Some(std::mem::replace(&mut metadata.settings.key, change.name));
        metadata.save(&self.folder())?;
        left.extend(self.retire(&mut metadata, current.map(|(key, _)| key), change.new)?);
        Ok(left)
    }

    /// Returns the keyslots that `key` opens.
    fn check_opens(&self, metadata: &Metadata, key: &Key) -> Result<Vec<Keyslot>> {
        let slots = self.keyslots(&metadata.image(&self.folder()), key)?;
        match slots.is_empty() {
            true => Err(Error::Unlock {
                name: self.name.clone(),
                key: metadata.settings.key.clone(),
                source: Box::new(
                    luks::Error::WrongPassphrase { skipped: None, damaged: None }.into(),
                ),
            }),
            false => Ok(slots),
        }
    }

    fn working_keyslot(&self, image: &Path, key: &Key) -> Result<Option<Keyslot>> {
        Ok(self.keyslots(image, key)?.into_iter().find(|slot| slot.is_tried))
    }

    fn add_key(&self, image: &Path, current: &Key, cost: &Kdf, new: &Key) -> Result<()> {
        let cryptsetup = &self.catalog.config.cryptsetup;
        self.catalog.deriving(|| cryptsetup.add_key(image, current, new, cost))?;
        let added = self.working_keyslot(image, new)?.ok_or(Error::NewKeyRejected)?;
        // cryptsetup silently lowers a cost that it thinks too much for this machine's memory.
        if is_cheaper(&added.kdf, cost) {
            self.catalog.deriving(|| cryptsetup.remove_keyslot(image, added.id, current))?;
            return Err(Error::WeakerKeyslot(cost.to_string()));
        }
        Ok(())
    }

    /// Removes the keyslots of the retired key, if there is one. Returns its name if it is not given.
    fn retire(
        &self,
        metadata: &mut Metadata,
        retired: Option<&Key>,
        current: &Key,
    ) -> Result<Option<Label>> {
        let (Some(name), Some(retired)) = (&metadata.retired_key, retired) else {
            return Ok(metadata.retired_key.clone());
        };
        let (image, cryptsetup) = (metadata.image(&self.folder()), &self.catalog.config.cryptsetup);
        let remove = || -> Result<()> {
            // Two names may stand for the same bytes.
            let kept = self.check_opens(metadata, current)?;
            let mut slots = self.keyslots(&image, retired)?;
            slots.retain(|slot| kept.iter().all(|kept| kept.id != slot.id));
            slots.iter().try_for_each(|slot| {
                self.catalog.deriving(|| cryptsetup.remove_keyslot(&image, slot.id, current))
            })
        };
        remove().map_err(|error| Error::OldKeyRemains {
            name: self.name.clone(),
            key: name.clone(),
            source: error.into(),
        })?;
        metadata.retired_key = None;
        metadata.save(&self.folder()).map(|()| None)
    }

    fn keyslots(&self, image: &Path, key: &Key) -> Result<Vec<Keyslot>> {
        let header = header::read(image)?;
        header.check_supported()?;
        let mut opened = Vec::new();
        for slot in header.keyslots.iter().filter(|slot| slot.bound) {
            if let Ok(recipe) = &slot.recipe
                && self.catalog.deriving(|| slot.open(key.bytes()))?.is_some()
            {
                let is_tried = slot.priority != Priority::Ignore;
                opened.push(Keyslot { id: slot.id, kdf: recipe.kdf.clone(), is_tried });
            }
        }
        Ok(opened)
    }
}

fn is_cheaper(new: &Kdf, old: &Kdf) -> bool {
    match (new, old) {
        (Kdf::Argon2 { params: new, .. }, Kdf::Argon2 { params: old, .. }) => {
            new.m_cost() < old.m_cost() || new.t_cost() < old.t_cost()
        }
        (Kdf::Pbkdf2 { iterations: new, .. }, Kdf::Pbkdf2 { iterations: old, .. }) => new < old,
        _ => true,
    }
}
