//! The server and its successor.
//!
//! ```text
//! successor: None -> Preparing -> Prepared -> Activating -> (it is the server now)
//!              ^----- Delayed <--- any failure
//! ```

use std::time::Duration;

use super::event::{Action, Exit, Purpose, Timer};

/// This many crashes in a row are a fault of the program, which waiting will not cure.
pub const MAX_CRASHES: u32 = 8;
const FIRST_DELAY: Duration = Duration::from_millis(10);
const LONGEST_DELAY: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Server {
    None,
    Serving,
    Stopping,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Successor {
    None,
    /// The last start failed, and the next is not due yet.
    Delayed,
    Preparing(Purpose),
    Prepared(Purpose),
    Activating,
    Discarded,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Goal {
    Serve {
        with_standby: bool,
    },
    /// Start no server, and stop none.
    Keep,
    Stop,
}

#[derive(Debug)]
pub struct Supervisor {
    server: Server,
    successor: Successor,
    crashes: u32,
    delay: Duration,
    /// Why the last start failed, until a server serves.
    start_error: Option<String>,
}

impl Supervisor {
    pub fn new(serving: bool) -> Self {
        Self {
            server: if serving { Server::Serving } else { Server::None },
            successor: Successor::None,
            crashes: 0,
            delay: FIRST_DELAY,
            start_error: None,
        }
    }

    pub fn is_serving(&self) -> bool {
        self.server == Server::Serving
    }

    /// No process is starting or stopping.
    pub fn is_settled(&self) -> bool {
        self.server != Server::Stopping
            && matches!(self.successor, Successor::None | Successor::Delayed)
    }

    /// The server serves, and any successor is only a standby.
    pub fn is_steady(&self) -> bool {
        use Purpose::Standby;
        self.is_settled()
            || self.is_serving()
                && matches!(
                    self.successor,
                    Successor::Preparing(Standby) | Successor::Prepared(Standby)
                )
    }

    pub fn has_standby(&self) -> bool {
        self.successor == Successor::Prepared(Purpose::Standby)
    }

    /// There is no process at all.
    pub fn is_empty(&self) -> bool {
        self.is_settled() && !self.is_serving()
    }

    pub fn crashes(&self) -> u32 {
        self.crashes
    }

    pub fn start_error(&self) -> Option<&str> {
        self.start_error.as_deref()
    }

    pub fn pursue(&mut self, goal: Goal, actions: &mut Vec<Action>) {
        use Goal::Serve;
        if !matches!(goal, Serve { .. }) {
            self.start_error = None;
        }
        match (goal, self.server, self.successor) {
            (Serve { .. }, Server::None, Successor::None) => self.spawn(Purpose::Recovery, actions),
            (Serve { .. }, Server::None, Successor::Prepared(purpose)) => {
                self.successor = Successor::Activating;
                actions.push(Action::Activate(purpose));
            }
            (Serve { with_standby: true }, Server::Serving, Successor::None) => {
                self.spawn(Purpose::Standby, actions)
            }
            (Serve { with_standby }, Server::Serving, _) if self.is_steady() => {
                if !with_standby {
                    self.discard(actions);
                }
            }
            (Serve { .. }, Server::Serving, Successor::Prepared(_)) => self.stop(actions),
            (Serve { .. }, ..) => {}
            (_, _, Successor::Delayed) => self.successor = Successor::None,
            // One that is activating is left to finish, since some kernels survive nothing else.
            _ => {
                self.discard(actions);
                if goal == Goal::Stop && self.is_serving() {
                    self.stop(actions);
                }
            }
        }
    }

    /// Only while settled.
    pub fn spawn(&mut self, purpose: Purpose, actions: &mut Vec<Action>) {
        self.successor = Successor::Preparing(purpose);
        actions.push(Action::Spawn(purpose));
    }

    /// Returns whether there was a successor that could be given up.
    pub fn discard(&mut self, actions: &mut Vec<Action>) -> bool {
        let possible = matches!(self.successor, Successor::Preparing(_) | Successor::Prepared(_));
        if possible {
            self.successor = Successor::Discarded;
            actions.push(Action::Discard);
        }
        possible
    }

    fn stop(&mut self, actions: &mut Vec<Action>) {
        self.server = Server::Stopping;
        actions.push(Action::StopServer);
    }

    pub fn prepared(&mut self) {
        if let Successor::Preparing(purpose) = self.successor {
            self.successor = Successor::Prepared(purpose);
        }
    }

    pub fn activated(&mut self) {
        *self = Self { crashes: self.crashes, ..Self::new(true) };
    }

    pub fn start_failed(&mut self, exit: Exit, error: String, actions: &mut Vec<Action>) {
        self.crashes += u32::from(exit == Exit::Crashed);
        let was_standby = self.is_steady();
        self.successor = Successor::None;
        if !self.is_serving() || was_standby {
            self.successor = Successor::Delayed;
            self.start_error = (!was_standby).then_some(error);
            actions.push(Action::SetTimer(Timer::RetryStart, self.delay));
            self.delay = LONGEST_DELAY.min(2 * self.delay);
        }
    }

    pub fn retry_is_due(&mut self) {
        if self.successor == Successor::Delayed {
            self.successor = Successor::None;
        }
    }

    pub fn server_exited(&mut self, exit: Exit) {
        self.server = Server::None;
        self.crashes = if exit == Exit::Crashed { self.crashes + 1 } else { 0 };
    }
}
