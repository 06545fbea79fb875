//! The server process: it runs the queues, and nothing else.

mod control;
mod worker;

pub use control::{main, stop, unpause};
