//! The keeper's dealings with clients that connect to it, one at a time. It never waits for the
//! server: a client's answer is held back until the server has caught up with its message.
//!
//! The default value has no socket, and so never has anything to do.

use std::io::ErrorKind;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::os::unix::net::UnixListener;

use nix::sys::socket::{Shutdown, shutdown};
use serde::{Deserialize, Serialize};

use super::config::DeviceConfig;
use super::connection::{Answer, Connection};
use super::device::{Device, most_queues};
use super::wire::Error;
use crate::frontend::properties::Properties;
use crate::frontend::tuning::Tuning;
use crate::sys::Fd;

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Clients {
    listener: Option<Fd>,
    connection: Option<Connection>,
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

    /// Readable when there is something to [`attend`](Self::attend) to.
    pub fn source(&self) -> Option<BorrowedFd<'_>> {
        let source = self.connection().or(self.listener.as_ref());
        source.filter(|_| !self.await_server()).map(|socket| socket.as_fd())
    }

    /// Accepts a client, or takes in one message from the current one.
    pub fn attend(&mut self, properties: Properties, tuning: &Tuning) -> std::io::Result<()> {
        match (&mut self.connection, &self.listener) {
            (Some(connection), _) => {
                match connection.receive(&Device { properties, queues: most_queues(tuning) }) {
                    Ok(answer) => self.answer = Some(answer),
                    Err(error) => self.drop_client(error),
                }
            }
            (None, Some(listener)) => {
                let (socket, _) = listener.duplicate::<UnixListener>()?.accept()?;
                self.connection = Some(Connection::new(socket)?);
            }
            (None, None) => {}
        }
        self.answer_if_due();
        Ok(())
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
        self.must_replay = self.applied != DeviceConfig::default();
    }

    /// `drained` says that it finished all that it had been given.
    pub fn server_exited(&mut self, drained: bool) {
        self.undrained = !drained || self.must_replay;
        (self.sent, self.must_replay) = (None, false);
    }

    /// Returns false if a client is connected and cannot be told.
    pub fn announce_resize(&self) -> bool {
        self.connection.as_ref().is_none_or(Connection::announce_resize)
    }

    /// Ends the connection, and takes no other.
    pub fn close(&mut self) {
        self.listener = None;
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
