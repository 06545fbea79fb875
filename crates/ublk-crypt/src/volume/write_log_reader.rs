//! The snapshot's end of the [write log](super::write_log).

use std::fs::File;
use std::io::{self, ErrorKind, Read};
use std::os::fd::{AsFd, OwnedFd};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::Duration;

use nix::fcntl::{FcntlArg, OFlag, fcntl};

use super::write_log::{Change, DISCARD, HEADER};
use crate::sys::file::LARGEST_PIPE;
use crate::sys::hangs_up_within;

/// While the destination holds the copy up, a thread takes this much from the pipe at each interval.
/// So for over a second, clients see short waits and not one long one.
const SPOOL_STEP: usize = 128 << 10;
const SPOOL_INTERVAL: Duration = Duration::from_millis(20);
const LARGEST_SPOOL: usize = 8 << 20;

struct Unread {
    /// Comes before what is in the pipe.
    spool: Vec<u8>,
    pipe: File,
}

impl Unread {
    fn spool_a_step(&mut self) -> io::Result<()> {
        let room = LARGEST_SPOOL - self.spool.len();
        read_available(&self.pipe, SPOOL_STEP.min(room), &mut self.spool)
    }
}

fn read_available(pipe: &File, most: usize, into: &mut Vec<u8>) -> io::Result<()> {
    match pipe.take(most as u64).read_to_end(into) {
        Err(error) if error.kind() != ErrorKind::WouldBlock => Err(error),
        _ => Ok(()),
    }
}

pub struct WriteLogReader {
    unread: Arc<Mutex<Unread>>,
    /// Between replays, the start of an entry whose rest has not arrived.
    entries: Vec<u8>,
}

impl WriteLogReader {
    /// Also returns the server's end.
    pub fn new() -> io::Result<(Self, OwnedFd)> {
        let (pipe, writer) = nix::unistd::pipe2(OFlag::O_CLOEXEC | OFlag::O_NONBLOCK)?;
        // A smaller one only makes clients wait more often.
        let _ = fcntl(&pipe, FcntlArg::F_SETPIPE_SZ(LARGEST_PIPE as i32));
        let unread = Arc::new(Mutex::new(Unread { spool: Vec::new(), pipe: pipe.into() }));
        let shared = Arc::downgrade(&unread);
        let spool = move || shared.upgrade()?.lock().ok()?.spool_a_step().ok();
        thread::Builder::new().spawn(move || {
            while spool().is_some() {
                thread::sleep(SPOOL_INTERVAL);
            }
        })?;
        Ok((Self { unread, entries: Vec::new() }, writer))
    }

    /// Passes on every entry that is in the log. Returns false if the server has closed it.
    pub fn replay(
        &mut self,
        mut apply: impl FnMut(u64, Change<'_>) -> io::Result<()>,
    ) -> io::Result<bool> {
        let mut unread = self.unread.lock().expect("spooling does not panic");
        if hangs_up_within(unread.pipe.as_fd(), Duration::ZERO) {
            return Ok(false);
        }
        self.entries.append(&mut unread.spool);
        read_available(&unread.pipe, LARGEST_PIPE, &mut self.entries)?;
        drop(unread);

        let mut rest = &self.entries[..];
        while let Some((header, after)) = rest.split_first_chunk::<HEADER>() {
            let [position, len] =
                [0, 1].map(|field| u64::from_le_bytes(header.as_chunks().0[field]));
            let is_discard = len & DISCARD != 0;
            let Some((data, after)) =
                after.split_at_checked(if is_discard { 0 } else { len as usize })
            else {
                break;
            };
            apply(
                position,
                if is_discard { Change::Discarded(len & !DISCARD) } else { Change::Written(data) },
            )?;
            rest = after;
        }
        self.entries.drain(..self.entries.len() - rest.len());
        Ok(true)
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::Ordering::Relaxed;

    use super::*;
    use crate::sys::Fd;
    use crate::volume::Shared;
    use crate::volume::write_log::WriteLog;

    #[test]
    fn writes_go_on_while_the_copy_is_held_up_and_are_replayed_in_order() {
        let (state, log) = (Shared::private().unwrap(), WriteLog::default());
        let (mut reader, pipe) = WriteLogReader::new().unwrap();
        assert!(log.attach(Fd::new(pipe), &state));
        state.copied_up_to.store(u64::MAX, Relaxed);
        let writes = (0..32).map(|index| (index, vec![index as u8; 100_000]));
        writes.clone().for_each(|(at, data)| log.record(&state, at, Change::Written(&data)));

        let mut expected = writes;
        let compare = |position, change: Change<'_>| {
            let (at, data) = expected.next().unwrap();
            assert!((position, change) == (at, Change::Written(&data)));
            Ok(())
        };
        assert!(reader.replay(compare).unwrap());
        assert!(expected.next().is_none());
    }
}
