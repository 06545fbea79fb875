//! The keeper's dealings with a vhost-user client. One is served at a time.

use std::io::ErrorKind;
use std::os::fd::{AsFd, AsRawFd};
use std::time::Duration;

use nix::sys::socket::{Shutdown, shutdown};

use super::Keeper;
use crate::daemon::messages::Order;
use crate::frontend::vhost_user::{Connection, Device, MAX_QUEUES, WireError};
use crate::sys::first_ready;

impl Keeper {
    pub(super) fn device(&self) -> Device {
        Device {
            properties: self.record.properties,
            queues: self.record.tuning.queues.unwrap_or(MAX_QUEUES),
        }
    }

    /// Accepts a client, or handles one message from the current one.
    pub(super) fn attend_client(&mut self) {
        let device = self.device();
        let Some(connection) = &mut self.connection else {
            let accepted = self.listener.as_ref().and_then(|listener| listener.accept().ok());
            self.connection = accepted.and_then(|(socket, _)| Connection::new(socket).ok());
            return self.rewire();
        };
        let handled = connection.receive(&device).and_then(|answer| {
            // The server must have the change before the client hears that it has.
            self.rewire();
            self.connection.as_mut().map_or(Ok(()), |connection| connection.answer(answer))
        });
        match handled {
            Ok(()) => return,
            Err(WireError::Io(error)) if error.kind() == ErrorKind::UnexpectedEof => {
                self.connection = None
            }
            Err(error) => self.hang_up(error),
        }
        self.rewire();
    }

    /// Whether a client is connected, once what it has already sent is dealt with.
    pub(super) fn has_client(&mut self) -> bool {
        const GRACE: Duration = Duration::from_millis(50);
        for _ in 0..1000 {
            let Some(connection) = &self.connection else { return false };
            match first_ready(&[Some(connection.socket().as_fd())], Some(GRACE)) {
                Ok(Some(_)) => self.attend_client(),
                _ => break,
            }
        }
        self.connection.is_some()
    }

    pub(super) fn hang_up(&mut self, reason: impl std::fmt::Display) {
        if let Some(connection) = self.connection.take() {
            // Closing would not do, since the server holds the socket too.
            let _ = shutdown(connection.socket().as_raw_fd(), Shutdown::Both);
            self.log(format_args!("dropped its client: {reason}"));
        }
    }

    /// Brings the server up to date with the client.
    fn rewire(&mut self) {
        loop {
            let wanted = self.connection.as_ref().map(Connection::wiring).unwrap_or_default();
            if wanted == self.wired {
                return;
            }
            // A suspended volume has drained, and its next server starts from here.
            match self.server.as_ref().map(|server| server.order(&Order::Rewire(wanted.clone()))) {
                None | Some(Ok(Ok(_))) => self.wired = wanted,
                Some(Ok(Err(refusal))) => {
                    // Some of its threads may have taken the wiring.
                    self.wired = wanted;
                    self.hang_up(refusal);
                }
                Some(Err(_)) => self.server_ended(),
            }
        }
    }
}
