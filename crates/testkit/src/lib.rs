//! What the end-to-end tests and the benchmarks share.

mod client;
mod lab;

pub use client::{Client, Io};
pub use lab::{Lab, Outcome, program};

use std::time::{Duration, Instant};

/// Where the data starts in a volume made by a [`Lab`]'s `format`.
pub const DATA_OFFSET: usize = 2 << 20;

/// Bytes that differ everywhere, and are the same for the same seed.
pub fn noise(seed: u64, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    fastrand::Rng::with_seed(seed).fill(&mut bytes);
    bytes
}

/// Polls `probe` until it returns something. Panics, naming `what`, after a minute.
#[track_caller]
pub fn eventually<T>(what: &str, mut probe: impl FnMut() -> Option<T>) -> T {
    let start = Instant::now();
    loop {
        match probe() {
            Some(value) => return value,
            None => {
                assert!(start.elapsed() < Duration::from_secs(60), "timed out waiting until {what}")
            }
        }
        std::thread::sleep(Duration::from_millis(5).max(start.elapsed() / 20));
    }
}
