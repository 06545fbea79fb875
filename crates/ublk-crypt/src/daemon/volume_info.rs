//! An open volume, as other processes see it.

use std::fmt;
use std::fs::File;
use std::path::PathBuf;
use std::sync::atomic::Ordering::Relaxed;

use super::directory::{self, KEEPER, SERVER, VolumeDirectory};
use super::error::Result;
use super::lifecycle::Phase;
use super::name::Name;
use super::record::Record;
use crate::sys::file::FileId;
use crate::sys::process::Process;
use crate::volume::{Access, Kind, Location, Shared};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum State {
    Opening,
    Active,
    Recovering,
    Suspending,
    Suspended,
    Closing,
    Failed,
    Unsupervised,
    Dead,
}

impl fmt::Display for State {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{self:?}").to_lowercase())
    }
}

pub struct VolumeInfo {
    pub record: Record,
    pub(super) version: u32,
    pub(super) directory: VolumeDirectory,
    pub keeper_alive: bool,
    pub server_alive: bool,
}

impl VolumeInfo {
    pub(super) fn read(directory: VolumeDirectory) -> Result<Self> {
        let lock_file = directory.lock_file()?;
        let (version, record) = directory.read_record()?;
        let keeper_alive = directory::has_owner(&lock_file)?;
        let server_alive = SERVER.is_held_by_another(&lock_file)?;
        Ok(Self { record, version, directory, keeper_alive, server_alive })
    }

    pub fn state(&self) -> State {
        match (self.record.phase, self.keeper_alive, self.server_alive) {
            (Phase::Failed, ..) => State::Failed,
            (_, false, true) => State::Unsupervised,
            (_, false, false) => State::Dead,
            (Phase::Opening, ..) => State::Opening,
            (Phase::Suspending, ..) => State::Suspending,
            (Phase::Suspended, ..) => State::Suspended,
            (Phase::Closing, ..) => State::Closing,
            (Phase::Active, _, true) => State::Active,
            (Phase::Active | Phase::Recovering, ..) => State::Recovering,
        }
    }

    /// Why I/O waits or fails, and whatever else is wrong.
    pub fn reason(&self) -> Option<String> {
        let of_state = match self.state() {
            State::Recovering if self.record.trouble.is_none() => "I/O waits for a new server",
            State::Suspending => "I/O waits, and the server finishes what it has begun",
            State::Suspended => "the key is wiped, and I/O waits for `resume`",
            State::Closing => "its users are cut off, and its last writes are being flushed",
            State::Unsupervised => {
                "the keeper has died, so a crash of the server would not be repaired"
            }
            State::Dead => {
                "the keeper and the server have died; run the same `open` command again, or `close --force`"
            }
            _ => "",
        };
        let mut reasons = vec![of_state.to_owned()];
        reasons.extend(self.record.trouble.clone());
        if let Ok(shared) = self.shared() {
            if self.server_alive && shared.waiting_for_space.load(Relaxed) != 0 {
                reasons.push("the backing store is full, and writes wait for space".into());
            }
            if self.server_alive && shared.awaiting_write_turn.load(Relaxed) {
                reasons
                    .push("I/O waits, because another volume is writing to the same store, or its locks do not answer".into());
            }
            reasons.extend(Kind::ALL.iter().filter_map(|&kind| shared.describe_store_error(kind)));
            if shared.flush_failed.load(Relaxed) {
                reasons.push(
                    "a flush failed, so every flush fails until the volume is reopened".into(),
                );
            }
        }
        reasons.retain(|reason| !reason.is_empty());
        (!reasons.is_empty()).then(|| reasons.join("; "))
    }

    pub fn name(&self) -> &Name {
        &self.record.name
    }

    /// What a client opens.
    pub fn path(&self) -> PathBuf {
        self.record.path()
    }

    pub fn store(&self) -> FileId {
        self.record.store
    }

    pub fn location(&self) -> &Location {
        &self.record.location
    }

    pub fn size(&self) -> u64 {
        self.record.properties.size
    }

    /// The N of /dev/ublkbN.
    pub fn device_number(&self) -> Option<u32> {
        self.record.endpoint.device_number()
    }

    /// The process that is connected, and then those that wait to be.
    pub fn clients(&self) -> impl Iterator<Item = i32> {
        // One that gives up waiting is not noticed until its turn comes.
        let is_there = |pid: &i32| *pid == 0 || Process::open(*pid as u32).is_ok();
        self.record.clients.iter().copied().filter(|_| self.keeper_alive).filter(is_there)
    }

    pub fn access(&self) -> Access {
        match self.shared() {
            Ok(shared) if shared.buffered.load(Relaxed) => Access::Buffered,
            _ => self.record.access,
        }
    }

    pub fn shared(&self) -> Result<Shared> {
        Ok(self.directory.shared()?)
    }

    /// Requests completed since the volume was opened.
    pub fn requests(&self) -> Result<u64> {
        Ok(self.shared()?.requests())
    }

    fn lock_file(&self) -> Option<File> {
        self.directory.lock_file().ok()
    }

    /// `None` also if it is in a PID namespace that we cannot see into.
    pub fn keeper(&self) -> Option<Process> {
        directory::process_holding(KEEPER, &self.lock_file()?, &self.record).ok()?
    }

    pub fn server(&self) -> Option<Process> {
        directory::process_holding(SERVER, &self.lock_file()?, &self.record).ok()?
    }
}
