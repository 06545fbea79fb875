//! Inline volumes, which a pod describes itself and which end with it. Each has a random key that is
//! forgotten as soon as the volume is unlocked.

use std::collections::HashMap;
use std::fs::File;
use std::io::Read;
use std::path::Path;

use ublk_crypt::volumes::{Host, Key, Label, MountOptions, Settings, VolumeLock};

use crate::bind;
use crate::driver::{Driver, lock};
use crate::error::{Error, Result, log};
use crate::request::{Access, DEFAULT_SIZE, Parameters, least_size};

impl Driver {
    pub(crate) fn publish_inline(
        &self,
        id: &Label,
        target: &Path,
        access: &Access,
        attributes: HashMap<String, String>,
    ) -> Result<()> {
        let volume = lock(&self.inline, id)?;
        let publish =
            || bind::bind(&volume.mount(&MountOptions::default())?, target, access.read_only);
        if volume.device()?.is_some() {
            return publish();
        }
        let settings = self.inline_settings(access, attributes)?;
        let key = Key::read(File::open("/dev/urandom")?.take(32))?;
        let make = || {
            // Nothing can open what a reboot or an earlier attempt left.
            volume.remove()?;
            self.check_can_serve(settings.format().map_or(DEFAULT_SIZE, |format| format.size))?;
            volume.create(settings, &key)?;
            volume.unlock(&key)?;
            publish()
        };
        make().inspect_err(|_| self.remove_inline(&volume).unwrap_or_else(log))
    }

    fn inline_settings(
        &self,
        access: &Access,
        mut attributes: HashMap<String, String>,
    ) -> Result<Settings> {
        let (fs, most) = (access.filesystem(), self.options.max_inline_size);
        let asked = attributes.remove("size").map(|size| size.parse()).transpose();
        let size = asked.map_err(Error::invalid("size"))?.unwrap_or(DEFAULT_SIZE.min(most));
        match size.max(least_size(fs)) {
            size if size > most => {
                Err(Error::Size(format!("at most {} MiB for an inline volume", most.0 >> 20)))
            }
            size => Ok(Parameters::parse(&attributes)?.settings(size, fs)),
        }
    }

    pub(crate) fn remove_inline(&self, volume: &VolumeLock) -> Result<()> {
        // With no key, one that has lost its keeper cannot be brought back.
        if let Some(device) = volume.device()?.filter(|device| device.needs_key()) {
            self.host.close(&device.name, true)?;
        }
        Ok(volume.remove()?)
    }

    /// Frees the space of those that a reboot has locked for good.
    pub(crate) fn remove_lost_inline(&self) -> Result<()> {
        for id in self.inline.list()? {
            let volume = self.inline.lock(&id)?;
            if volume.device()?.is_none() {
                volume.remove()?;
            }
        }
        Ok(())
    }
}
