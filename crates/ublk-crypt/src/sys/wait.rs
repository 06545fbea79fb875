//! Waiting for descriptors and conditions.

use std::io;
use std::os::fd::BorrowedFd;
use std::time::Duration;

use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};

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

/// Whether the other end closes a socket in time, whatever it has sent before.
pub fn hangs_up_within(socket: BorrowedFd<'_>, limit: Duration) -> bool {
    // Hanging up is always reported.
    let mut polls = [PollFd::new(socket, PollFlags::empty())];
    poll(&mut polls, limit.try_into().unwrap_or(PollTimeout::MAX)) == Ok(1)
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

/// Polls `condition` until it holds, however long that takes.
pub fn wait_until<E>(mut condition: impl FnMut() -> Result<bool, E>) -> Result<(), E> {
    retry_for(Duration::MAX, || condition().map(|holds| holds.then_some(())).transpose())
        .expect("there is no limit")
}
