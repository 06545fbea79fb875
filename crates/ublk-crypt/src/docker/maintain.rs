//! The changes that an admin makes, because engines have no call for them.

use super::engine::{Engine, OWNER};
use super::error::Result;
use super::plugin::Plugin;
use crate::volumes::{self, Label, Rekey, Size};

impl Plugin {
    /// Returns whether the filesystem has grown too. If not, it does when it is next mounted.
    pub fn grow(&self, name: &Label, size: Size) -> Result<bool> {
        let volume = self.catalog.lock(name)?;
        let grown = match volume.grow(size)? {
            true => Ok(true),
            false => self.attach(&volume).and_then(|_| Ok(volume.grow(size)?)),
        };
        self.release(&volume).and(grown)
    }

    /// Returns the old keys that are not available, and so may still open the volume.
    pub fn rekey(&self, name: &Label, key: Label) -> Result<Vec<Label>> {
        let volume = self.catalog.lock(name)?;
        let metadata = volume.metadata()?;
        let new = self.keys.get(&key, name)?;
        let old = |old: Option<&Label>| match old.filter(|old| **old != key) {
            Some(old) => self.keys.find(old, name),
            None => Ok(None),
        };
        let (current, retired) =
            (old(Some(&metadata.settings.key))?, old(metadata.retired_key.as_ref())?);
        let (current, retired) = (current.as_ref(), retired.as_ref());
        Ok(volume.rekey(Rekey { name: key, new: &new, current, retired })?)
    }

    /// Returns the key's name if it is not available, so that the copy's journal was not replayed.
    pub fn snapshot(&self, name: &Label, new_name: &Label) -> Result<Option<Label>> {
        self.check_exists(name)?;
        if name == new_name {
            return Err(volumes::Error::Exists(name.clone()).into());
        }
        // In one order, or two commands could wait for each other.
        let first = self.catalog.lock(name.min(new_name))?;
        let second = self.catalog.lock(name.max(new_name))?;
        let (source, copy) = if name < new_name { (first, second) } else { (second, first) };
        self.check_not_missing(name).and_then(|()| self.check_not_missing(new_name))?;
        let settings = source.metadata()?.settings;
        // A service may hold a key for each volume, and the copy has the source's.
        let key = self.keys.find(&settings.key, name)?;
        let missing = key.is_none().then(|| settings.key.clone());
        copy.snapshot_of(&source, settings, key.as_ref())?;
        self.known_names.add(new_name)?;
        Ok(missing)
    }

    pub fn assign(&self, name: &Label, owner: Engine) -> Result<()> {
        Ok(self.catalog.lock(name)?.set_tag(OWNER, &owner.to_string())?)
    }
}
