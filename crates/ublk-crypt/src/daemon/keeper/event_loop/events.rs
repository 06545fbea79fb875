//! Waits for what happens, and turns it into events for the state machine.

use std::io::{self, Read};
use std::os::fd::AsFd;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use super::{Keeper, Resources};
use crate::daemon::keeper::{monitor, servers};
use crate::daemon::lifecycle::*;
use crate::frontend::Activity;
use crate::sys::first_ready;

/// The pause after a step that failed for lack of a descriptor, a thread or memory.
const SHORTAGE_PAUSE: Duration = Duration::from_millis(20);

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

impl Keeper {
    pub(super) fn next_event(&mut self) -> Event {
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
}
