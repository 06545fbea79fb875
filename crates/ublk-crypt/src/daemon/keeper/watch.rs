//! Noticing that someone has formatted, re-encrypted or cut the volume under us.
//!
//! No lock stops cryptsetup on a plain file. So the header is looked at again whenever another
//! program closes the store after writing, which needs no polling.

use std::fs::File;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use nix::sys::inotify::{AddWatchFlags, InitFlags, Inotify};

use super::Keeper;
use crate::daemon::{Phase, Record};
use crate::luks::{self, Header};
use crate::sys::file::path_of;
use crate::volume::{ReencryptionGuard, Store, header};

const LOCK_PATIENCE: Duration = Duration::from_secs(10);

pub(super) struct Watch(Inotify);

impl Watch {
    pub fn new(record: &Record, store: &Store) -> nix::Result<Self> {
        let inotify = Inotify::init(InitFlags::IN_CLOEXEC | InitFlags::IN_NONBLOCK)?;
        inotify.add_watch(&path_of(store.file()), AddWatchFlags::IN_CLOSE_WRITE)?;
        // A detached header may be on a stick that has been unplugged by now.
        record
            .location
            .header
            .as_deref()
            .map(|header| inotify.add_watch(header, AddWatchFlags::IN_CLOSE_WRITE));
        Ok(Self(inotify))
    }
}

impl AsFd for Watch {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// `None` if nothing could be learned, and `Some(None)` if there is no valid header.
fn header_in(file: std::io::Result<File>) -> Option<Option<Header>> {
    match header::while_locked(&file.ok()?, LOCK_PATIENCE, Header::describe).ok()? {
        Err(luks::Error::Io(_)) => None,
        found => Some(found.ok()),
    }
}

impl Keeper {
    pub(super) fn inspect_store(&mut self, watch: &Watch) {
        while watch.0.read_events().is_ok() {}
        if self.record.phase == Phase::Failed {
            return;
        }
        match self.header_trouble() {
            Some(trouble) if self.server.is_some() => self.fail(trouble),
            Some(trouble) => self.give_up(trouble),
            None => self.follow_shrinking(),
        }
    }

    fn header_trouble(&mut self) -> Option<&'static str> {
        const REPLACED: &str = "its LUKS header was overwritten, or its volume key was changed";
        // Not the claim's own description, whose flock would be shared with the server.
        let on_store = header_in(File::open(path_of(self.store.file())));
        match (&on_store, &self.record.store_fingerprint) {
            (Some(Some(header)), Some(expected)) if header.fingerprints.contains(expected) => {}
            (None, _) | (Some(None), None) => {}
            // What the store once held is part of a detached volume's data, for clients to overwrite.
            (Some(None), _)
                if self.record.location.header.is_some()
                    && self.record.geometry.data_offset == 0 => {}
            _ => return Some(REPLACED),
        }
        let ours = match &self.record.location.header {
            Some(detached) => header_in(File::open(&**detached)),
            None => on_store,
        }??;
        if !ours.fingerprints.contains(&self.record.fingerprint) {
            return Some(REPLACED);
        }
        if ours.uuid != self.record.uuid {
            self.follow_uuid(&ours);
        }
        // With the guard held, cryptsetup can begin to re-encrypt but cannot move any data.
        (self.guard.is_none() && ours.refusal.is_some())
            .then_some("cryptsetup has begun to re-encrypt it")
    }

    /// cryptsetup names its lock after the UUID, which `luksUUID` can change at any time.
    fn follow_uuid(&mut self, header: &Header) {
        self.guard = match header.refusal {
            // Too late: data may have moved already.
            Some(_) => None,
            None => ReencryptionGuard::take(header).unwrap_or_default(),
        };
        self.record.uuid = header.uuid.clone();
        self.save();
    }

    /// A write past a file's end would leave a hole, which later reads would decrypt to noise.
    fn follow_shrinking(&mut self) {
        let Ok(store_size) = self.store.size() else { return };
        let left = store_size.saturating_sub(self.record.geometry.data_offset);
        if left < self.shared.size() {
            self.shared.size.store(left, Relaxed);
            let trouble =
                format!("the backing store has shrunk, and requests past byte {left} fail");
            self.log(&trouble);
            self.record.trouble = Some(trouble);
            self.save();
        }
    }
}
