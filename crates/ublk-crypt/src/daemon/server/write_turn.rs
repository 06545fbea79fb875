//! Which of the volumes on one store may write to it. There are two during a live migration.
//!
//! A volume takes the turn when its client's rings start. It keeps it through a pause, until a
//! destination asks for it, and gives it up at once when it has no client. A client that has run
//! before never asks: it is a source that resumes, and a paused destination must not give way to it.
//!
//! A lock call can fail while a file server restarts. That only means waiting, and trying again.

use std::io;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use crate::frontend::Activity;
use crate::volume::{Access, State, Store, Volume};

pub struct WriteTurn<'a> {
    volume: &'a Volume,
    access: Access,
    wanted: Activity,
    since: Instant,
    /// The claim keeps the turn across servers, so a new one starts with this set.
    may_be_held: bool,
    /// This server has held the turn ever since it last dropped the store's cache.
    cache_is_fresh: bool,
    running: bool,
}

/// For a volume whose client has stopped, and whose writes are flushed. Gives up the turn if the
/// client has gone or a destination asks, and returns whether it did.
pub fn offer_write_turn(
    store: &Store,
    shared: &State,
    activity: Activity,
    before_giving_up: impl FnOnce(),
) -> io::Result<bool> {
    store.declare_presence(shared.flush_failed.load(Relaxed))?;
    let is_wanted = store.is_write_turn_wanted()?;
    if is_wanted {
        shared.forget_last_writes();
    }
    let gives_up = is_wanted || activity == Activity::Idle;
    if gives_up {
        before_giving_up();
        store.give_up_write_turn()?;
    }
    Ok(gives_up)
}

impl<'a> WriteTurn<'a> {
    pub fn new(volume: &'a Volume, access: Access) -> Self {
        let (wanted, since) = (Activity::Running { first_time: false }, Instant::now());
        Self {
            volume,
            access,
            wanted,
            since,
            may_be_held: true,
            cache_is_fresh: false,
            running: false,
        }
    }

    /// Returns whether rings may run. If they may not yet, [`poll`](Self::poll) says when.
    pub fn begin(&mut self, activity: Activity) -> bool {
        (self.wanted, self.since) = (activity, Instant::now());
        match activity {
            Activity::Running { .. } if self.running => true,
            Activity::Running { first_time } => self.try_run(first_time),
            Activity::Paused | Activity::Idle => false,
        }
    }

    fn try_run(&mut self, ask: bool) -> bool {
        let Volume { store, shared, .. } = self.volume;
        let mut attempt = || {
            // The client's next flush is meant to cover what it wrote through its source.
            shared.flush_failed.fetch_or(ask && store.has_another_lost_writes()?, Relaxed);
            let may_run = self.try_hold()? && store.is_fence_clear()?;
            store.ask_for_write_turn(ask && !may_run).map(|()| may_run)
        };
        self.running = attempt().unwrap_or(false);
        shared.awaiting_write_turn.store(!self.running, Relaxed);
        self.running
    }

    /// Also for a snapshot, which would miss another volume's writes.
    pub fn try_hold(&mut self) -> io::Result<bool> {
        let Volume { store, shared, .. } = self.volume;
        let taken = store.try_take_write_turn()?;
        self.may_be_held = taken;
        if taken && !self.cache_is_fresh {
            shared.forget_last_writes();
            if self.access != Access::Inline {
                store.drop_cache()?;
            }
        }
        self.cache_is_fresh = taken;
        Ok(taken)
    }

    /// Once the workers have let go of their rings. A client sends no flush before it migrates.
    pub fn stopped(&mut self) {
        let Volume { store, shared, .. } = self.volume;
        if std::mem::take(&mut self.running) && !store.read_only {
            shared.flush_failed.fetch_or(store.file().sync_data().is_err(), Relaxed);
        }
        // On a store that does not share its locks, the client may now write through another host.
        self.cache_is_fresh &= !shared.is_client_away();
        shared.awaiting_write_turn.store(false, Relaxed);
        // Giving up the turn withdraws the request too.
        self.may_be_held |= store.ask_for_write_turn(false).is_err();
        self.poll();
    }

    /// When to call [`poll`](Self::poll). Locks are all that two hosts share, and they wake nobody.
    pub fn poll_interval(&self) -> Option<Duration> {
        let waiting = match self.wanted {
            Activity::Running { .. } => self.volume.shared.awaiting_write_turn.load(Relaxed),
            Activity::Paused | Activity::Idle => self.may_be_held && !self.volume.store.read_only,
        };
        let limits = (Duration::from_millis(1), Duration::from_millis(250));
        waiting.then(|| (self.since.elapsed() / 64).clamp(limits.0, limits.1))
    }

    /// Returns true if rings that were waiting may now run.
    pub fn poll(&mut self) -> bool {
        let Volume { store, shared, write_log, .. } = self.volume;
        let activity = match self.wanted {
            _ if self.poll_interval().is_none() => return false,
            Activity::Running { first_time } => return self.try_run(first_time),
            // A snapshot keeps the turn as a paused client does.
            _ if write_log.is_in_use() => Activity::Paused,
            stopped => stopped,
        };
        let outcome = offer_write_turn(store, shared, activity, || write_log.detach());
        self.may_be_held = !matches!(outcome, Ok(true));
        self.cache_is_fresh &= matches!(outcome, Ok(false));
        false
    }
}
