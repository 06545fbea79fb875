//! Noticing that someone has formatted, re-encrypted, cut, renamed or deleted the store under us.
//!
//! No lock stops cryptsetup on a plain file, so the store is looked at again whenever it may have.

use std::fs::{self, File};
use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use super::open_volume::OpenVolume;
use crate::daemon::lifecycle::Findings;
use crate::luks::{self, Header, Reencryption};
use crate::sys::file::{FileId, path_of};
use crate::volume::{ReencryptionGuard, header, loop_device_on};

const LOCK_TIMEOUT: Duration = Duration::from_secs(10);

/// `None` if nothing could be learned, and `Some(None)` if there is no valid header.
fn header_in(file: std::io::Result<File>) -> Option<Option<Header>> {
    let file = file.ok()?;
    match header::locked(&file, LOCK_TIMEOUT, || Header::describe(&file)).ok()? {
        Err(luks::Error::Io(_)) => None,
        found => Some(found.ok()),
    }
}

impl OpenVolume {
    /// Also follows a change of the store's name, or of the volume's UUID.
    pub fn inspect(&mut self) -> Findings {
        let mut findings = Findings::default();
        self.inspect_names(&mut findings);
        findings.warnings.extend(loop_device_on(self.store.id, true).map(|device| {
            format!(
                "{} also leads to the backing store, as after `cryptsetup open`; close that at \
                 once, since two writers destroy a filesystem",
                device.display()
            )
        }));
        findings.fatal = self.inspect_header(&mut findings.warnings);
        findings.warnings.extend(self.follow_shrinking());
        findings
    }

    fn inspect_names(&mut self, findings: &mut Findings) {
        let (file, id) = (self.store.file(), self.store.id);
        let FileId::File { .. } = id else { return };
        if file.metadata().is_ok_and(|found| found.nlink() == 0) {
            findings.deleted = !self.store.read_only;
            findings.warnings.push(format!(
                "the backing file has been deleted or replaced, so the data goes when the volume \
                 closes; to save it, `suspend` and copy /proc/{}/fd/{}",
                std::process::id(),
                file.as_raw_fd()
            ));
        } else if FileId::at(&self.record.location.device) != Some(id) {
            match fs::read_link(path_of(file)).ok().filter(|path| FileId::at(path) == Some(id)) {
                Some(path) => self.record.location.device = path.into(),
                None => findings.warnings.push(format!(
                    "{} no longer leads to the backing file, so writes go to another name of it",
                    self.record.location.device.display()
                )),
            }
        }
    }

    fn inspect_header(&mut self, warnings: &mut Vec<String>) -> Option<&'static str> {
        const REPLACED: &str = "its LUKS header was overwritten, or its volume key was changed";
        let record = &self.record;
        // Not the claim's own description, whose flock would be shared with the server.
        let on_store = header_in(File::open(path_of(self.store.file())));
        match (&on_store, &record.store_fingerprint) {
            (Some(Some(header)), Some(expected)) if header.fingerprints.contains(expected) => {}
            (None, _) | (Some(None), None) => {}
            // What the store once held is part of a detached volume's data, for clients to overwrite.
            (Some(None), _)
                if record.location.header.is_some() && record.geometry.data_offset == 0 => {}
            _ => return Some(REPLACED),
        }
        let ours = match &record.location.header {
            Some(detached) => header_in(File::open(&**detached)),
            None => on_store,
        }??;
        if !ours.fingerprints.contains(&record.fingerprint) {
            return Some(REPLACED);
        }
        // cryptsetup names its lock after the UUID, which `luksUUID` can change at any time.
        if ours.uuid != record.uuid {
            self.guard = match ours.reencryption {
                // Too late: data may be moving.
                Some(_) => None,
                None => ReencryptionGuard::take(&ours).unwrap_or_default(),
            };
            self.record.uuid = ours.uuid;
        }
        match ours.reencryption? {
            // With the guard held, cryptsetup can mark the header but cannot move any data.
            Reencryption::Pending if self.guard.is_some() => {
                warnings.push(luks::REENCRYPTION_PENDING.into());
                None
            }
            _ => Some("cryptsetup has begun to re-encrypt it"),
        }
    }

    /// A write past a file's end would leave a hole, which later reads would decrypt to noise.
    fn follow_shrinking(&self) -> Option<String> {
        if let Ok(store_size) = self.store.size() {
            let left = store_size.saturating_sub(self.record.geometry.data_offset);
            self.shared.size.fetch_min(left, Relaxed);
        }
        let left = Some(self.shared.size()).filter(|&left| left < self.record.properties.size)?;
        Some(format!("the backing store has shrunk, and requests past byte {left} fail"))
    }
}
