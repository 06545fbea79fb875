//! Commands for an open volume. Each may return a note for the user.

use std::fs::File;
use std::io::ErrorKind;
use std::os::fd::OwnedFd;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use nix::sys::signal::Signal;

use super::channel::Channel;
use super::messages::{Reply, Request};
use super::registry::{self, Entry, VolumeInfo};
use super::{Name, Phase, Tuning, launch, teardown};
use crate::failure::{Context, Exit, Result};
use crate::frontend::ublk::DiskState;
use crate::luks::{Header, VolumeKey};
use crate::sys::process::Process;
use crate::sys::{Fd, retry_until_ok};
use crate::volume::{Store, header};

/// How long `close --force` waits before it ends the keeper and does the work itself.
const FORCE_PATIENCE: Duration = Duration::from_secs(30);
const EXIT_PATIENCE: Duration = Duration::from_secs(5);

fn connect(found: &VolumeInfo) -> Result<Channel> {
    let name = &found.record.name;
    if !found.keeper_alive {
        return Err(Exit::Invalid
            .because(format_args!("{name} has lost its keeper; run its `open` command again")));
    }
    // A keeper that is being refreshed has no socket for a moment.
    let socket = retry_until_ok(EXIT_PATIENCE, || found.folder.connect());
    Ok(OwnedFd::from(socket.context("cannot reach the keeper")?).into())
}

fn ask(name: &Name, request: &Request, key: Option<&[u8]>) -> Reply {
    let channel = connect(&registry::get(name)?)?;
    channel.send(request)?;
    key.map(|key| channel.send_key(key)).transpose()?;
    channel.receive().context("the keeper did not answer; see `ublk-crypt status`")?
}

pub fn resize(name: &Name) -> Reply {
    ask(name, &Request::Resize, None)
}

pub fn suspend(name: &Name) -> Reply {
    ask(name, &Request::Suspend, None)
}

/// Moves the volume to this program, and to any options given.
pub fn refresh(name: &Name, tuning: Tuning) -> Reply {
    tuning.check()?;
    ask(
        name,
        &Request::Refresh { tuning, program: Fd::new(File::open(launch::THIS_PROGRAM)?) },
        None,
    )
}

pub fn resume(
    name: &Name,
    header: Option<&std::path::Path>,
    unlock: impl FnOnce(&Header) -> Result<VolumeKey>,
) -> Reply {
    let record = registry::get(name)?.record;
    if record.phase != Phase::Suspended {
        return Err(Exit::Invalid.because(format_args!("{name} is not suspended")));
    }
    let path = header.unwrap_or(record.location.header_path());
    let header = header::read(path)?;
    if header.check_supported()?.value != record.fingerprint {
        return Err(Exit::WrongDevice.because(format_args!(
            "{} is not the header of {name}; give that with --header",
            path.display()
        )));
    }
    let key = unlock(&header)?;
    let request = Request::Resume { fingerprint: record.fingerprint, checksum: key.checksum() };
    ask(name, &request, Some(&key))
}

/// Returns once the data is flushed, the store is free and the processes have ended.
pub fn close(name: &Name, force: bool) -> Reply {
    let found = registry::get(name)?;
    if !found.keeper_alive {
        return close_abandoned(name, force);
    }
    let keeper = Process::open(found.record.keeper_pid).ok();
    let channel = connect(&found)?;
    channel.set_patience(force.then_some(FORCE_PATIENCE))?;
    match channel.send(&Request::Close { force }).and_then(|()| channel.receive::<Reply>()) {
        Ok(reply) => {
            if registry::find(name)?
                .is_none_or(|now| now.record.keeper_pid != found.record.keeper_pid)
            {
                keeper.map(|keeper| keeper.ends_within(EXIT_PATIENCE));
            }
            reply
        }
        Err(error) if error.kind() == ErrorKind::InvalidData => Err(error.into()),
        Err(error) => {
            if let Some(keeper) = keeper.filter(|_| error.kind() == ErrorKind::WouldBlock) {
                keeper.signal(Signal::SIGKILL);
                if !keeper.ends_within(4 * FORCE_PATIENCE) {
                    return Err(Exit::Busy.because(
                        "the keeper is stuck in the backing store; check that disk, and try again",
                    ));
                }
            }
            // The keeper was being refreshed, or has died, or was closing for someone else.
            std::thread::sleep(Duration::from_millis(100));
            registry::find(name)?.map_or(Ok(None), |_| close(name, force))
        }
    }
}

fn close_abandoned(name: &Name, force: bool) -> Reply {
    let entry = Entry::take(name)?;
    let record = registry::get(name)?.record;
    let server = teardown::orphan(&entry, &record);
    let busy = |why: &str| Err(Exit::Busy.because(format_args!("{name} {why}")));
    let settled = match (record.disk(), &server) {
        (Some(disk), _) if disk.state()? != DiskState::Started => None,
        (Some(disk), Some(_)) => Some(teardown::settle(disk, force)?),
        (Some(_), None) if !force => {
            return busy(
                "has no server, and may hold unwritten data; run its `open` command again, or use --force",
            );
        }
        (None, Some(_)) if !force => return busy("has a client; stop that first, or use --force"),
        _ => None,
    };
    let written = settled.as_ref().is_none_or(|settled| settled.written.is_ok());
    teardown::remove_endpoint(&record, server.as_ref(), settled)?;
    let written =
        written && !entry.folder.shared().is_ok_and(|shared| shared.flush_failed.load(Relaxed));
    entry.remove();
    // The store may be gone, or in other hands by now.
    let store = Store::claim(&record.location.device, record.properties.policy.read_only).ok();
    let flushed =
        store.filter(|store| store.id == record.store).is_none_or(|store| store.flush().is_ok());
    match written && flushed {
        true => Ok(None),
        false => Err(Exit::Invalid.because(super::keeper::UNFLUSHED)),
    }
}
