//! Noticing that someone has formatted, re-encrypted, cut, renamed or deleted the store under us.
//!
//! No lock stops cryptsetup on a plain file. So the store is looked at again whenever another
//! program closes it after writing, or changes its names, which needs no polling.

use std::fs::{self, File};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::os::unix::fs::MetadataExt;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use nix::sys::inotify::{AddWatchFlags, InitFlags, Inotify};

use super::open_volume::OpenVolume;
use crate::daemon::lifecycle::Findings;
use crate::luks::{self, Header, Reencryption};
use crate::sys::file::{FileId, path_of};
use crate::volume::{ReencryptionGuard, header};

const LOCK_TIMEOUT: Duration = Duration::from_secs(10);

pub struct Watch(Inotify);

impl Watch {
    pub fn new(volume: &OpenVolume) -> nix::Result<Self> {
        let inotify = Inotify::init(InitFlags::IN_CLOEXEC | InitFlags::IN_NONBLOCK)?;
        let changes =
            AddWatchFlags::IN_CLOSE_WRITE | AddWatchFlags::IN_ATTRIB | AddWatchFlags::IN_MOVE_SELF;
        inotify.add_watch(&path_of(volume.store.file()), changes)?;
        // A detached header may be on a stick that has been unplugged by now.
        let detached = volume.record.location.header.as_deref();
        detached.map(|header| inotify.add_watch(header, AddWatchFlags::IN_CLOSE_WRITE));
        Ok(Self(inotify))
    }

    pub fn clear(&self) {
        while self.0.read_events().is_ok() {}
    }
}

impl AsFd for Watch {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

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
