//! The one data path. The thread that takes a request ciphers it, submits it and completes it.
//!
//! ```text
//! front end --submit--> check --> cut into pieces --> encrypt --> ring or pwrite
//! front end <--event--- count <-- join the pieces <-- decrypt <-- ring or pread
//! ```
//!
//! A front end shares the queue's ring for its own commands, and gets their completions as events.
//! A queue that cannot keep up hands whole requests to the volume's other queues.

mod backlog;
mod buffers;
mod discard;
mod discarder;
mod error;
#[cfg(test)]
mod fake_store;
mod flush;
mod handoff;
mod job;
mod loans;
mod pieces;
mod plaintext;
mod request;
mod ring;
mod scatter;
mod schedule;
mod sharing;
mod state;
mod submit;
#[cfg(test)]
mod tests;
mod timing;
mod uring;

pub use backlog::{LONG, Transfers};
pub use discarder::{Discarder, serve_discards};
pub use error::Error;
pub use plaintext::Plaintext;
pub use request::{Op, Outcome, Request, SECTOR, Tag, is_out_of_space};
pub use scatter::{Cursor, Span};
pub use sharing::Sharing;
pub use state::{Config, Queue};
pub use submit::Event;
pub use uring::FRONTEND_FILE;
