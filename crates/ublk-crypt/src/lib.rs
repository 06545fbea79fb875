//! The parts of the `ublk-crypt` program. Each module imports only those listed after it:
//! `cli`, `plugin`, `daemon`, `frontend`, `queue`, `volume`, `luks`, `secret`, `sys`, `failure`.
//!
//! This is not a stable interface. It is public for the tests, benchmarks and fuzzers.

pub mod cli;
pub mod daemon;
pub mod error;
pub mod failure;
pub mod frontend;
pub mod luks;
pub mod plugin;
pub mod queue;
pub mod secret;
pub mod sys;
pub mod volume;
