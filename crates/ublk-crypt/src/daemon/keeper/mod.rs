//! The keeper process: it holds all that must outlive a server.
//!
//! It is one thread that does one thing at a time, so no two changes of state can interleave.

mod clients;
mod requests;
mod supervise;
mod watch;

use std::fs::File;
use std::os::fd::AsFd;
use std::os::unix::net::UnixListener;
use std::time::Duration;

use nix::sys::signal::Signal;

use super::channel::Channel;
use super::messages::{Handoff, Reply};
use super::registry::Entry;
use super::{Endpoint, Phase, Record, log, publish, sandbox, systemd, teardown};
use crate::failure::{Context, Exit, Result};
use crate::frontend::ublk::Disk;
use crate::frontend::vhost_user::{Connection, Wiring};
use crate::luks::VolumeKey;
use crate::sys::first_ready;
use crate::sys::process::catch_signals;
use crate::volume::{ReencryptionGuard, Shared, Store, header};
use supervise::Server;
use watch::Watch;

pub(super) const UNFLUSHED: &str = "the volume is closed, but its last writes did not reach the backing store; check that disk, then the filesystem";

/// How often a keeper that was told to end looks whether its volume is free.
const TERMINATION_INTERVAL: Duration = Duration::from_millis(250);

struct Keeper {
    record: Record,
    entry: Entry,
    store: Store,
    guard: Option<ReencryptionGuard>,
    shared: Shared,
    /// Absent while suspended.
    key: Option<VolumeKey>,
    server: Option<Server>,
    /// Servers in a row that died for nothing.
    strikes: u32,
    listener: Option<UnixListener>,
    connection: Option<Connection>,
    /// What the server last confirmed, and so what its successor starts from.
    wired: Wiring,
    terminating: bool,
    stopped_disk: Option<Disk>,
    /// Set once the volume is closed, to how that went.
    outcome: Option<Reply>,
}

pub fn main() -> Result<()> {
    nix::sys::prctl::set_name(c"ublk-crypt")?;
    let signals = catch_signals(&[Signal::SIGTERM, Signal::SIGINT, Signal::SIGHUP])?;
    let input = Channel::inherited()?;
    let Handoff {
        record,
        entry,
        store,
        guard,
        listener,
        connection,
        requester,
        terminating,
        key_checksum,
    } = input.receive()?;
    let requester = requester.map(|socket| socket.duplicate::<Channel>()).transpose()?;
    let bytes = input.receive_key()?;
    let key = match key_checksum {
        Some(checksum) => VolumeKey::received(bytes, &record.fingerprint, checksum).ok(),
        // The first release sends no checksum.
        None => header::describe(record.location.header_path())
            .ok()
            .and_then(|header| header.check_volume_key(bytes).ok()),
    };
    let mut keeper = Keeper {
        shared: entry.folder.shared()?,
        key,
        server: None,
        strikes: 0,
        listener: listener.map(|socket| socket.duplicate()).transpose()?,
        wired: connection.as_ref().map(Connection::wiring).unwrap_or_default(),
        stopped_disk: None,
        outcome: None,
        record,
        entry,
        store,
        guard,
        connection,
        terminating,
    };
    drop(input);
    let refreshed = keeper.record.keeper_pid == std::process::id();
    if requester.is_some() && !refreshed {
        nix::unistd::setsid()?;
        nix::unistd::dup2_stderr(File::options().write(true).open("/dev/null")?)?;
    }

    let (control, watch) = match keeper.begin() {
        Ok(sources) => sources,
        Err(failure) => {
            keeper.abandon_opening();
            drop(keeper);
            requester.map(|requester| requester.send(&Reply::Err(failure.clone())));
            return Err(failure);
        }
    };
    match requester {
        Some(requester) => drop(requester.send(&keeper.condition())),
        None => {
            println!("{}", keeper.record.path().display());
            systemd::notify_ready();
        }
    }

    let mut closer = None;
    let reply = loop {
        if let Some(outcome) = keeper.outcome.take() {
            break outcome;
        }
        let server = keeper.server.as_ref().map(|server| server.process.as_fd());
        let client = keeper.connection.as_ref().map(|connection| connection.socket().as_fd());
        let listener = keeper.listener.as_ref().map(AsFd::as_fd);
        let sources = [
            server,
            Some(signals.as_fd()),
            Some(control.as_fd()),
            Some(watch.as_fd()),
            client.or(listener),
        ];
        match first_ready(&sources, keeper.terminating.then_some(TERMINATION_INTERVAL))? {
            Some(0) => keeper.server_ended(),
            Some(1) => keeper.terminating |= signals.read_signal()?.is_some(),
            Some(2) => closer = keeper.answer_request(&control),
            Some(3) => keeper.inspect_store(&watch),
            Some(_) => keeper.attend_client(),
            // Refused while the volume is in use.
            None => drop(keeper.close(false)),
        }
    };
    let (name, stopped_disk) = (keeper.record.name.clone(), keeper.stopped_disk);
    // The store must be free before anyone hears that it is.
    drop(keeper);
    closer.map(|closer| closer.send(&reply));
    stopped_disk.map(|disk| teardown::remove_stopped_disk(&name, &disk)).transpose()?;
    reply.map(drop).inspect_err(|failure| log(format_args!("{name}: {failure}")))
}

impl Keeper {
    fn begin(&mut self) -> Result<(UnixListener, Watch)> {
        sandbox::prepare_keeper(!matches!(self.record.endpoint, Endpoint::VhostUser(_)))?;
        self.record.keeper_pid = std::process::id();
        let control = self.entry.listen().context("cannot make the control socket")?;
        let watch = Watch::new(&self.record, &self.store)
            .context("cannot watch the header; raise the sysctl fs.inotify.max_user_instances")?;
        match &self.record.endpoint {
            Endpoint::NewUblk { id, shape } => {
                let disk = Disk::add(*id, *shape)?;
                self.record.endpoint = Endpoint::Ublk(disk);
                self.entry.save(&self.record)?;
                disk.set_properties(self.record.properties)?;
                publish::name(&self.record.name, &disk)?;
            }
            Endpoint::VhostUser(socket) if self.listener.is_none() => {
                self.listener = Some(socket.listen()?)
            }
            _ => {}
        }
        // After a refresh, the old server has been serving until now.
        teardown::orphan(&self.entry, &self.record).inspect(teardown::end_server);
        self.record
            .server_pid
            .take()
            .and_then(|pid| crate::sys::process::Process::open(pid).ok()?.reap());
        match self.record.phase {
            Phase::Opening => {
                self.start_server()?;
                let opened = Record { phase: Phase::Active, ..self.record.clone() };
                self.entry.save(&opened).context("cannot write to the runtime directory")?;
                self.record = opened;
            }
            Phase::Active => self.replace_server(),
            Phase::Suspended | Phase::Failed => {}
        }
        self.save();
        // Covers the time from reading the header to watching it.
        self.inspect_store(&watch);
        Ok((control, watch))
    }

    /// A volume that was open before stays on record, for another `open` to resume.
    fn abandon_opening(&mut self) {
        if self.record.phase == Phase::Opening {
            self.listener = None;
            let server = self.server.take();
            if let Err(failure) =
                teardown::remove_endpoint(&self.record, server.as_ref().map(|it| &it.process), None)
            {
                log(failure);
            }
            self.entry.remove();
        }
    }

    fn condition(&self) -> Reply {
        match (self.record.phase, &self.record.trouble) {
            (Phase::Failed, Some(trouble)) => Err(Exit::Invalid
                .because(format_args!("{} has failed: {trouble}; close it", self.record.name))),
            _ => Ok(None),
        }
    }

    fn save(&self) {
        // Once the volume is closed, the folder may be another's.
        if self.outcome.is_none()
            && let Err(error) = self.entry.save(&self.record)
        {
            self.log(format_args!("cannot update its record: {error}"));
        }
    }

    fn log(&self, message: impl std::fmt::Display) {
        log(format_args!("{}: {message}", self.record.name));
    }
}
