//! The one data path. The thread that takes a request ciphers it, submits it and completes it.
//!
//! ```text
//! front end --submit--> check --> cut into pieces --> encrypt --> ring or pwrite
//! front end <--event--- count <-- join the pieces <-- decrypt <-- ring or pread
//! ```
//!
//! A front end shares the queue's ring for its own commands, and gets their completions as events.

mod backlog;
mod buffers;
mod error;
mod flush;
mod pieces;
mod request;
mod ring;
mod scatter;
mod schedule;
mod state;
mod submit;

pub use backlog::{LONG, Transfers};
pub use buffers::Layout;
pub use error::Error;
pub use request::{Op, Outcome, Request, SECTOR, Tag, is_out_of_space};
pub use ring::FRONTEND_FILE;
pub use scatter::{Cursor, Span};
pub use state::{Config, Queue};
pub use submit::Event;
