//! Who has asked for a volume.
//!
//! Engines say who uses a volume, but their Unmount calls go missing when they restart. So their
//! word is trusted while a container may still be starting, and the mount table after that.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use crate::error::IoContext;
use crate::volumes::VolumeLock;

/// How long a container may take from Mount to having the volume in its namespace.
const STARTING_TIME: Duration = Duration::from_secs(30);
/// The same, while the engine keeps mounting volumes, which may be that container's others.
const LONGEST_STARTING_TIME: Duration = Duration::from_secs(600);
/// Podman counts its users itself, keeps that count across restarts, and always sends this ID.
pub(super) const PODMAN: &str = "2f73349cfc4630255319c6c8dfc1b46a8996ace9d14d8e07563b165915918ec2";

/// The Mount calls for all volumes: how many are under way, and the last to end.
#[derive(Default)]
pub(super) struct MountCalls(Mutex<(u32, Option<Instant>)>);

impl MountCalls {
    fn state(&self) -> MutexGuard<'_, (u32, Option<Instant>)> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn track<T>(&self, call: impl FnOnce() -> T) -> T {
        self.state().0 += 1;
        let outcome = call();
        let mut state = self.state();
        *state = (state.0 - 1, Some(Instant::now()));
        outcome
    }

    fn are_recent(&self) -> bool {
        let (under_way, last) = *self.state();
        under_way > 0 || last.is_some_and(|last| last.elapsed() < STARTING_TIME)
    }
}

/// How often each ID has mounted a volume. `docker cp` reuses the ID of a running container.
///
/// Its file is there from before the volume is unlocked until after it is locked, so the files
/// name every volume that may need locking, whenever the plugin was killed.
pub(super) struct Users {
    path: PathBuf,
    counts: BTreeMap<String, u32>,
}

impl Users {
    pub fn load(folder: &Path, volume: &VolumeLock) -> Self {
        let path = folder.join(&**volume.name());
        let counts = fs::read(&path).ok().and_then(|json| serde_json::from_slice(&json).ok());
        Self { counts: counts.unwrap_or_default(), path }
    }

    pub fn create_file(&self) -> io::Result<()> {
        File::options()
            .append(true)
            .create(true)
            .open(&self.path)
            .map(drop)
            .doing(self.path.display())
    }

    pub fn remove_file(self) {
        let _ = fs::remove_file(self.path);
    }

    pub fn add(&mut self, id: &str) -> io::Result<()> {
        let count = self.counts.entry(id.into()).or_default();
        *count = if id == PODMAN { 1 } else { count.saturating_add(1) };
        self.save()
    }

    pub fn remove(&mut self, id: &str) -> io::Result<()> {
        let Some(count) = self.counts.remove(id) else { return Ok(()) };
        self.counts.extend((count > 1).then(|| (id.to_owned(), count - 1)));
        self.save()
    }

    fn save(&self) -> io::Result<()> {
        let name = self.path.file_name().unwrap_or_default().display();
        let draft = self.path.with_file_name(format!(".{name}"));
        fs::write(&draft, serde_json::to_vec(&self.counts)?)
            .and_then(|()| fs::rename(draft, &self.path))
            .doing(self.path.display())
    }

    pub fn is_empty(&self) -> bool {
        self.counts.is_empty()
    }

    pub fn are_believable(&self, mounts: &MountCalls) -> bool {
        let limit = if mounts.are_recent() { LONGEST_STARTING_TIME } else { STARTING_TIME };
        let changed = fs::metadata(&self.path).and_then(|file| file.modified());
        let age = changed.ok().and_then(|time| time.elapsed().ok());
        self.counts.contains_key(PODMAN) || !self.is_empty() && age.is_none_or(|age| age < limit)
    }
}
