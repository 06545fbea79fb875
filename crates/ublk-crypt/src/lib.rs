//! The parts of the `ublk-crypt` program. Each module imports only those listed after it:
//! `cli`, `boot`, `docker`, `volumes`, `unlock`, `transfer`, `daemon`, `frontend`, `queue`,
//! `volume`, `luks`, `secret`, `sys`, `error`.
//!
//! This is not a stable interface. It is public for the tests, benchmarks and fuzzers.

pub mod boot;
pub mod cli;
pub mod daemon;
pub mod docker;
pub mod error;
pub mod frontend;
pub mod luks;
pub mod queue;
pub mod secret;
pub mod sys;
pub mod transfer;
pub mod unlock;
pub mod volume;
pub mod volumes;
