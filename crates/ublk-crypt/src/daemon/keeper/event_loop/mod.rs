//! The keeper's state, and the loop that runs the state machine on it.

mod actions;
mod ending;
mod events;
mod task_work;

use std::collections::{BTreeMap, VecDeque};
use std::time::Instant;

use nix::sys::signalfd::SignalFd;

use super::control::Control;
use super::memory_reserve;
use super::monitor::Monitor;
use super::open_volume::OpenVolume;
use super::servers::Servers;
use super::tasks::Tasks;
use super::watch::Watch;
use crate::daemon::error::Result;
use crate::daemon::lifecycle::*;
use crate::frontend::{Clients, Tuning, WrittenBack};
use crate::luks::VolumeKey;
use crate::sys::Fd;
use crate::volume::{Kind, Totals};

pub struct Resources {
    pub volume: OpenVolume,
    pub control: Control,
    pub servers: Servers,
    pub tasks: Tasks<Done>,
    pub watch: Watch,
    /// An eventfd, signalled by the first request after an idle spell.
    pub monitor: Fd,
}

/// What a task brings back from its thread.
pub enum Done {
    Activation(Result<()>),
    Inspection(Box<OpenVolume>, Findings),
    WriteBack(Task, Result<WrittenBack>),
    Resize(Result<(u64, Result<()>)>),
    StopSent,
    Dismantling(Option<Shutdown>),
    Other(Task, Result<()>),
}

pub struct Keeper {
    held: Resources,
    signals: SignalFd,
    clients: Clients,
    key: Option<VolumeKey>,
    earlier_tuning: Option<Tuning>,
    events: VecDeque<Event>,
    timers: BTreeMap<Timer, Instant>,
    monitor: Monitor,
    next_sample: Option<Instant>,
    /// A write-back is judging whether there is a client, so none may be let in.
    judging_use: bool,
    client_stopped: bool,
    halted: bool,
    written_back: Option<WrittenBack>,
    /// Clients had errors before the volume began to close, so lost writes are no news.
    had_errors: Option<bool>,
}

impl Keeper {
    /// The client of an `open --foreground`, which is this process.
    pub const FOREGROUND: ClientId = 0;

    pub fn new(
        held: Resources,
        signals: SignalFd,
        clients: Clients,
        key: Option<VolumeKey>,
        earlier_tuning: Option<Tuning>,
    ) -> Self {
        Self {
            held,
            signals,
            clients,
            key,
            earlier_tuning,
            events: VecDeque::new(),
            timers: BTreeMap::new(),
            monitor: Monitor::default(),
            next_sample: Some(Instant::now()),
            judging_use: false,
            client_stopped: false,
            halted: false,
            written_back: None,
            had_errors: None,
        }
    }

    pub fn run(mut self, initial: Initial) -> Result<()> {
        let (mut machine, mut actions) = Machine::start(initial);
        loop {
            for action in actions {
                match action {
                    Action::Exit { client, error, withdrawn } => {
                        return self.exit(client, error, withdrawn);
                    }
                    Action::Leave => return Ok(()),
                    action => self.act(action),
                }
            }
            memory_reserve::grant(&self.held.volume.shared, &self.held.servers);
            actions = machine.handle(self.next_event());
        }
    }

    fn note_earlier_errors(&mut self) {
        let OpenVolume { record, shared, .. } = &self.held.volume;
        let failed = |kind| Totals::of(&shared.threads, kind).errors > 0;
        let any = || record.phase == Phase::Failed || failed(Kind::Write) || failed(Kind::Flush);
        self.had_errors.get_or_insert_with(any);
    }

    fn save(&mut self) {
        if self.held.volume.lock.save(&self.held.volume.record).is_err() {
            self.events.push_back(Event::PublishFailed);
        }
    }
}
