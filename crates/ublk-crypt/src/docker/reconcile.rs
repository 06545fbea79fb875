//! Locking volumes whose users have gone without a word, and reviving those whose keeper died.

use std::collections::BTreeMap;

use super::error::Result;
use super::plugin::Plugin;
use crate::daemon::log;
use crate::volumes::{Label, MountTable, labels_in};

/// How many requests each volume had served when it was last seen.
pub(super) type Activity = BTreeMap<Label, u64>;

impl Plugin {
    pub(super) fn reconcile(&self, activity: &mut Activity) -> Result<()> {
        let names = labels_in(&self.users_dir, "")?;
        activity.retain(|name, _| names.contains(name));
        let mut mounts = None;
        for name in names.iter().filter(|name| self.catalog.contains(name)) {
            let mounts = mounts.get_or_insert_with(|| self.catalog.mount_table());
            self.reconcile_one(name, mounts, activity).unwrap_or_else(log);
        }
        Ok(())
    }

    /// Takes in the volumes that an earlier release made, or that were copied into the data folder.
    pub(super) fn learn_names(&self) -> Result<()> {
        for name in self.catalog.list()?.iter().filter(|name| !self.known_names.contains(name)) {
            // Whoever has the lock may be removing the volume.
            if let Some(_lock) = self.catalog.try_lock(name)?
                && self.catalog.contains(name)
            {
                self.known_names.add(name)?;
            }
        }
        Ok(())
    }

    fn reconcile_one(
        &self,
        name: &Label,
        mounts: &MountTable,
        activity: &mut Activity,
    ) -> Result<()> {
        // A slow call on one volume must not keep the others unlocked.
        let Some(volume) = self.catalog.try_lock(name)? else { return Ok(()) };
        if volume.device()?.is_some_and(|device| device.needs_key()) {
            // With its key gone, it may still be possible to lock it.
            self.attach(&volume).map(drop).unwrap_or_else(log);
        }
        // Docker seeds a new volume through our own mount, for as long as that takes.
        let served = volume.device()?.map_or(0, |device| device.requests);
        let is_active = activity.insert(name.clone(), served) != Some(served);
        if is_active && !self.users(&volume).is_empty() || volume.is_in_use(mounts)? {
            return Ok(());
        }
        self.release(&volume).map(drop)
    }
}
