//! What a server tells a snapshot: each write to the part of the store that has been copied already.
//!
//! The log is a pipe. A write enters it after the store has it and before its client is told, so
//! the copy, with any prefix of the log applied, is the store as it could have been at one instant.
//! Clients pay no extra read, and a copy that falls behind slows them down but cannot stop them.

use std::fs::File;
use std::io::{self, ErrorKind, IoSlice, Write};
use std::os::fd::AsFd;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, fence};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};

use super::shared::State;
use crate::sys::{Fd, hangs_up_within};

/// A snapshot that keeps a client waiting this long is given up.
const LONGEST_WAIT_MS: u16 = 2000;
/// An entry starts with its position, its length and whether it is a discard, in this many bytes.
pub(super) const HEADER: usize = 16;
pub(super) const DISCARD: u64 = 1 << 63;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Change<'a> {
    Written(&'a [u8]),
    Discarded(u64),
}

/// The server's end.
#[derive(Default)]
pub struct WriteLog {
    attached: AtomicBool,
    pipe: Mutex<Option<Fd>>,
}

impl WriteLog {
    /// Returns false if another snapshot is under way.
    pub fn attach(&self, pipe: Fd, state: &State) -> bool {
        if self.is_in_use() {
            return false;
        }
        state.copied_up_to.store(0, SeqCst);
        *self.pipe() = Some(pipe);
        self.attached.store(true, SeqCst);
        true
    }

    fn pipe(&self) -> MutexGuard<'_, Option<Fd>> {
        self.pipe.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn is_in_use(&self) -> bool {
        self.pipe().as_ref().is_some_and(|pipe| !hangs_up_within(pipe.as_fd(), Duration::ZERO))
    }

    /// Fails any snapshot that is under way.
    pub fn detach(&self) {
        *self.pipe() = None;
    }

    /// `position` is in the store.
    #[inline(always)]
    pub fn record(&self, state: &State, position: u64, change: Change<'_>) {
        if self.attached.load(Relaxed) {
            self.append(state, position, change);
        }
    }

    #[cold]
    fn append(&self, state: &State, position: u64, change: Change<'_>) {
        // Either we see that the copy has got here, or its read sees this write.
        fence(SeqCst);
        // The rest is the copy's to read. Later writes to it are not logged, so replaying it would
        // put old data over theirs.
        let behind_cursor = state.copied_up_to.load(Relaxed).saturating_sub(position);
        if behind_cursor == 0 {
            return;
        }
        let mut current = self.pipe();
        let Some(pipe) = &*current else { return };
        let sent = match change {
            Change::Discarded(len) => send(pipe, position, len.min(behind_cursor) | DISCARD, &[]),
            Change::Written(data) => {
                let len = behind_cursor.min(data.len() as u64);
                send(pipe, position, len, &data[..len as usize])
            }
        };
        if sent.is_err() {
            // Closing it tells the snapshot that it has missed a write.
            *current = None;
            self.attached.store(false, Relaxed);
        }
    }
}

fn send(mut pipe: &File, position: u64, len: u64, data: &[u8]) -> io::Result<()> {
    let header = [position, len].map(u64::to_le_bytes);
    let mut parts = &mut [IoSlice::new(header.as_flattened()), IoSlice::new(data)][..];
    while !parts.is_empty() {
        match pipe.write_vectored(parts) {
            Ok(count) => IoSlice::advance_slices(&mut parts, count),
            Err(error) if error.kind() == ErrorKind::WouldBlock => {
                let mut room = [PollFd::new(pipe.as_fd(), PollFlags::POLLOUT)];
                if poll(&mut room, PollTimeout::from(LONGEST_WAIT_MS)) == Ok(0) {
                    return Err(ErrorKind::TimedOut.into());
                }
            }
            Err(error) => return Err(error),
        }
    }
    Ok(())
}
