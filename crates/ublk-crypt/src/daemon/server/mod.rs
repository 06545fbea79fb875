//! The server process: it runs the queues, and nothing else.

mod control;
mod worker;
mod write_turn;

pub use control::{main, stop, unpause};
pub(super) use write_turn::offer_write_turn;
