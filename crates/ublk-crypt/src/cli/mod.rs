//! Arguments, prompts, output and exit codes.

mod args;
mod boot;
mod console;
mod control;
mod cryptsetup;
mod dispatch;
mod failure;
mod file_name;
mod inspect;
mod open;
mod output;
mod parse;
mod stats;
mod status;
mod terminal;
mod transfer;
mod tuning;
mod ublksrv;
mod unlock;
mod volumes;

pub use dispatch::main;
