//! Every decision of a keeper, as a state machine with no I/O and no clock: events go in, and
//! actions come out. It keeps these rules, which `simulation` checks:
//!
//! - Slow is not failed. No timer ends a server that serves, or fails a request.
//! - A server is stopped for a successor only once that is prepared.
//! - Commands take turns, and each is answered once. `close --force` is answered even if the store
//!   never is.
//! - No server is started without a key.
//! - A shutdown never waits for a disk that nothing is going to free, and the disk keeps its server.
//! - Whenever I/O waits or fails, the status has a reason, and the log has it once.

mod event;
mod machine;
#[cfg(test)]
mod simulation;
mod status;
mod supervisor;

pub use event::{
    Action, ClientId, CloseMode, Command, Event, Exit, Findings, Purpose, Shutdown, StartFailure,
    Task, Timer,
};
pub use machine::{Initial, Machine, Origin};
pub use status::{Phase, Status};
