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
    /// Becomes the program that this client ran. It ends only if that fails.
    Exec(ClientId),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Timer {
    RetryStart,
    RetryPublish,
    RetryClose,
    /// This client's `close --force` has had its time.
    Force(ClientId),
}

/// Why a server is started. Only in recovery is there no better course than to succeed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Purpose {
    Open,
    Refresh,
    Recovery,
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
    /// Lets go of everything, and only then answers the client. `error` is why opening failed.
    Exit {
        client: Option<ClientId>,
        error: Option<Error>,
        withdrawn: bool,
    },
}
