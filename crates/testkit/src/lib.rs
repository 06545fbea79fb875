//! What the end-to-end tests and the benchmarks share.

mod client;
mod instants;
mod lab;
pub mod migration;
mod model;
pub mod raw_guest;

pub use client::{Client, Io};
pub use instants::assert_snapshots_are_instants;
pub use lab::{Lab, Outcome, program};

pub use model::{Model, Progress};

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

/// Gives one copy of a LUKS2 header the checksum that its other bytes call for.
pub fn seal_luks2(copy: &mut [u8]) {
    use sha2::Digest;
    copy[448..512].fill(0);
    let checksum = sha2::Sha256::digest(&copy);
    copy[448..480].copy_from_slice(&checksum);
}

/// The first block of code under a heading of a page of the manual.
#[track_caller]
pub fn example<'a>(page: &'a str, heading: &str) -> &'a str {
    let section = page.split_once(&format!("# {heading}\n")).expect("the heading exists").1;
    section.split("```").nth(1).and_then(|block| block.split_once('\n')).expect("it has code").1
}

pub fn contains(haystack: &[u8], needle: &[u8]) -> bool {
    memchr::memmem::find(haystack, needle).is_some()
}

/// A figure from /proc/PID/status, in its own unit.
pub fn process_figure(pid: i32, field: &str) -> u64 {
    let status = std::fs::read_to_string(format!("/proc/{pid}/status")).unwrap();
    let value = status
        .lines()
        .find_map(|line| line.strip_prefix(field)?.strip_prefix(':'))
        .expect("the field exists");
    value.split_whitespace().next().unwrap().parse().unwrap()
}
