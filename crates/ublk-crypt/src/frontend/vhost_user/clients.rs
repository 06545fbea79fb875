//! The keeper's dealings with clients that connect to it, one at a time. It never waits for the
//! server: a client's answer is held back until the server has caught up with its message.
//!
//! The default value has no socket, and so never has anything to do.

use std::collections::VecDeque;
use std::io::ErrorKind;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::os::unix::net::UnixListener;
use std::time::Duration;

use nix::sys::socket::{Shutdown, getsockopt, shutdown, sockopt};
use serde::{Deserialize, Serialize};

use super::config::{Activity, DeviceConfig};
use super::connection::{Answer, Connection};
use super::device::{Device, most_queues};
use super::wire::Error;
use crate::frontend::properties::Properties;
use crate::frontend::tuning::Tuning;
use crate::sys::{Fd, hangs_up_within};

/// Any more wait unseen, in the socket's backlog.
const MOST_WAITING: usize = 16;

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Clients {
    listener: Option<Fd>,
    connection: Option<Connection>,
    /// Accepted only so that `status` can name them.
    #[serde(default)]
    waiting: VecDeque<Fd>,
    /// A server may have died with requests that no other has replayed yet.
    #[serde(default)]
    undrained: bool,
    /// What a server last confirmed, and so what its successor replays.
    #[serde(skip)]
    applied: DeviceConfig,
    /// The server is new, and has not been sent `applied`.
    #[serde(skip)]
    must_replay: bool,
    #[serde(skip)]
    sent: Option<DeviceConfig>,
    #[serde(skip)]
    answer: Option<Answer>,
    #[serde(skip)]
    log: Vec<String>,
}

impl Clients {
    pub fn new(listener: UnixListener) -> Self {
        Self { listener: Some(Fd::new(listener)), ..Self::default() }
    }

    /// After they have come from another keeper, which had nothing outstanding.
    pub fn taken_over(self) -> Self {
        Self { applied: self.wanted(), ..self }
    }

    pub fn connection(&self) -> Option<&Fd> {
        self.connection.as_ref().map(Connection::socket)
    }

    fn wanted(&self) -> DeviceConfig {
        self.connection.as_ref().map(Connection::device_config).unwrap_or_default()
    }

    /// Whether the server has yet to catch up with the client.
    pub fn await_server(&self) -> bool {
        self.sent.is_some() || self.wanted() != self.applied
    }

    /// What the client last had confirmed. `None` if there is no socket.
    pub fn activity(&self) -> Option<Activity> {
        self.listener.as_ref().map(|_| self.applied.activity())
    }

    /// Whether the client may be on another host, if its last message tells. A VMM stops its rings
    /// while it logs writes only to migrate or save.
    pub fn is_away(&self) -> Option<bool> {
        match self.wanted().activity() {
            Activity::Running { .. } => Some(false),
            _ => {
                (!self.applied.rings.is_empty() && self.applied.dirty_log.is_some()).then_some(true)
            }
        }
    }

    /// Readable when there is a client to [`accept`](Self::accept).
    pub fn listener(&self) -> Option<BorrowedFd<'_>> {
        self.listener.as_ref().filter(|_| self.waiting.len() < MOST_WAITING).map(|it| it.as_fd())
    }

    /// Readable when there is a message to [`attend`](Self::attend) to.
    pub fn source(&self) -> Option<BorrowedFd<'_>> {
        self.connection().filter(|_| !self.await_server()).map(|socket| socket.as_fd())
    }

    /// The process ids of the client that is served, and then of those that wait.
    pub fn pids(&self) -> Vec<i32> {
        self.connection().into_iter().chain(&self.waiting).map(pid_of).collect()
    }

    pub fn accept(&mut self) -> std::io::Result<()> {
        let Some(listener) = &self.listener else { return Ok(()) };
        let newcomer = Fd::new(listener.duplicate::<UnixListener>()?.accept()?.0);
        self.waiting.retain(|socket| !hangs_up_within(socket.as_fd(), Duration::ZERO));
        if let Some(served) =
            self.connection().filter(|it| !hangs_up_within(it.as_fd(), Duration::ZERO))
        {
            let (newcomer, served) = (pid_of(&newcomer), pid_of(served));
            self.log.push(format!(
                "process {newcomer} must wait, because process {served} is connected"
            ));
        }
        self.waiting.push_back(newcomer);
        self.admit_next();
        Ok(())
    }

    /// Only once the server has let go of the last one, whose writes may be waiting for space.
    fn admit_next(&mut self) {
        while self.connection.is_none()
            && !self.await_server()
            && let Some(socket) = self.waiting.pop_front()
        {
            self.connection = socket.duplicate().and_then(Connection::new).ok();
        }
    }

    pub fn attend(&mut self, properties: Properties, tuning: &Tuning) {
        let Some(connection) = &mut self.connection else { return };
        match connection.receive(&Device { properties, queues: most_queues(tuning) }) {
            Ok(answer) => self.answer = Some(answer),
            Err(error) => self.drop_client(error),
        }
        self.answer_if_due();
    }

    /// What to send to the server next. [`configured`](Self::configured) follows.
    pub fn next_config(&mut self) -> Option<DeviceConfig> {
        if self.sent.is_some() {
            return None;
        }
        self.sent = match self.must_replay {
            true => Some(self.applied.clone()),
            false => Some(self.wanted()).filter(|wanted| *wanted != self.applied),
        };
        self.sent.clone()
    }

    pub fn configured(&mut self, outcome: Result<(), impl std::fmt::Display>) {
        let Some(sent) = self.sent.take() else { return };
        // Even after a refusal, some of its threads may have taken it.
        (self.applied, self.must_replay) = (sent, false);
        if let Err(refusal) = outcome {
            self.hang_up(refusal);
        }
        self.answer_if_due();
    }

    /// With no server and nothing in flight, there is nobody to wait for.
    pub fn configure_without_server(&mut self) {
        if !self.undrained {
            self.applied = self.wanted();
            self.answer_if_due();
        }
    }

    pub fn server_started(&mut self) {
        self.must_replay = self.listener.is_some();
    }

    /// `drained` says that it finished all that it had been given.
    pub fn server_exited(&mut self, drained: bool) {
        self.undrained = !drained || self.must_replay && !self.applied.rings.is_empty();
        (self.sent, self.must_replay) = (None, false);
    }

    /// Returns false if a client is connected and cannot be told.
    pub fn announce_resize(&mut self) -> bool {
        self.connection.as_mut().is_none_or(Connection::announce_resize)
    }

    /// Ends the connection, and takes no other.
    pub fn close(&mut self) {
        (self.listener, self.waiting) = Default::default();
        self.shut_down();
    }

    pub fn take_log(&mut self) -> Vec<String> {
        std::mem::take(&mut self.log)
    }

    fn answer_if_due(&mut self) {
        if !self.await_server()
            && let (Some(answer), Some(connection)) = (self.answer.take(), &mut self.connection)
            && let Err(error) = connection.answer(answer)
        {
            self.drop_client(error);
        }
        self.admit_next();
    }

    fn drop_client(&mut self, error: Error) {
        match error {
            Error::Io(error) if error.kind() == ErrorKind::UnexpectedEof => self.shut_down(),
            error => self.hang_up(error),
        }
    }

    fn hang_up(&mut self, reason: impl std::fmt::Display) {
        if self.connection.is_some() {
            self.log.push(format!("dropped its client: {reason}"));
        }
        self.shut_down();
    }

    fn shut_down(&mut self) {
        self.answer = None;
        if let Some(connection) = self.connection.take() {
            // Closing would not do, since the server holds the socket too.
            let _ = shutdown(connection.socket().as_raw_fd(), Shutdown::Both);
        }
    }
}

fn pid_of(socket: &Fd) -> i32 {
    getsockopt(&**socket, sockopt::PeerCredentials).map_or(0, |peer| peer.pid())
}
