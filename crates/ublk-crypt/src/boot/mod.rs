//! Volumes at boot: the crypttab, and the systemd units made from it.

mod agent;
mod crypttab;
mod error;
mod table;
mod units;

pub use agent::Agent;
pub use crypttab::Line;
pub use error::Error;
pub use table::Table;
pub use units::write_units;
