//! Which of the volumes on one store may write to it. There are two during a live migration.
//!
//! A volume takes the turn when its client's rings start. It keeps it through a pause, until a
//! destination asks for it, and gives it up at once when it has no client. A client that has run
//! before never asks: it is a source that resumes, and a paused destination must not give way to it.

use std::io;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use crate::frontend::Activity;
use crate::volume::{Access, Volume};

pub struct WriteTurn<'a> {
    volume: &'a Volume,
    access: Access,
    wanted: Activity,
    since: Instant,
    /// It may be held. The claim keeps it across servers, so a new one starts with this set.
    held: bool,
    running: bool,
}

impl<'a> WriteTurn<'a> {
    pub fn new(volume: &'a Volume, access: Access) -> Self {
        let wanted = Activity::Running { first_time: false };
        Self { volume, access, wanted, since: Instant::now(), held: true, running: false }
    }

    /// Returns whether rings may run. If they may not yet, [`poll`](Self::poll) says when.
    pub fn begin(&mut self, activity: Activity) -> io::Result<bool> {
        (self.wanted, self.since) = (activity, Instant::now());
        match activity {
            Activity::Running { .. } if self.running => Ok(true),
            Activity::Running { first_time } => self.try_run(first_time),
            Activity::Paused | Activity::Idle => Ok(false),
        }
    }

    fn try_run(&mut self, ask: bool) -> io::Result<bool> {
        let Volume { store, shared, .. } = self.volume;
        self.running = self.try_hold()? && store.is_fence_clear()?;
        store.ask_for_write_turn(ask && !self.running)?;
        shared.awaiting_write_turn.store(!self.running, Relaxed);
        Ok(self.running)
    }

    /// Also for a snapshot, which would miss another volume's writes.
    pub fn try_hold(&mut self) -> io::Result<bool> {
        let taken = self.volume.store.try_take_write_turn()?;
        if taken && !self.held && self.access != Access::Inline {
            self.volume.store.drop_cache()?;
        }
        self.held = taken;
        Ok(taken)
    }

    /// Once the workers have let go of their rings. A client sends no flush before it migrates.
    pub fn stopped(&mut self) -> io::Result<()> {
        let Volume { store, shared, .. } = self.volume;
        if std::mem::take(&mut self.running) && !store.read_only {
            shared.flush_failed.fetch_or(store.file().sync_data().is_err(), Relaxed);
        }
        shared.awaiting_write_turn.store(false, Relaxed);
        store.ask_for_write_turn(false)?;
        self.poll().map(drop)
    }

    /// When to call [`poll`](Self::poll). Locks are all that two hosts share, and they wake nobody.
    pub fn poll_interval(&self) -> Option<Duration> {
        let waiting = match self.wanted {
            Activity::Running { .. } => self.volume.shared.awaiting_write_turn.load(Relaxed),
            Activity::Paused | Activity::Idle => self.held && !self.volume.store.read_only,
        };
        let limits = (Duration::from_millis(1), Duration::from_millis(250));
        waiting.then(|| (self.since.elapsed() / 64).clamp(limits.0, limits.1))
    }

    /// Returns true if rings that were waiting may now run.
    pub fn poll(&mut self) -> io::Result<bool> {
        let Volume { store, shared, write_log, .. } = self.volume;
        let give_up = match self.wanted {
            _ if self.poll_interval().is_none() => false,
            Activity::Running { first_time } => return self.try_run(first_time),
            Activity::Idle if !write_log.is_in_use() => true,
            // A destination would not know that writes have been lost.
            Activity::Paused if shared.flush_failed.load(Relaxed) => false,
            Activity::Paused | Activity::Idle => store.is_write_turn_wanted()?,
        };
        if give_up {
            write_log.detach();
            store.give_up_write_turn()?;
            self.held = false;
        }
        Ok(false)
    }
}
