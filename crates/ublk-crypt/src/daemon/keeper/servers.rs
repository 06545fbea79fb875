//! The server's process and its successor's, and the events that they give rise to.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use nix::sys::signal::Signal;
use nix::sys::wait::WaitStatus;

use super::open_volume::OpenVolume;
use crate::daemon::channel::Channel;
use crate::daemon::error::{Error, Result};
use crate::daemon::lifecycle::{Event, Exit, Purpose, StartFailure};
use crate::daemon::messages::{Answer, Order, Setup};
use crate::daemon::{launch, server};
use crate::error::{Category, IoContext};
use crate::frontend::{self, Clients, Placement, Presence, Takeover};
use crate::luks::VolumeKey;
use crate::sys::Fd;
use crate::sys::file::check_writeback;
use crate::sys::process::Process;

/// A server that crashes later than this is not taken to be one of a run.
const HEALTHY_AGE: Duration = Duration::from_secs(5);

pub struct ServerProcess {
    pub process: Process,
    /// Absent if its keeper died, or was of the first release.
    pub channel: Option<Channel>,
}

impl ServerProcess {
    fn channel(&self) -> io::Result<&Channel> {
        self.channel.as_ref().ok_or(io::ErrorKind::NotConnected.into())
    }

    fn order(&self, order: &Order) -> io::Result<()> {
        self.channel()?.send(order)?;
        self.channel()?.receive::<Answer<()>>()?.map_err(|refusal| {
            let no_memory = refusal.category == Category::NoMemory;
            io::Error::new(
                if no_memory { io::ErrorKind::OutOfMemory } else { io::ErrorKind::Other },
                refusal,
            )
        })
    }
}

impl frontend::Server for ServerProcess {
    fn process(&self) -> &Process {
        &self.process
    }

    fn start(&self) -> io::Result<()> {
        self.order(&Order::Start)
    }
}

struct Current {
    server: Arc<ServerProcess>,
    since: Instant,
    stopping_since: Option<Instant>,
    configuring: bool,
    /// A task is stopping it. Its exit waits for that, which must not meet the next server instead.
    held_by_task: bool,
}

enum Stage {
    Preparing,
    Prepared,
    /// A task has it, and sees for itself if it dies.
    Activating,
    /// It has failed, and has yet to end.
    Ending {
        error: Option<Error>,
        activated: bool,
    },
}

struct Successor {
    server: Arc<ServerProcess>,
    workers: Vec<(i32, Placement)>,
    stage: Stage,
}

#[derive(Clone, Copy, Debug)]
pub enum Source {
    ServerAnswer,
    ServerExit,
    SuccessorAnswer,
    SuccessorExit,
}

pub struct Servers {
    current: Option<Current>,
    successor: Option<Successor>,
}

impl Servers {
    pub fn new(running: Option<ServerProcess>) -> Self {
        Self { current: running.map(|server| Current::new(Arc::new(server))), successor: None }
    }

    pub fn current(&self) -> Option<&ServerProcess> {
        self.current.as_ref().map(|current| &*current.server)
    }

    pub fn is_empty(&self) -> bool {
        self.current.is_none() && self.successor.is_none()
    }

    /// Each one's process id, and whether it is still preparing while another serves.
    pub fn processes(&self) -> impl Iterator<Item = (u32, bool)> {
        let successor = self.successor.iter().map(|Successor { server, stage, .. }| {
            (server.process.pid, matches!(stage, Stage::Preparing) && self.current.is_some())
        });
        self.current().map(|server| (server.process.pid, false)).into_iter().chain(successor)
    }

    /// How long the server has been finishing its requests.
    pub fn stopping_for(&self) -> Option<Duration> {
        Some(self.current.as_ref()?.stopping_since?.elapsed())
    }

    /// An answer comes before the exit that follows it.
    pub fn sources(&self) -> Vec<(Source, BorrowedFd<'_>)> {
        let mut sources = Vec::new();
        if let Some(Current { server, configuring, held_by_task, .. }) = &self.current {
            let channel = server.channel.as_ref().filter(|_| *configuring);
            sources.extend(channel.map(|channel| (Source::ServerAnswer, channel.as_fd())));
            sources.extend((!held_by_task).then(|| (Source::ServerExit, server.process.as_fd())));
        }
        if let Some(Successor { server, stage, .. }) = &self.successor {
            let channel = server.channel.as_ref().filter(|_| matches!(stage, Stage::Preparing));
            sources.extend(channel.map(|channel| (Source::SuccessorAnswer, channel.as_fd())));
            if !matches!(stage, Stage::Activating) {
                sources.push((Source::SuccessorExit, server.process.as_fd()));
            }
        }
        sources
    }

    pub fn attend(
        &mut self,
        source: Source,
        volume: &OpenVolume,
        clients: &mut Clients,
    ) -> Option<Event> {
        match source {
            Source::ServerAnswer => {
                let current = self.current.as_mut()?;
                current.configuring = false;
                // If there is none, its exit comes next.
                clients.configured(current.server.channel().ok()?.receive::<Answer<()>>().ok()?);
                None
            }
            Source::ServerExit => Some(self.current.take()?.exited(volume, clients)),
            Source::SuccessorAnswer => self.successor.as_mut()?.answered(),
            Source::SuccessorExit => Some(self.successor.take()?.exited(volume)),
        }
    }

    /// Brings the server up to date with its client.
    pub fn configure(&mut self, clients: &mut Clients) {
        if let Some(current) = self.current.as_mut().filter(|it| it.stopping_since.is_none())
            && let Some(config) = clients.next_config()
        {
            let sent = current.server.channel().and_then(|it| it.send(&Order::Configure(config)));
            current.configuring = sent.is_ok();
            if sent.is_err() {
                // Its successor will be told.
                server::stop(&current.server.process);
            }
        }
    }

    /// Returns an event if it has failed already.
    pub fn spawn(
        &mut self,
        purpose: Purpose,
        volume: &OpenVolume,
        key: Option<&VolumeKey>,
        monitor: &Fd,
    ) -> Option<Event> {
        let mut attempt = || -> Result<()> {
            let (key, record) = (key.ok_or(Error::NoKey)?, &volume.record);
            let placements = record.endpoint.place_workers(&record.tuning)?;
            let (process, channel) = launch::server(&record.name, record.endpoint.serves_kernel())
                .doing("cannot start a server")?;
            let workers = placements.iter().map(|placement| (0, placement.clone())).collect();
            let setup = Setup {
                record: record.clone(),
                directory: volume.lock.directory.clone(),
                store: volume.store.clone(),
                guard: volume.guard.clone(),
                monitor: monitor.clone(),
                key_checksum: key.checksum(),
                placements,
                expendable: purpose != Purpose::Recovery,
            };
            let sent = channel.send(&setup).and_then(|()| channel.send_key(key));
            let server = Arc::new(ServerProcess { process, channel: Some(channel) });
            let successor =
                self.successor.insert(Successor { server, workers, stage: Stage::Preparing });
            if let Err(error) = sent {
                successor.end(Some(error.into()));
            }
            Ok(())
        };
        attempt().err().map(|error| Event::StartFailed(StartFailure { exit: Exit::Ended, error }))
    }

    /// The work of letting the successor take over. [`activated`](Self::activated) follows.
    pub fn activation(
        &mut self,
        purpose: Purpose,
        volume: OpenVolume,
    ) -> impl FnOnce() -> Result<()> + use<> {
        let successor = self.successor.as_mut().expect("only a prepared successor is activated");
        successor.stage = Stage::Activating;
        let (server, workers) = (successor.server.clone(), successor.workers.clone());
        move || {
            let OpenVolume { record, store, shared, .. } = &volume;
            server.order(&Order::Fence)?;
            // The last server may have died between seeing a writeback error and recording it.
            shared.flush_failed.fetch_or(check_writeback(store.file()).is_err(), Relaxed);
            let takeover = Takeover {
                first: purpose == Purpose::Open,
                name: &record.name,
                uuid: &record.uuid,
                store: &record.location.device,
                properties: record.properties,
                state: shared,
                workers: &workers,
            };
            Ok(record.endpoint.attach(&*server, &takeover)?)
        }
    }

    pub fn activated(&mut self, outcome: Result<()>, clients: &mut Clients) -> Option<Event> {
        if let Err(error) = outcome {
            self.successor.as_mut()?.end(Some(error));
            return None;
        }
        self.current = Some(Current::new(self.successor.take()?.server));
        clients.server_started();
        Some(Event::Activated)
    }

    pub fn discard(&mut self) {
        let given_up = || Some(io::Error::other("the new server was given up").into());
        self.successor.iter_mut().for_each(|successor| successor.end(given_up()));
    }

    /// The work of asking the server to stop. [`stop_sent`](Self::stop_sent) follows.
    pub fn stopping(&mut self, volume: OpenVolume) -> impl FnOnce() + use<> {
        let current = self.current.as_mut().expect("only a server that serves is stopped");
        (current.stopping_since, current.held_by_task) = (Some(Instant::now()), true);
        let server = current.server.clone();
        move || {
            volume.shared.quiesced.fetch_or(volume.record.endpoint.quiesce(), Relaxed);
            server::stop(&server.process);
        }
    }

    pub fn stop_sent(&mut self) {
        self.current.iter_mut().for_each(|current| current.held_by_task = false);
    }
}

impl Current {
    fn new(server: Arc<ServerProcess>) -> Self {
        Self {
            server,
            since: Instant::now(),
            stopping_since: None,
            configuring: false,
            held_by_task: false,
        }
    }

    fn exited(self, volume: &OpenVolume, clients: &mut Clients) -> Event {
        // Only a parent learns how a process ended.
        let status = self.server.process.reap();
        let clean = status
            .map_or(self.stopping_since.is_some(), |it| matches!(it, WaitStatus::Exited(_, 0)));
        clients.server_exited(clean && volume.shared.waiting_for_space.load(Relaxed) == 0);
        if !clean {
            volume.shared.restarts.fetch_add(1, Relaxed);
            volume.log(format_args!("the server {}", describe(status)));
        }
        let crashed = !clean && !was_killed(status) && self.since.elapsed() < HEALTHY_AGE;
        Event::ServerExited(classify(volume, clean, crashed))
    }
}

impl Successor {
    fn answered(&mut self) -> Option<Event> {
        match self.server.channel().ok()?.receive::<Answer<Vec<i32>>>() {
            Ok(Ok(threads)) => {
                self.workers.iter_mut().zip(threads).for_each(|(worker, id)| worker.0 = id);
                self.stage = Stage::Prepared;
                return Some(Event::Prepared);
            }
            Ok(Err(refusal)) => self.end(Some(refusal.into())),
            Err(_) => self.end(None),
        }
        None
    }

    fn end(&mut self, error: Option<Error>) {
        use io::ErrorKind::{BrokenPipe, ConnectionReset, UnexpectedEof};
        // How it ended says more than that it has.
        let says_nothing = |error: &Error| {
            matches!(error, Error::Io(it) | Error::Frontend(frontend::Error::Io(it))
                if matches!(it.kind(), BrokenPipe | ConnectionReset | UnexpectedEof))
        };
        if !matches!(self.stage, Stage::Ending { .. }) {
            let activated = matches!(self.stage, Stage::Activating);
            self.stage = Stage::Ending { error: error.filter(|it| !says_nothing(it)), activated };
            self.server.process.signal(Signal::SIGKILL);
        }
    }

    fn exited(self, volume: &OpenVolume) -> Event {
        let status = self.server.process.reap();
        let (error, activated) = match self.stage {
            Stage::Ending { error, activated } => (error, activated),
            _ => (None, false),
        };
        let error = error.unwrap_or_else(|| match was_killed(status) {
            true => Error::KilledStarting("server"),
            false => Error::DiedStarting { process: "server", how: describe(status) },
        });
        // Before it has seen a request, a crash is likelier a shortage than a fault.
        let crashed =
            activated && matches!(status, Some(WaitStatus::Signaled(..))) && !was_killed(status);
        Event::StartFailed(StartFailure { exit: classify(volume, false, crashed), error })
    }
}

fn was_killed(status: Option<WaitStatus>) -> bool {
    matches!(status, None | Some(WaitStatus::Signaled(_, Signal::SIGKILL, _)))
}

fn describe(status: Option<WaitStatus>) -> String {
    match status {
        Some(WaitStatus::Signaled(_, signal, _)) => format!("was ended by {signal}"),
        Some(WaitStatus::Exited(_, code)) => format!("exited with status {code}"),
        _ => "ended".into(),
    }
}

fn classify(volume: &OpenVolume, clean: bool, crashed: bool) -> Exit {
    let endpoint = &volume.record.endpoint;
    // Without recovery, it may be the server's death that has removed the disk.
    let may_be_withdrawn = clean || endpoint.has_recovery();
    if may_be_withdrawn && matches!(endpoint.presence(), Ok(Presence::Absent)) {
        return Exit::Withdrawn;
    }
    match endpoint.recovery_obstacle(&volume.shared) {
        Some(obstacle) => Exit::Unrecoverable(obstacle),
        None if crashed => Exit::Crashed,
        None => Exit::Ended,
    }
}
