//! Volumes at boot: the crypttab, and the systemd units made from it.

mod agent;
mod crypttab;
mod entry;
mod error;
mod table;
mod time_span;
mod units;

pub use agent::Agent;
pub use entry::Entry;
pub use error::{Error, Fault};
pub use table::Table;
