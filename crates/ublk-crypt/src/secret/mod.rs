//! Memory for keys and plaintext: locked, left out of core dumps, wiped, and never printed.

pub mod keyring;
mod memory;

pub use memory::{Locked, Secret, THREAD_STACK, lock_on_fault, on_locked_stack, protect_process};
