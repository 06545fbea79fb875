//! Safe forms of the system calls that the standard library and `nix` lack.

pub mod cpus;
mod descriptor;
pub mod file;
pub mod process;

use std::ffi::OsString;
use std::io;
use std::ops::Deref;
use std::os::fd::BorrowedFd;
use std::path::{Path, PathBuf};
use std::time::Duration;

use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::unistd::{SysconfVar, sysconf};
use serde::{Deserialize, Serialize};

pub use descriptor::{Fd, receive_exact, send_all, with_descriptors};

/// A path that survives JSON even if it is not UTF-8.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ExactPath(OsString);

impl ExactPath {
    pub fn absolute(path: &Path) -> io::Result<Self> {
        Ok(Self(std::path::absolute(path)?.into()))
    }
}

impl Deref for ExactPath {
    type Target = Path;

    fn deref(&self) -> &Path {
        self.0.as_ref()
    }
}

impl From<PathBuf> for ExactPath {
    fn from(path: PathBuf) -> Self {
        Self(path.into())
    }
}

pub fn page_size() -> usize {
    sysconf(SysconfVar::PAGE_SIZE).ok().flatten().expect("Linux has a page size") as usize
}

/// Waits until a descriptor is readable or hung up, and returns the index of the first that is.
/// Returns `None` if the time runs out.
pub fn first_ready(
    descriptors: &[Option<BorrowedFd<'_>>],
    limit: Option<Duration>,
) -> io::Result<Option<usize>> {
    let present = || descriptors.iter().enumerate().filter_map(|(index, fd)| Some((index, (*fd)?)));
    let mut polls: Vec<_> = present().map(|(_, fd)| PollFd::new(fd, PollFlags::POLLIN)).collect();
    let timeout =
        limit.map_or(PollTimeout::NONE, |limit| limit.try_into().unwrap_or(PollTimeout::MAX));
    while let Err(error) = poll(&mut polls, timeout) {
        if error != Errno::EINTR {
            return Err(error.into());
        }
    }
    Ok(present()
        .zip(&polls)
        .find(|(_, poll)| poll.any() != Some(false))
        .map(|((index, _), _)| index))
}

/// Calls `attempt` until it returns something or `limit` has passed.
pub fn retry_for<T>(limit: Duration, mut attempt: impl FnMut() -> Option<T>) -> Option<T> {
    let start = std::time::Instant::now();
    loop {
        let outcome = attempt();
        if outcome.is_some() || start.elapsed() >= limit {
            return outcome;
        }
        std::thread::sleep(
            (start.elapsed() / 16).clamp(Duration::from_micros(500), Duration::from_millis(100)),
        );
    }
}

/// Calls `attempt` until it succeeds or `limit` has passed, and returns its last outcome.
pub fn retry_until_ok<T, E>(
    limit: Duration,
    mut attempt: impl FnMut() -> Result<T, E>,
) -> Result<T, E> {
    retry_for(limit, || attempt().ok()).map_or_else(attempt, Ok)
}
