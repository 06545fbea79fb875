//! Events change the state, and then everything that the state allows is set going.

use std::collections::{BTreeSet, VecDeque};
use std::time::Duration;

use super::event::*;
use super::status::{Phase, Status};
use super::supervisor::{Goal, MAX_CRASHES, Supervisor};
use crate::daemon::error::{Error, Reply};
use crate::error::{Categorized, Category};

/// How long `close --force` waits for a stalled store before it says so.
const FORCE_TIMEOUT: Duration = Duration::from_secs(10);
const RETRY_INTERVAL: Duration = Duration::from_millis(250);
const DISMANTLE_INTERVAL: Duration = Duration::from_millis(500);
/// A shutdown is held up by the volume once it has been seen to await only volumes this many times in
/// a row. A single look may fall between two of its jobs.
const LOOKS_BEFORE_LEAVING: u32 = 3;

/// The command that started this keeper.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Origin {
    Open,
    /// `open` on a volume whose keeper had died.
    Reopen,
    Refresh,
}

#[derive(Clone, Copy, Debug)]
pub struct Initial {
    pub origin: Origin,
    pub client: ClientId,
    pub has_key: bool,
    /// An earlier keeper's server is running.
    pub serving: bool,
    pub deferred_close: bool,
    /// The front end can wait for another server.
    pub recoverable: bool,
}

/// How far the command whose turn it is has got.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Step {
    /// Nothing is done until what the command needs is in place.
    Waiting(Command),
    Starting(Purpose),
    /// The task's result is the reply.
    Running(Task),
    Draining,
    WritingBack(CloseMode),
    /// From here on a close cannot be called off.
    Disconnecting,
    Stopping,
    LastFlush,
    Exiting,
    /// The volume stays open, and only the keeper goes.
    Leaving,
    Exited,
}

#[derive(Debug)]
struct Turn {
    client: Option<ClientId>,
    step: Step,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Endpoint {
    Connected,
    /// No server will come, so requests must not be left waiting for one.
    Doomed,
    Disconnected,
    Withdrawn,
}

#[derive(Debug)]
pub struct Machine {
    supervisor: Supervisor,
    has_key: bool,
    recoverable: bool,
    endpoint: Endpoint,
    failure: Option<String>,
    open_error: Option<Error>,
    turn: Option<Turn>,
    queue: VecDeque<(Option<ClientId>, Command)>,
    deferred_close: bool,
    /// How many looks in a row have found a shutdown awaiting only volumes.
    shutdown_waits: u32,
    client_stopped: bool,
    offer_due: bool,
    tasks: BTreeSet<Task>,
    store_changed: bool,
    stalled: bool,
    findings: Findings,
    published: Option<Status>,
    actions: Vec<Action>,
}

impl Machine {
    pub fn start(initial: Initial) -> (Self, Vec<Action>) {
        let purpose = match initial.origin {
            Origin::Open => Purpose::Open,
            _ if initial.serving => Purpose::Refresh,
            Origin::Reopen | Origin::Refresh => Purpose::Recovery,
        };
        let mut machine = Self {
            supervisor: Supervisor::new(initial.serving),
            has_key: initial.has_key,
            recoverable: initial.recoverable,
            endpoint: Endpoint::Connected,
            failure: None,
            open_error: None,
            turn: Some(Turn { client: Some(initial.client), step: Step::Starting(purpose) }),
            queue: VecDeque::new(),
            deferred_close: false,
            shutdown_waits: 0,
            client_stopped: false,
            offer_due: true,
            tasks: BTreeSet::new(),
            // Covers the time from reading the header to watching it.
            store_changed: true,
            stalled: false,
            findings: Findings::default(),
            published: None,
            actions: Vec::new(),
        };
        match initial {
            Initial { has_key: true, .. } => {
                machine.supervisor.spawn(purpose, &mut machine.actions)
            }
            Initial { origin: Origin::Refresh, serving: false, .. } => machine.finish(Ok(None)),
            _ => machine.start_ended(Err(Error::NoKey)),
        }
        if initial.deferred_close {
            machine.defer_close();
        }
        let actions = machine.advance();
        (machine, actions)
    }

    pub fn handle(&mut self, event: Event) -> Vec<Action> {
        match event {
            Event::Command(client, command @ Command::Close(CloseMode::Force)) => {
                self.go_first(Some(client), command);
                self.actions.push(Action::SetTimer(Timer::Force(client), FORCE_TIMEOUT));
            }
            Event::Command(client, command) => self.queue.push_back((Some(client), command)),
            Event::Hangup(client) => _ = self.call_off(client),
            Event::Terminate => {
                self.deferred_close = true;
                self.queue_deferred_close();
                self.actions.push(Action::SetTimer(Timer::Dismantle, DISMANTLE_INTERVAL));
            }
            Event::Prepared if self.supervisor.is_steady() => self.supervisor.prepared(),
            // Stopping the server now would hold up the requests that it can still serve.
            Event::Prepared if self.stalled && self.supervisor.is_serving() => {
                self.supervisor.discard(&mut self.actions);
                self.start_ended(Err(Error::Stalled));
            }
            Event::Prepared => self.supervisor.prepared(),
            Event::Activated => {
                self.supervisor.activated();
                match self.step() {
                    Some(Step::Starting(Purpose::Open)) => self.run_as_turn(Task::FinishOpening),
                    Some(Step::Starting(_)) => {
                        self.start_ended(self.check_not_failed().map(|()| None))
                    }
                    _ => {}
                }
            }
            Event::StartFailed(StartFailure { exit, error }) => {
                self.supervisor.start_failed(exit, error.to_string(), &mut self.actions);
                self.start_ended(Err(error));
                self.process_exited(exit);
            }
            Event::ServerExited(exit) => {
                self.supervisor.server_exited(exit);
                self.process_exited(exit);
            }
            Event::Finished(task, result) => self.task_finished(task, result),
            Event::KeyLost => self.has_key = false,
            Event::StoreChanged => self.store_changed = true,
            Event::Inspected(findings) => {
                self.tasks.remove(&Task::Inspect);
                findings.fatal.inspect(|reason| self.fail(reason));
                self.findings = findings;
            }
            Event::Dismantled(shutdown) => self.dismantled(shutdown),
            Event::ClientStopped(stopped) => {
                (self.client_stopped, self.offer_due) = (stopped, true)
            }
            Event::Stalled(stalled) => self.stalled = stalled,
            Event::PublishFailed => {
                self.actions.push(Action::SetTimer(Timer::RetryPublish, RETRY_INTERVAL))
            }
            Event::Timer(Timer::RetryPublish) => {
                self.actions.extend(self.published.clone().map(Action::Publish))
            }
            Event::Timer(Timer::RetryStart) => self.supervisor.retry_is_due(),
            Event::Timer(Timer::RetryClose) => self.queue_deferred_close(),
            Event::Timer(Timer::RetryOffer) => self.offer_due = true,
            Event::Timer(Timer::Dismantle) => self.dismantle(),
            Event::Timer(Timer::Force(client)) => self.force_is_overdue(client),
        }
        self.advance()
    }

    fn advance(&mut self) -> Vec<Action> {
        loop {
            let cannot_serve = !self.has_key || self.supervisor.start_error().is_some();
            if self.failure.is_some() && cannot_serve && self.supervisor.is_empty() {
                self.doom();
            }
            self.supervisor.pursue(self.goal(), &mut self.actions);
            if self.endpoint == Endpoint::Doomed && self.supervisor.is_settled() {
                self.endpoint = Endpoint::Disconnected;
                self.run(Task::Disconnect);
            }
            if self.is_write_turn_ours_to_offer() && std::mem::take(&mut self.offer_due) {
                self.run(Task::OfferWriteTurn);
            }
            let may_inspect = self.failure.is_none() && !self.is_closing() && !self.is_execing();
            if self.store_changed && may_inspect && !self.is_measuring_store() {
                self.store_changed = false;
                self.run(Task::Inspect);
            }
            if !self.advance_turn() {
                break;
            }
        }
        self.publish();
        std::mem::take(&mut self.actions)
    }

    fn step(&self) -> Option<Step> {
        self.turn.as_ref().map(|turn| turn.step)
    }

    fn is_closing(&self) -> bool {
        use Step::*;
        matches!(self.step(), Some(Disconnecting | Stopping | LastFlush | Exiting | Exited))
    }

    fn is_opening(&self) -> bool {
        matches!(
            self.step(),
            Some(Step::Starting(Purpose::Open) | Step::Running(Task::FinishOpening))
        )
    }

    /// A suspended volume has no server to pass the turn on, once its last writes are flushed.
    fn is_write_turn_ours_to_offer(&self) -> bool {
        self.client_stopped
            && !self.has_key
            && self.supervisor.is_empty()
            && self.turn.is_none()
            && !self.tasks.contains(&Task::OfferWriteTurn)
    }

    fn is_execing(&self) -> bool {
        matches!(self.step(), Some(Step::Running(Task::Exec(_))))
    }

    /// The write-back of a close that was called off goes on, and cannot end without a server.
    fn is_writing_back(&self) -> bool {
        self.tasks.iter().any(|task| matches!(task, Task::WriteBack { .. }))
    }

    /// One that began without a server ends by itself.
    fn write_back_needs_server(&self) -> bool {
        self.tasks.iter().any(|task| matches!(task, Task::WriteBack { serving: true, .. }))
    }

    /// Both tasks set the volume's size from the store's, so they must not overlap.
    fn is_measuring_store(&self) -> bool {
        self.tasks.contains(&Task::Inspect) || self.tasks.contains(&Task::Resize)
    }

    fn needs_standby(&self) -> bool {
        self.findings.holds_swap && self.recoverable && self.failure.is_none()
    }

    fn goal(&self) -> Goal {
        match (self.step(), self.endpoint) {
            // The kernel waits for the server's requests before it removes a disk.
            (_, Endpoint::Doomed) | (Some(Step::Disconnecting), _) => Goal::Keep,
            _ if self.tasks.contains(&Task::Disconnect) || self.is_execing() => Goal::Keep,
            (_, Endpoint::Disconnected | Endpoint::Withdrawn) => Goal::Stop,
            (Some(Step::Draining), _) => Goal::Stop,
            (step, _) if self.has_key => {
                // A refresh needs the place of the successor, and the new keeper starts its own.
                let is_changing =
                    matches!(step, Some(Step::Waiting(Command::Refresh) | Step::Starting(_)));
                Goal::Serve {
                    with_standby: self.needs_standby() && !is_changing && !self.is_opening(),
                }
            }
            _ => Goal::Keep,
        }
    }

    /// Returns whether anything changed.
    fn advance_turn(&mut self) -> bool {
        let before = (self.step(), self.queue.len());
        let (settled, empty) = (self.supervisor.is_settled(), self.supervisor.is_empty());
        match self.step() {
            None => {
                self.turn = (self.queue.pop_front())
                    .map(|(client, command)| Turn { client, step: Step::Waiting(command) })
            }
            Some(Step::Waiting(Command::Close(mode))) => self.begin_close(mode),
            Some(Step::Waiting(command)) => {
                self.begin(command).unwrap_or_else(|error| self.finish(Err(error)))
            }
            Some(Step::Leaving) if empty => self.finish(Ok(None)),
            // It waits for a server that may never come.
            Some(Step::Running(Task::FinishOpening)) if empty => {
                let error =
                    self.failure.clone().map_or(Error::KilledStarting("server"), Error::Failed);
                self.start_ended(Err(error))
            }
            Some(Step::Draining) if empty => self.run_as_turn(Task::Flush),
            // The write-back waits for a server that may never come.
            Some(Step::WritingBack(mode)) if empty && self.write_back_needs_server() => {
                match mode {
                    CloseMode::Force => self.go_to(Step::Disconnecting),
                    _ => self.refuse_close(mode, Error::NoServer),
                }
            }
            Some(Step::Disconnecting) if settled => {
                self.go_to(Step::Stopping);
                if self.endpoint == Endpoint::Connected {
                    self.endpoint = Endpoint::Disconnected;
                    self.run(Task::Disconnect);
                }
            }
            Some(Step::Stopping) if empty && !self.tasks.contains(&Task::Disconnect) => {
                self.go_to(Step::LastFlush);
                self.run(Task::Flush);
            }
            Some(Step::Exiting) if self.tasks.is_empty() => self.exit(),
            Some(_) => {}
        }
        before != (self.step(), self.queue.len())
    }

    fn begin(&mut self, command: Command) -> Result<(), Error> {
        let client = self.turn.as_ref().and_then(|turn| turn.client).unwrap_or_default();
        if command != Command::CancelDeferredClose {
            self.check_not_failed()?;
        }
        match command {
            Command::Refresh | Command::Suspend if !self.recoverable => {
                return Err(Error::NoRecovery);
            }
            Command::Refresh if self.stalled => return Err(Error::Stalled),
            Command::Refresh
                if self.tasks.iter().any(Task::needs_server) && self.supervisor.is_empty() =>
            {
                return Err(Error::NoServer);
            }
            Command::Refresh if !self.supervisor.is_settled() || !self.tasks.is_empty() => {}
            Command::Refresh => {
                self.turn_queue_away();
                self.run_as_turn(Task::Exec(client));
            }
            Command::Resize if self.is_measuring_store() => {}
            Command::Resize => self.run_as_turn(Task::Resize),
            Command::Suspend if !self.has_key && self.supervisor.is_empty() => {
                return Err(Error::AlreadySuspended);
            }
            // A change to the header may have been the last thing before this command.
            Command::Suspend if self.tasks.contains(&Task::Inspect) && !self.stalled => {}
            Command::Suspend if self.findings.has_lost_keyslots => return Err(Error::NoKeyslot),
            Command::Suspend if self.findings.holds_swap => return Err(Error::HoldsSwap),
            Command::Suspend => {
                (self.has_key, self.offer_due) = (false, true);
                self.actions.push(Action::WipeKey);
                self.go_to(Step::Draining);
            }
            Command::Resume if self.has_key => return Err(Error::NotSuspended),
            // The turn must not be given up under a new server.
            Command::Resume if self.tasks.contains(&Task::OfferWriteTurn) => {}
            Command::Resume => {
                self.has_key = true;
                self.actions.push(Action::TakeKey(client));
                match self.supervisor.is_serving() {
                    true => self.finish(Ok(None)),
                    false => self.go_to(Step::Starting(Purpose::Recovery)),
                }
            }
            Command::CancelDeferredClose | Command::Close(_) => {
                self.deferred_close = false;
                self.finish(Ok(None));
            }
        }
        Ok(())
    }

    fn begin_close(&mut self, mode: CloseMode) {
        let (forced, serving) = (mode == CloseMode::Force, self.supervisor.is_serving());
        let by_user = self.turn.as_ref().is_some_and(|turn| turn.client.is_some());
        if !by_user && !forced && !self.deferred_close {
            self.finish(Ok(None));
        } else if !forced && self.tasks.contains(&Task::Inspect) || !self.supervisor.is_steady() {
            // Its result, or a server that is on its way, may save data.
        } else if !forced && by_user && self.findings.deleted {
            self.finish(Err(Error::StoreDeleted));
        } else if self.endpoint != Endpoint::Connected || forced && !serving {
            self.go_to(Step::Disconnecting);
        } else if !self.is_writing_back() {
            self.go_to(Step::WritingBack(mode));
            self.run(Task::WriteBack { mode, serving });
        } else if !serving && self.write_back_needs_server() {
            self.refuse_close(mode, Error::NoServer);
        }
    }

    fn refuse_close(&mut self, mode: CloseMode, error: Error) {
        if mode == CloseMode::WhenUnused && error.category() == Category::Busy {
            self.defer_close();
            self.finish(Ok(None));
            let may_leave =
                self.supervisor.is_serving() && !self.tasks.contains(&Task::ReleaseServer);
            if self.shutdown_waits >= LOOKS_BEFORE_LEAVING && may_leave {
                self.actions
                    .push(Action::Log(format!("{error}; it is served until the power goes")));
                self.turn = Some(Turn { client: None, step: Step::Leaving });
                self.run(Task::ReleaseServer);
            }
            return;
        }
        if self.deferred_close {
            self.defer_close();
        }
        self.finish(Err(error));
    }

    /// Also before a command whose turn it is, but which has not begun.
    fn go_first(&mut self, client: Option<ClientId>, command: Command) {
        if let Some(Turn { client, step: Step::Waiting(overtaken) }) = self.turn {
            self.turn = None;
            self.queue.push_front((client, overtaken));
        }
        self.queue.push_front((client, command));
    }

    fn defer_close(&mut self) {
        self.deferred_close = true;
        self.actions.push(Action::SetTimer(Timer::RetryClose, RETRY_INTERVAL));
    }

    fn queue_deferred_close(&mut self) {
        let close = (None, Command::Close(CloseMode::WhenUnused));
        if self.deferred_close && !self.queue.contains(&close) {
            self.queue.push_back(close);
        }
    }

    /// What stands on the disk has last writes to make, so this needs a server.
    fn dismantle(&mut self) {
        if !self.deferred_close || self.is_closing() || self.tasks.contains(&Task::Dismantle) {
            return;
        }
        match self.supervisor.is_serving() && !self.is_execing() {
            true => self.run(Task::Dismantle),
            false => self.actions.push(Action::SetTimer(Timer::Dismantle, DISMANTLE_INTERVAL)),
        }
    }

    fn dismantled(&mut self, shutdown: Option<Shutdown>) {
        self.tasks.remove(&Task::Dismantle);
        let is_waiting = shutdown == Some(Shutdown::AwaitsVolumes);
        self.shutdown_waits = if is_waiting { self.shutdown_waits + 1 } else { 0 };
        if shutdown != Some(Shutdown::NotBegun) {
            self.actions.push(Action::SetTimer(Timer::Dismantle, DISMANTLE_INTERVAL));
        }
    }

    fn task_finished(&mut self, task: Task, result: Reply) {
        self.tasks.remove(&task);
        match (task, self.step(), result) {
            (Task::FinishOpening, Some(Step::Running(_)), _) => {
                self.start_ended(self.check_not_failed().map(|()| None))
            }
            (Task::OfferWriteTurn, _, Err(_)) => {
                self.actions.push(Action::SetTimer(Timer::RetryOffer, RETRY_INTERVAL))
            }
            (Task::ReleaseServer, _, result) => {
                self.actions.extend(result.err().map(|error| Action::Log(error.to_string())));
                if self.step() == Some(Step::Leaving) {
                    self.leave();
                }
            }
            (_, Some(Step::Running(awaited)), result) if awaited == task => self.finish(result),
            (Task::WriteBack { .. }, Some(Step::WritingBack(mode)), result) => match result {
                Err(error) if mode != CloseMode::Force => self.refuse_close(mode, error),
                _ => self.go_to(Step::Disconnecting),
            },
            (Task::Flush, Some(Step::LastFlush), _) => self.go_to(Step::Exiting),
            (Task::Disconnect, _, Err(error)) => self.actions.push(Action::Log(error.to_string())),
            _ => {}
        }
    }

    fn start_ended(&mut self, result: Reply) {
        match (self.step(), result) {
            (_, Err(error)) if self.is_opening() => {
                self.open_error = Some(error);
                self.go_to(Step::Disconnecting);
            }
            (_, result) if self.is_opening() => self.finish(result),
            (Some(Step::Starting(_)), result) => {
                self.actions.extend(result.is_err().then_some(Action::RevertTuning));
                self.finish(result);
            }
            _ => {}
        }
    }

    fn process_exited(&mut self, exit: Exit) {
        if self.is_closing() || self.endpoint != Endpoint::Connected {
            return;
        }
        let crashes = self.supervisor.crashes();
        match exit {
            Exit::Withdrawn => {
                self.endpoint = Endpoint::Withdrawn;
                self.go_first(None, Command::Close(CloseMode::Force));
                let message = "the device was stopped from outside, so the volume is closed";
                self.actions.push(Action::Log(message.into()));
            }
            Exit::Unrecoverable(reason) => {
                self.fail(reason);
                self.doom();
            }
            // Servers are still started after the first run of crashes, to refuse requests.
            _ if crashes >= 2 * MAX_CRASHES => self.doom(),
            _ if crashes >= MAX_CRASHES => {
                self.fail(&format!("its server died {MAX_CRASHES} times in a row"))
            }
            _ => {}
        }
    }

    fn fail(&mut self, reason: &str) {
        if self.failure.is_none() {
            self.failure = Some(reason.to_owned());
            self.actions.push(Action::Halt);
        }
    }

    fn doom(&mut self) {
        if self.endpoint == Endpoint::Connected {
            self.endpoint = Endpoint::Doomed;
        }
    }

    fn check_not_failed(&self) -> Result<(), Error> {
        match (&self.failure, self.endpoint) {
            (Some(reason), _) => Err(Error::Failed(reason.clone())),
            (None, Endpoint::Withdrawn) => Err(Error::TryAgain),
            _ => Ok(()),
        }
    }

    /// Forgets a client, and its command too if that has changed nothing yet. Returns whether the
    /// client was waiting.
    fn call_off(&mut self, client: ClientId) -> bool {
        let queued = self.queue.len();
        self.queue.retain(|(waiting, _)| *waiting != Some(client));
        let Some(turn) = self.turn.as_mut().filter(|turn| turn.client == Some(client)) else {
            return self.queue.len() < queued;
        };
        turn.client = None;
        if matches!(turn.step, Step::Waiting(_) | Step::WritingBack(_)) {
            self.turn = None;
        }
        true
    }

    fn force_is_overdue(&mut self, client: ClientId) {
        let waiting = self.queue.iter().map(|(client, _)| *client);
        if !waiting.chain(self.turn.as_ref().map(|turn| turn.client)).any(|it| it == Some(client)) {
            return;
        }
        if self.stalled {
            let error = if self.is_closing() { Error::StalledClosing } else { Error::Stalled };
            self.call_off(client);
            self.actions.push(Action::Reply(client, Err(error)));
        } else {
            // A successor that never gets ready would hold up the close for ever.
            self.supervisor.discard(&mut self.actions);
            self.actions.push(Action::SetTimer(Timer::Force(client), FORCE_TIMEOUT));
        }
    }

    fn run(&mut self, task: Task) {
        self.tasks.insert(task);
        self.actions.push(Action::Run(task));
    }

    fn run_as_turn(&mut self, task: Task) {
        self.go_to(Step::Running(task));
        self.run(task);
    }

    fn go_to(&mut self, step: Step) {
        self.turn.as_mut().expect("only a turn has steps").step = step;
    }

    fn finish(&mut self, reply: Reply) {
        let client = self.turn.take().and_then(|turn| turn.client);
        self.actions.extend(client.map(|client| Action::Reply(client, reply)));
    }

    /// This keeper is about to go. Those who wait ask again, and find its successor or no volume.
    fn turn_queue_away(&mut self) {
        let clients = self.queue.drain(..).filter_map(|(client, _)| client);
        self.actions.extend(clients.map(|client| Action::Reply(client, Err(Error::TryAgain))));
        if self.deferred_close {
            self.defer_close();
        }
    }

    fn exit(&mut self) {
        self.turn_queue_away();
        self.go_to(Step::Exited);
        self.actions.push(Action::Exit {
            client: self.turn.as_mut().and_then(|turn| turn.client.take()),
            error: self.open_error.take(),
            withdrawn: self.endpoint == Endpoint::Withdrawn,
        });
    }

    /// Never without a server. The next close that is refused tries again.
    fn leave(&mut self) {
        if !self.supervisor.is_serving() {
            return self.finish(Ok(None));
        }
        self.turn_queue_away();
        self.actions.push(Action::Leave);
    }

    fn status(&self) -> Status {
        let (phase, explanation) = match (self.step(), &self.failure) {
            _ if self.is_closing() => (Phase::Closing, None),
            (_, Some(reason)) => (Phase::Failed, Some(reason.clone())),
            _ if self.is_opening() => (Phase::Opening, None),
            (Some(Step::Draining | Step::Running(Task::Flush)), _) => (Phase::Suspending, None),
            _ if self.has_key && self.supervisor.is_serving() => (Phase::Active, None),
            _ if self.supervisor.is_serving() => {
                (Phase::Active, Some(format!("{}, or a crash will suspend it", Error::NoKey)))
            }
            _ if self.has_key => {
                let error = self.supervisor.start_error();
                (Phase::Recovering, error.map(|error| format!("I/O waits for a server: {error}")))
            }
            _ => (Phase::Suspended, None),
        };
        let stall =
            self.stalled.then(|| "I/O waits for the backing store, which is stalled".into());
        let reasons = explanation.into_iter().chain(stall).chain(self.findings.warnings.clone());
        let standby = self.needs_standby().then(|| self.supervisor.has_standby());
        Status { phase, reasons: reasons.collect(), deferred_close: self.deferred_close, standby }
    }

    /// The status goes out first, so that whoever gets a reply finds it up to date.
    fn publish(&mut self) {
        let status = self.status();
        let known = self.published.as_ref().map_or(&[][..], |earlier| &earlier.reasons);
        let news = status.reasons.iter().filter(|reason| !known.contains(reason));
        let logs: Vec<_> = news.cloned().map(Action::Log).collect();
        if self.published.as_ref() != Some(&status) {
            self.published = Some(status.clone());
            self.actions.splice(0..0, logs.into_iter().chain([Action::Publish(status)]));
        }
    }
}
