//! Taking a volume down: by its keeper, or by `close` when there is none.

use std::fs::File;
use std::io;
use std::time::Duration;

use nix::sys::signal::Signal;

use super::registry::Entry;
use super::{Endpoint, Name, Record, publish, server};
use crate::failure::{Context, Result};
use crate::frontend::ublk::{Disk, DiskState};
use crate::sys::file::sync_block_device;
use crate::sys::process::Process;
use crate::sys::retry_for;

const STOP_PATIENCE: Duration = Duration::from_secs(20);

/// A disk whose cache has been written back, and which cannot be mounted while this lives.
pub(super) struct Settled {
    pub written: io::Result<()>,
    _claim: File,
}

/// Stopping a disk loses its cache, so this comes first. It needs a server.
pub(super) fn settle(disk: Disk, force: bool) -> Result<Settled> {
    let claim = match force {
        true => File::open(disk.block_path()).context("cannot open the ublk device")?,
        false => disk.claim_if_unused()?,
    };
    Ok(Settled { written: sync_block_device(&claim), _claim: claim })
}

/// The server that a dead or replaced keeper left running.
pub(super) fn orphan(entry: &Entry, record: &Record) -> Option<Process> {
    // While its lock is held, the number has not passed to another process.
    Process::open(record.server_pid?).ok().filter(|_| entry.has_server())
}

pub(super) fn end_server(server: &Process) {
    for signal in [server::STOP, Signal::SIGKILL] {
        server.signal(signal);
        // Someone may have paused it.
        server.signal(Signal::SIGCONT);
        if server.ends_within(STOP_PATIENCE) {
            break;
        }
    }
    server.reap();
}

/// Removes what clients reach, and ends the server. Any listener must be closed already.
pub(super) fn remove_endpoint(
    record: &Record,
    server: Option<&Process>,
    settled: Option<Settled>,
) -> Result<()> {
    if let Some(disk) = record.disk() {
        // A disk that never started stops only when its server lets go of it.
        if disk.state()? == DiskState::Started {
            disk.stop()?;
        }
        publish::withdraw(&record.name, &disk);
    }
    drop(settled);
    server.map(end_server);
    match &record.endpoint {
        Endpoint::Ublk(disk) => disk.delete()?,
        Endpoint::VhostUser(socket) => socket.remove_if_stale(),
        Endpoint::NewUblk { .. } | Endpoint::Withdrawn => {}
    }
    Ok(())
}

/// `ublk del` stops a disk, waits until our record of it is gone, and reports a failure if the disk
/// is gone too. So whoever stopped it gets a moment to delete it.
pub(super) fn remove_stopped_disk(name: &Name, disk: &Disk) -> Result<()> {
    publish::withdraw(name, disk);
    retry_for(Duration::from_secs(1), || {
        disk.state().ok().filter(|state| *state == DiskState::Gone)
    });
    disk.delete()
}
