//! A model of what surrounds the state machine. It panics at an action that breaks a rule.

use std::collections::{BTreeMap, BTreeSet};

use crate::daemon::error::{Error, Reply};
use crate::daemon::lifecycle::supervisor::MAX_CRASHES;
use crate::daemon::lifecycle::*;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Server {
    Serving,
    Stopping,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Successor {
    Preparing,
    Prepared,
    Activating,
    Killed,
}

#[derive(Debug, Default)]
pub struct World {
    pub machine: Option<Machine>,
    pub has_key: bool,
    pub server: Option<Server>,
    pub successor: Option<Successor>,
    pub tasks: BTreeSet<Task>,
    pub timers: BTreeSet<Timer>,
    /// Commands that have not been answered. The keeper's first has none.
    pub clients: BTreeMap<ClientId, Option<Command>>,

    pub stalled: bool,
    pub stall_reported: bool,
    pub starts_fail: bool,
    pub directory_full: bool,
    pub in_use: bool,
    /// What the last inspection reported.
    pub holds_swap: bool,
    pub shutting_down: bool,
    /// The successor was started to wait for the server's death.
    pub is_standby: bool,

    /// Real errors, and orders, that allow requests to fail.
    pub crashes_in_a_row: u32,
    pub doomed: bool,
    pub forced: bool,
    pub withdrawn: bool,
    pub opened: bool,
    /// The volume has been found unused, and its cache written back.
    pub written_back: bool,

    pub halted: bool,
    pub disconnected: bool,
    pub flushed: bool,
    pub exited: bool,
    pub left: bool,
    pub status: Option<Status>,
    pub saved_status: Option<Status>,
    log: Vec<String>,
}

impl World {
    pub fn start(&mut self, initial: Initial) {
        let (machine, actions) = Machine::start(initial);
        (self.machine, self.status, self.stall_reported) = (Some(machine), None, false);
        self.timers.clear();
        self.holds_swap = false;
        self.clients.entry(initial.client).or_default();
        self.apply(actions);
    }

    pub fn send(&mut self, event: Event) {
        let actions = self.machine.as_mut().expect("it has started").handle(event);
        self.apply(actions);
    }

    fn apply(&mut self, actions: Vec<Action>) {
        let mut unsaved = false;
        for action in actions {
            assert!(!self.exited, "{action:?} came after the exit");
            unsaved |= matches!(action, Action::Publish(_)) && self.directory_full;
            self.act(action);
        }
        if !self.exited {
            self.check_status();
            if unsaved {
                self.send(Event::PublishFailed);
            }
        }
    }

    fn has_process(&self) -> bool {
        self.server.is_some() || self.successor.is_some()
    }

    fn act(&mut self, action: Action) {
        match action {
            Action::Spawn(purpose) => {
                self.is_standby = purpose == Purpose::Standby;
                assert!(!self.is_standby || self.holds_swap, "a volume without swap paid for it");
                let offers = self.tasks.contains(&Task::OfferWriteTurn);
                assert!(!offers, "the turn to write could be given up under a server");
                assert!(self.has_key, "a server was started without a key");
                assert!(self.successor.is_none() && !self.disconnected);
                self.successor = Some(Successor::Preparing);
            }
            Action::Activate(_) => {
                assert!(self.server.is_none(), "there would be two writers");
                assert!(self.successor == Some(Successor::Prepared) && !self.disconnected);
                (self.successor, self.flushed) = (Some(Successor::Activating), false);
            }
            Action::Discard => {
                let before = self.successor.replace(Successor::Killed);
                assert!(matches!(before, Some(Successor::Preparing | Successor::Prepared)));
            }
            Action::StopServer => {
                let replaced = self.successor == Some(Successor::Prepared) && !self.is_standby;
                let cut_off = self.disconnected && !self.tasks.contains(&Task::Disconnect);
                let allowed = replaced || !self.has_key || cut_off || self.withdrawn;
                assert!(allowed, "a working server was stopped before its successor was ready");
                assert_eq!(self.server.replace(Server::Stopping), Some(Server::Serving));
            }
            Action::Run(task) => self.run(task),
            Action::TakeKey(client) => {
                assert_eq!(self.clients.get(&client), Some(&Some(Command::Resume)));
                self.has_key = true;
            }
            Action::WipeKey => {
                assert!(!self.holds_swap, "the machine would hang");
                self.has_key = false;
            }
            Action::Halt => {
                let real_error = self.doomed || self.crashes_in_a_row >= MAX_CRASHES;
                assert!(real_error, "requests were failed for something that waiting would cure");
                self.halted = true;
            }
            Action::RevertTuning => {}
            Action::SetTimer(timer, _) => _ = self.timers.insert(timer),
            Action::Publish(status) => self.publish(status),
            Action::Log(line) => self.log.push(line),
            Action::Reply(client, reply) => self.reply(client, &reply),
            Action::Leave => {
                assert!(self.shutting_down && self.server == Some(Server::Serving));
                assert!(self.clients.is_empty(), "a command was never answered");
                (self.exited, self.left) = (true, true);
            }
            Action::Exit { client, error, .. } => {
                assert!(!self.has_process() && self.tasks.is_empty(), "something was left running");
                assert!(self.flushed && (self.disconnected || self.withdrawn));
                assert!(error.is_some() != self.opened || self.halted);
                client.map(|client| self.clients.remove(&client).expect("it was waiting"));
                assert!(self.clients.is_empty(), "a command was never answered");
                self.exited = true;
            }
        }
    }

    fn run(&mut self, task: Task) {
        match task {
            Task::Disconnect => {
                let allowed = self.forced || self.written_back || self.halted || !self.opened;
                assert!(allowed, "clients were cut off with neither an error nor an order");
                assert!(self.successor != Some(Successor::Activating), "that can crash the kernel");
                assert!(!std::mem::replace(&mut self.disconnected, true));
            }
            Task::Flush => assert!(!self.has_process(), "a server could write after the flush"),
            Task::WriteBack { serving, .. } => {
                assert_eq!(serving, self.server == Some(Server::Serving))
            }
            Task::Exec(_) => {
                assert!(self.tasks.is_empty() && self.successor.is_none(), "exec would lose them");
                assert!(self.server != Some(Server::Stopping) && self.clients.len() == 1);
            }
            Task::FinishOpening | Task::Dismantle | Task::ReleaseServer => {
                assert_eq!(self.server, Some(Server::Serving), "its requests would wait")
            }
            Task::OfferWriteTurn => assert!(!self.has_process() && !self.has_key),
            Task::Inspect => assert!(!self.tasks.contains(&Task::Resize)),
            Task::Resize => assert!(!self.tasks.contains(&Task::Inspect)),
        }
        assert!(self.tasks.insert(task), "{task:?} is running already");
    }

    fn reply(&mut self, client: ClientId, reply: &Reply) {
        let command = self.clients.remove(&client).expect("a command was answered twice");
        match (command, reply) {
            (Some(Command::Suspend), Ok(_)) => assert!(!self.has_process() && self.flushed),
            (Some(Command::Resume), Ok(_)) => assert!(self.server.is_some()),
            (Some(Command::Close(CloseMode::IfUnused | CloseMode::Force)), Ok(_)) => {
                panic!("a close was confirmed before the store was free")
            }
            (Some(Command::Close(CloseMode::Force)), Err(Error::Stalled)) => {
                let intact = !self.disconnected || self.halted;
                assert!(intact, "a forced close said that nothing had changed");
            }
            _ => {}
        }
    }

    fn publish(&mut self, status: Status) {
        let known = self.status.take().map(|earlier| earlier.reasons).unwrap_or_default();
        for reason in &status.reasons {
            let logged = self.log.iter().filter(|line| *line == reason).count();
            assert_eq!(logged, usize::from(!known.contains(reason)), "{reason} in the log");
        }
        self.log.clear();
        if !self.directory_full {
            self.saved_status = Some(status.clone());
        }
        self.status = Some(status);
    }

    fn check_status(&self) {
        let Status { phase, reasons, .. } = self.status.as_ref().expect("it is published first");
        let has_reason = |word| reasons.iter().any(|reason| reason.contains(word));
        assert_eq!(has_reason("stalled"), self.stall_reported);
        match phase {
            Phase::Active => assert!(self.server == Some(Server::Serving) && !self.halted),
            Phase::Suspended => assert!(!self.has_key && !self.has_process()),
            Phase::Recovering => assert!(self.has_key && self.server != Some(Server::Serving)),
            Phase::Failed => assert!(self.halted && !reasons.is_empty()),
            Phase::Opening => assert!(!self.opened),
            Phase::Suspending | Phase::Closing => {}
        }
    }
}
