//! The state machine's inputs and outputs.

use std::time::Duration;

use super::status::Status;
use crate::daemon::error::{Error, Reply};

/// Names whoever waits for the reply to a command. What came with the command stays with the keeper.
pub type ClientId = u64;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Command {
    Close(CloseMode),
    CancelDeferredClose,
    Refresh,
    Resize,
    Suspend,
    /// It comes with a key that has been checked.
    Resume,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum CloseMode {
    IfUnused,
    WhenUnused,
    Force,
}

/// Work that can wait on the store or the kernel for any length of time. Each ends in one event.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Task {
    /// Looks at the store and its header. Ends in [`Event::Inspected`].
    Inspect,
    /// The part of opening that needs requests to be served, such as the scan for partitions.
    FinishOpening,
    /// Proves the volume unused, unless forced, and has its clients' caches written back.
    WriteBack {
        mode: CloseMode,
        serving: bool,
    },
    /// Cuts off all clients, whose requests fail from then on.
    Disconnect,
    /// Waits for the last server's writes, and makes them durable.
    Flush,
    Resize,
    /// Does for a suspended volume what its server would. It fails while the turn is still held.
    OfferWriteTurn,
    /// If the host is shutting down, removes the unused devices that stand on the disk. Ends in
    /// [`Event::Dismantled`].
    Dismantle,
    /// Flushes all that stands on the disk, and moves the server out of the volume's unit.
    ReleaseServer,
    /// Becomes the program that this client ran. It ends only if that fails.
    Exec(ClientId),
}

impl Task {
    /// Whether it makes requests of the disk, and so cannot end until they are served or failed.
    pub(super) fn needs_server(&self) -> bool {
        use Task::*;
        matches!(self, FinishOpening | WriteBack { serving: true, .. } | Dismantle | ReleaseServer)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Timer {
    RetryStart,
    RetryPublish,
    RetryClose,
    RetryOffer,
    Dismantle,
    /// This client's `close --force` has had its time.
    Force(ClientId),
}

/// Why a server is started. Only in recovery is there no better course than to succeed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Purpose {
    Open,
    Refresh,
    Recovery,
    /// It waits, prepared, for the server to die. Starting one then would need memory that only
    /// swapping to this very volume could free.
    Standby,
}

/// How far the host has got with shutting down.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Shutdown {
    NotBegun,
    StopsOthers,
    /// Nothing is under way that could still free the volume.
    AwaitsVolumes,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Exit {
    /// It was stopped or killed, or it crashed after a good run.
    Ended,
    /// It failed by itself soon after it began to serve, as its successor may.
    Crashed,
    /// The front end cannot take another server.
    Unrecoverable(&'static str),
    /// Someone else has stopped the disk.
    Withdrawn,
}

/// The successor's process is gone by the time that this is reported.
#[derive(Debug)]
pub struct StartFailure {
    pub exit: Exit,
    pub error: Error,
}

/// What [`Task::Inspect`] saw.
#[derive(Clone, Debug, Default)]
pub struct Findings {
    /// Why no request may touch the store any more.
    pub fatal: Option<&'static str>,
    /// Closing the store would destroy it.
    pub deleted: bool,
    /// The keeper has the only copy of the key.
    pub has_lost_keyslots: bool,
    pub holds_swap: bool,
    pub warnings: Vec<String>,
}

#[derive(Debug)]
pub enum Event {
    Command(ClientId, Command),
    /// The client no longer waits for its reply.
    Hangup(ClientId),
    Terminate,
    /// The successor has all that it needs.
    Prepared,
    /// The successor serves, and is the server from now on.
    Activated,
    StartFailed(StartFailure),
    ServerExited(Exit),
    Finished(Task, Reply),
    /// A failed [`Task::Exec`] could not get the key back.
    KeyLost,
    StoreChanged,
    Inspected(Findings),
    /// `None` if the host did not say.
    Dismantled(Option<Shutdown>),
    /// Whether there is a client that can migrate, or room for one, whose rings are not running.
    ClientStopped(bool),
    /// Whether the store has kept a request or a task waiting for several seconds.
    Stalled(bool),
    PublishFailed,
    Timer(Timer),
}

#[derive(Debug)]
pub enum Action {
    /// Starts a successor. Ends in [`Event::Prepared`] or [`Event::StartFailed`].
    Spawn(Purpose),
    /// Lets the successor take over. Ends in [`Event::Activated`] or [`Event::StartFailed`].
    Activate(Purpose),
    /// Kills a successor that has not been activated. Ends in [`Event::StartFailed`].
    Discard,
    /// Asks the server to finish its requests and exit.
    StopServer,
    Run(Task),
    /// Keeps the key that came with this client's command.
    TakeKey(ClientId),
    WipeKey,
    /// Makes the server fail every request.
    Halt,
    /// Goes back to the options from before a refresh.
    RevertTuning,
    /// Replaces any earlier setting of this timer.
    SetTimer(Timer, Duration),
    Publish(Status),
    Log(String),
    Reply(ClientId, Reply),
    /// Ends the keeper, and leaves the server serving until the power goes.
    Leave,
    /// Lets go of everything, and only then answers the client. `error` is why opening failed.
    Exit {
        client: Option<ClientId>,
        error: Option<Error>,
        withdrawn: bool,
    },
}
