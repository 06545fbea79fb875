//! Turns what happens into events for the state machine, and carries out its actions.

use std::collections::{BTreeMap, VecDeque};
use std::io::{self, Read};
use std::os::fd::AsFd;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use nix::sys::signalfd::SignalFd;

use super::control::{Control, Payload};
use super::memory_reserve;
use super::monitor::{self, Monitor};
use super::open_volume::OpenVolume;
use super::servers::{self, Servers};
use super::tasks::Tasks;
use super::watch::Watch;
use crate::daemon::error::{Error, Reply, Result};
use crate::daemon::lifecycle::*;
use crate::daemon::messages::{Handoff, Predecessor, answer};
use crate::daemon::{launch, sandbox, server, systemd};
use crate::error::{Categorized, Category};
use crate::frontend::{Activity, Clients, Tuning, Usage, WrittenBack};
use crate::luks::VolumeKey;
use crate::sys::{Fd, first_ready};
use crate::volume::{Kind, Totals};

/// The pause after a step that failed for lack of a descriptor, a thread or memory.
const SHORTAGE_PAUSE: Duration = Duration::from_millis(20);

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

#[derive(Clone, Copy)]
enum Source {
    Server(servers::Source),
    Tasks,
    Watch,
    Signals,
    Hangup(ClientId),
    Control,
    Monitor,
    Client,
    NewClient,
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

    fn act(&mut self, action: Action) {
        let Resources { volume, servers, tasks, control, monitor, .. } = &mut self.held;
        match action {
            Action::Spawn(purpose) => {
                self.events.extend(servers.spawn(purpose, volume, self.key.as_ref(), monitor))
            }
            Action::Activate(purpose) => {
                sandbox::protect_from_oom_killer();
                let activate = servers.activation(purpose, volume.clone());
                tasks.add(true, || Done::Activation(activate()));
            }
            Action::Discard => servers.discard(),
            Action::StopServer => {
                let stop = servers.stopping(volume.clone());
                tasks.add(false, || {
                    stop();
                    Done::StopSent
                });
            }
            Action::Run(task) => self.start_task(task),
            Action::TakeKey(client) => match control.take_payload(client) {
                Payload::Key(key) => self.key = Some(key),
                _ => self.events.push_back(Event::KeyLost),
            },
            Action::WipeKey => self.key = None,
            Action::Halt => volume.shared.halted.store(true, Relaxed),
            Action::RevertTuning => {
                if let Some(tuning) = self.earlier_tuning.take() {
                    volume.record.set_tuning(tuning);
                    self.save();
                }
            }
            Action::SetTimer(timer, delay) => {
                self.timers.insert(timer, Instant::now() + delay);
            }
            Action::Publish(status) => self.publish(status),
            Action::Log(message) => volume.log(message),
            Action::Reply(Self::FOREGROUND, Ok(_)) => {
                println!("{}", volume.record.path().display());
                systemd::notify_ready();
            }
            Action::Reply(Self::FOREGROUND, Err(error)) => volume.log(error),
            Action::Reply(client, reply) => {
                // Whichever way a refresh went, it is over.
                self.earlier_tuning = None;
                control.reply(client, reply);
            }
            Action::Exit { .. } | Action::Leave => unreachable!("`run` takes it"),
        }
    }

    fn publish(&mut self, Status { phase, reasons, deferred_close, standby }: Status) {
        if phase == Phase::Closing {
            self.note_earlier_errors();
        }
        let record = &mut self.held.volume.record;
        (record.phase, record.deferred_close, record.standby) = (phase, deferred_close, standby);
        record.trouble = Some(reasons.join("; ")).filter(|reasons| !reasons.is_empty());
        self.save();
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

    fn start_task(&mut self, task: Task) {
        if let Task::WriteBack { .. } = task {
            self.note_earlier_errors();
        }
        let (mut volume, tasks) = (self.held.volume.clone(), &mut self.held.tasks);
        match task {
            Task::Inspect => tasks.add(true, move || {
                let findings = volume.inspect();
                Done::Inspection(Box::new(volume), findings)
            }),
            Task::FinishOpening => tasks.add(false, move || {
                volume.record.endpoint.finish_opening();
                Done::Other(task, Ok(()))
            }),
            Task::OfferWriteTurn => {
                let activity = self.clients.activity().unwrap_or(Activity::Idle);
                tasks.add(true, move || Done::Other(task, volume.offer_write_turn(activity)));
            }
            Task::Dismantle => tasks.add(false, move || Done::Dismantling(volume.dismantle())),
            Task::ReleaseServer => {
                let server = self.held.servers.current().expect("it serves").process.pid;
                tasks.add(false, move || Done::Other(task, volume.release_server(server)));
            }
            Task::WriteBack { mode, serving } => {
                self.held.servers.current().inspect(|it| server::unpause(&it.process));
                self.judging_use = true;
                let usage = Usage {
                    force: mode == CloseMode::Force,
                    wait_briefly: mode == CloseMode::IfUnused,
                    serving,
                    connection: self.clients.connection().cloned(),
                };
                let endpoint = volume.record.endpoint;
                // It waits for the server, whose own waits are watched.
                tasks.add(false, move || {
                    Done::WriteBack(task, endpoint.write_back(usage).map_err(Into::into))
                });
            }
            Task::Disconnect => {
                self.clients.close();
                let written_back = self.written_back.take().unwrap_or_default();
                volume.shared.flush_failed.fetch_or(written_back.failed, Relaxed);
                tasks.add(true, move || {
                    let disconnected = volume.record.endpoint.disconnect(&volume.record.name);
                    drop(written_back);
                    Done::Other(task, disconnected.map_err(Into::into))
                });
            }
            Task::Flush => tasks.add(true, move || Done::Other(task, volume.flush())),
            Task::Resize => tasks.add(true, move || {
                let is_new = |size| size > volume.record.properties.size;
                let grow = |size| (size, if is_new(size) { volume.grow_to(size) } else { Ok(()) });
                Done::Resize(volume.possible_size().map(grow))
            }),
            Task::Exec(client) => {
                let had_key = self.key.is_some();
                let Err(error) = self.exec(client, volume);
                self.events.extend((had_key && self.key.is_none()).then_some(Event::KeyLost));
                self.events.push_back(Event::Finished(task, Err(error)));
            }
        }
    }

    fn exec(&mut self, client: ClientId, volume: OpenVolume) -> Result<std::convert::Infallible> {
        let Resources { control, servers, monitor, .. } = &mut self.held;
        let OpenVolume { mut record, lock, store, guard, .. } = volume;
        // What the server has yet to confirm cannot be handed over.
        if self.clients.await_server() {
            return Err(if servers.current().is_some() {
                Error::TryAgain
            } else {
                Error::NoServer
            });
        }
        let (Payload::Program(wanted, program), Some(requester)) =
            (control.take_payload(client), control.channel(client))
        else {
            return Err(Error::TryAgain);
        };
        record.endpoint.check_change(&wanted, &record.tuning, &self.clients)?;
        let copy = |descriptor: &dyn AsFd| descriptor.as_fd().try_clone_to_owned().map(Fd::new);
        let server_channel = servers.current().and_then(|server| server.channel.as_ref());
        let refresh = Some(Predecessor {
            tuning: Some(record.tuning.clone()),
            control: Some(copy(&control.listener)?),
            server_channel: server_channel.map(|channel| copy(channel)).transpose()?,
            monitor: Some(monitor.clone()),
        });
        record.tuning = wanted.over(record.tuning);
        let handoff = Handoff {
            deferred_close: record.deferred_close,
            record,
            lock,
            store,
            guard,
            clients: self.clients.clone(),
            requester: Some(copy(requester)?),
            key_checksum: None,
            leave_control_groups: false,
            refresh,
        };
        Err(launch::become_keeper(&program, handoff, &mut self.key))
    }

    fn task_done(&mut self, done: Done) -> Option<Event> {
        let volume = &mut self.held.volume;
        Some(match done {
            Done::Activation(outcome) => self.held.servers.activated(outcome, &mut self.clients)?,
            Done::Inspection(seen, findings) => {
                volume.pinned = seen.pinned;
                memory_reserve::follow_swap(
                    findings.holds_swap,
                    &volume.shared,
                    &self.held.servers,
                );
                let (record, seen_record) = (&mut volume.record, seen.record);
                if (&record.uuid, &record.location.device)
                    != (&seen_record.uuid, &seen_record.location.device)
                {
                    (record.uuid, record.location, volume.guard) =
                        (seen_record.uuid, seen_record.location, seen.guard);
                    self.save();
                }
                Event::Inspected(findings)
            }
            Done::WriteBack(task, outcome) => {
                self.judging_use = false;
                Event::Finished(task, outcome.map(|it| self.written_back = Some(it)).map(|()| None))
            }
            Done::Resize(outcome) => Event::Finished(
                Task::Resize,
                outcome.and_then(|(size, grown)| self.resized(size, grown)),
            ),
            Done::StopSent => {
                self.held.servers.stop_sent();
                return None;
            }
            Done::Dismantling(shutdown) => Event::Dismantled(shutdown),
            Done::Other(task, outcome) => Event::Finished(task, outcome.map(|()| None)),
        })
    }

    fn resized(&mut self, size: u64, grown: Result<()>) -> Reply {
        let record = &mut self.held.volume.record;
        if size == record.properties.size {
            return Ok(Some("the size is unchanged; grow the backing store first".into()));
        }
        match &grown {
            Ok(()) => (record.properties.size, record.pending_size) = (size, None),
            Err(error) if error.category() == Category::Unsupported => {
                record.pending_size = Some(size)
            }
            Err(_) => {}
        }
        self.save();
        let untold = "this client cannot be told; the new size will show when it next connects";
        grown.map(|()| (!self.clients.announce_resize()).then(|| untold.into()))
    }

    fn next_event(&mut self) -> Event {
        loop {
            if let Some(event) = self.events.pop_front() {
                return event;
            }
            // A close that was called off must not keep the disk from being mounted.
            if self.held.volume.record.phase != Phase::Closing && !self.judging_use {
                (self.written_back, self.had_errors) = (None, None);
            }
            // A server that finds the claim lost halts the volume, and an inspection then says why.
            let halted = self.held.volume.shared.halted.load(Relaxed);
            if std::mem::replace(&mut self.halted, halted) != halted {
                return Event::StoreChanged;
            }
            self.catch_up_with_client();
            if self.events.is_empty() && self.wait().is_err() {
                std::thread::sleep(SHORTAGE_PAUSE);
            }
        }
    }

    fn catch_up_with_client(&mut self) {
        // Before the client is answered, and so before it can write through another host.
        self.clients.is_away().inspect(|&away| self.held.volume.shared.set_client_away(away));
        if self.key.is_none() && self.held.servers.is_empty() {
            self.clients.configure_without_server();
        }
        self.held.servers.configure(&mut self.clients);
        let stopped = matches!(self.clients.activity(), Some(Activity::Paused | Activity::Idle));
        if std::mem::replace(&mut self.client_stopped, stopped) != stopped {
            self.events.push_back(Event::ClientStopped(stopped));
        }
        let pids = self.clients.pids();
        if pids != self.held.volume.record.clients {
            self.held.volume.record.clients = pids;
            self.save();
        }
        self.clients.take_log().iter().for_each(|line| self.held.volume.log(line));
    }

    fn keeper_wait(&self) -> Option<Duration> {
        self.held.tasks.longest_wait().max(self.held.servers.stopping_for())
    }

    /// Waits for one thing to happen, and deals with it.
    fn wait(&mut self) -> io::Result<()> {
        let now = Instant::now();
        let starved = !self.held.tasks.start_threads();
        if self.keeper_wait().is_some() {
            self.next_sample.get_or_insert(now + monitor::INTERVAL);
        }
        if self.next_sample.is_some_and(|due| due <= now) {
            self.sample(now);
            return Ok(());
        }
        if let Some((&timer, _)) = self.timers.iter().find(|(_, due)| **due <= now) {
            self.timers.remove(&timer);
            self.events.push_back(Event::Timer(timer));
            return Ok(());
        }

        let Resources { servers, tasks, watch, control, monitor, .. } = &self.held;
        let mut sources: Vec<_> =
            servers.sources().into_iter().map(|(it, fd)| (Source::Server(it), fd)).collect();
        // A change to the store is seen before a command that was given after it.
        sources.extend([
            (Source::Tasks, tasks.as_fd()),
            (Source::Watch, watch.as_fd()),
            (Source::Signals, self.signals.as_fd()),
        ]);
        sources.extend(control.connections().map(|(client, fd)| (Source::Hangup(client), fd)));
        sources.extend([
            (Source::Control, control.listener.as_fd()),
            (Source::Monitor, monitor.as_fd()),
        ]);
        let clients =
            [(Source::Client, self.clients.source()), (Source::NewClient, self.clients.listener())];
        sources.extend(
            clients
                .into_iter()
                .filter_map(|(it, fd)| Some((it, fd.filter(|_| !self.judging_use)?))),
        );
        let deadlines = self.timers.values().copied().chain(self.next_sample);
        let due = deadlines.chain(starved.then_some(now + SHORTAGE_PAUSE)).min();
        // poll counts whole milliseconds.
        let limit = due.map(|due| due - now + Duration::from_millis(1));
        let descriptors: Vec<_> = sources.iter().map(|(_, fd)| Some(*fd)).collect();
        match first_ready(&descriptors, limit)?.map(|index| sources[index].0) {
            Some(source) => self.attend(source),
            None => Ok(()),
        }
    }

    fn attend(&mut self, source: Source) -> io::Result<()> {
        let Resources { volume, servers, control, .. } = &mut self.held;
        let event = match source {
            Source::Server(source) => servers.attend(source, volume, &mut self.clients),
            Source::Tasks => {
                for done in self.held.tasks.take_results() {
                    let event = self.task_done(done);
                    self.events.extend(event);
                }
                None
            }
            Source::Watch => self.held.watch.take_events().then_some(Event::StoreChanged),
            Source::Signals => self.signals.read_signal()?.map(|_| Event::Terminate),
            Source::Hangup(client) => control.remove(client).map(|_| Event::Hangup(client)),
            Source::Control => {
                let accepted = control.accept(volume, self.key.is_some())?;
                accepted.map(|(client, command)| Event::Command(client, command))
            }
            Source::Monitor => {
                (&*self.held.monitor).read_exact(&mut [0; 8])?;
                self.next_sample.get_or_insert(Instant::now());
                None
            }
            Source::Client => {
                self.clients.attend(volume.record.properties, &volume.record.tuning);
                None
            }
            Source::NewClient => self.clients.accept().map(|()| None)?,
        };
        self.events.extend(event);
        Ok(())
    }

    fn sample(&mut self, now: Instant) {
        let (volume, has_server) = (&self.held.volume, self.held.servers.current().is_some());
        let sample = self.monitor.sample(&volume.shared, has_server, self.keeper_wait(), now);
        sample.log.iter().for_each(|line| volume.log(line));
        // A lost claim shows first as errors of the store.
        self.events.extend((!sample.log.is_empty()).then_some(Event::StoreChanged));
        self.next_sample = (!sample.asleep).then_some(now + monitor::INTERVAL);
        self.events.push_back(Event::Stalled(sample.stalled));
    }

    fn exit(
        mut self,
        client: Option<ClientId>,
        error: Option<Error>,
        withdrawn: bool,
    ) -> Result<()> {
        let requester = client.and_then(|client| self.held.control.remove(client));
        let OpenVolume { record, lock, shared, .. } = self.held.volume.clone();
        let had_errors = self.had_errors == Some(true);
        // The store must be free before anyone hears that it is.
        drop(self);
        // Whoever stopped the disk waits for the record to go before deleting it.
        if withdrawn {
            lock.remove();
        }
        let removed = record.endpoint.remove(&record.name, withdrawn).map_err(Error::from);
        lock.remove();
        let reply = match (error, shared.flush_failed.load(Relaxed)) {
            (Some(error), _) => Err(error),
            (None, true) if had_errors => Ok(Some(Error::Unflushed.to_string())),
            (None, true) => Err(Error::Unflushed),
            (None, false) => removed.map(|()| None),
        };
        let reply = answer(reply);
        match (requester, &reply) {
            (Some(requester), _) => drop(requester.send(&reply)),
            (None, Err(error)) if client.is_none() => {
                crate::daemon::log::log(format_args!("{}: {error}", record.name))
            }
            (None, _) => {}
        }
        Ok(reply.map(drop)?)
    }
}
