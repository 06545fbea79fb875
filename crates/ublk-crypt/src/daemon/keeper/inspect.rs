//! Noticing that someone has formatted, re-encrypted, cut, renamed or deleted the store under us.
//!
//! No lock stops cryptsetup on a plain file, so the store is looked at again whenever it may have.

use std::fs::{self, File};
use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use super::open_volume::OpenVolume;
use crate::daemon::error::NO_KEYSLOT;
use crate::daemon::lifecycle::Findings;
use crate::daemon::registry;
use crate::daemon::volume_info::VolumeInfo;
use crate::frontend::{Stack, swap_areas};
use crate::luks::{self, Header, Reencryption};
use crate::sys::file::{FileId, path_of};
use crate::volume::{Access, ReencryptionGuard, header, loop_device_on, network};

const LOCK_TIMEOUT: Duration = Duration::from_secs(10);
const SWAP_IN_FILE: &str = "it holds swap and its store is a file, whose filesystem needs memory to write, \
    so the machine can hang when memory runs out; move the swap to a volume on a block device";

/// `None` if nothing could be learned, and `Some(None)` if there is no valid header.
fn header_in(file: std::io::Result<File>) -> Option<Option<Header>> {
    let file = file.ok()?;
    match header::locked(&file, LOCK_TIMEOUT, || Header::describe(&file)).ok()? {
        Err(luks::Error::Io(_)) => None,
        found => Some(found.ok()),
    }
}

/// Also through another of our volumes that is stored on this one.
fn holds_swap(stack: &Stack, others: &[VolumeInfo]) -> bool {
    let is_above = |other: &VolumeInfo| {
        stack.holds(other.store()) && holds_swap(&other.record.endpoint.stack(), others)
    };
    stack.swap_area().is_some() || others.iter().any(is_above)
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
        findings.warnings.extend(network::local_locks_warning(self.store.id));
        findings.fatal = self.inspect_claim().or_else(|| self.inspect_header(&mut findings));
        findings.warnings.extend(self.inspect_data());
        findings.warnings.extend(self.follow_shrinking());
        findings.holds_swap = self.follow_swap();
        if findings.holds_swap && matches!(self.store.id, FileId::File { .. }) {
            findings.warnings.push(SWAP_IN_FILE.into());
        }
        findings
    }

    fn inspect_claim(&self) -> Option<&'static str> {
        let is_lost = || {
            File::open(path_of(self.store.file())).is_ok_and(|it| self.store.has_lost_claim(&it))
        };
        // The server may have found it first, and only a lost claim makes a server halt the volume.
        (self.store.is_claim_leased() && (self.shared.halted.load(Relaxed) || is_lost()))
            .then_some("the NFS server took back its locks, so another host may have written to it")
    }

    fn inspect_data(&self) -> Option<String> {
        let access =
            if self.shared.buffered.load(Relaxed) { Access::Buffered } else { self.record.access };
        let is_evident = self.foreign_writes.are_evident(&self.store, access, &self.shared);
        (self.shared.foreign_write.fetch_or(is_evident, Relaxed) || is_evident).then(|| {
            "another program wrote to the backing store, so the volume may now hold a mix of old and \
             new data; close it, and then restore it or check its filesystem"
                .into()
        })
    }

    fn follow_swap(&mut self) -> bool {
        let endpoint = &self.record.endpoint;
        let holds_swap = endpoint.serves_kernel()
            && !swap_areas().is_empty()
            && holds_swap(&endpoint.stack(), &registry::all().unwrap_or_default());
        let pin = || self.lock.directory.pin_files().ok().map(Arc::new);
        self.pinned = holds_swap.then(|| self.pinned.clone().or_else(pin)).flatten();
        holds_swap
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

    fn inspect_header(&mut self, findings: &mut Findings) -> Option<&'static str> {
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
        if !ours.has_keyslot() && !record.opened_without_keyslot {
            findings.has_lost_keyslots = true;
            findings.warnings.push(format!(
                "{NO_KEYSLOT}, so the data is lost when the volume closes; copy it out now, unless you \
                 have a header backup or the volume key"
            ));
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
                findings.warnings.push(luks::REENCRYPTION_PENDING.into());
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
