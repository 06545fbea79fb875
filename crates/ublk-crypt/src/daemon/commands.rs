//! Commands for an open volume. Each waits its turn, and may return a note for the user.

use std::fs::File;
use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Duration;

use nix::sys::signal::Signal;
use serde::de::DeserializeOwned;

use super::channel::Channel;
use super::container::Host;
use super::directory::CONTROL_SOCKET;
use super::error::{Error, Reply, Result};
use super::launch::THIS_PROGRAM;
use super::lifecycle::Phase;
use super::messages::{Answer, Request};
use super::name::Name;
use super::volume_info::VolumeInfo;
use super::{abandoned, registry, systemd};
use crate::error::IoContext;
use crate::frontend::Tuning;
use crate::luks::{Header, VolumeKey};
use crate::sys::file::path_of;
use crate::sys::process::{Process, catch_signals};
use crate::sys::{Fd, first_ready, retry_for};
use crate::volume::header;

/// One attempt. [`Error::TryAgain`] means that the command was not carried out.
fn ask_once<T: DeserializeOwned>(
    volume: &VolumeInfo,
    request: &Request,
    key: Option<&[u8]>,
) -> Result<T> {
    use std::io::ErrorKind::{BrokenPipe, ConnectionRefused, ConnectionReset, NotFound};
    if !volume.keeper_alive {
        return Err(Error::NoKeeper(volume.name().clone()));
    }
    let send = || {
        let channel = Channel::from(OwnedFd::from(volume.directory.connect(CONTROL_SOCKET)?));
        let channel = channel.speaking(volume.version);
        channel.send(request)?;
        key.map(|key| channel.send_key(key)).transpose().map(|_| channel)
    };
    match send().and_then(|channel| channel.receive::<Answer<T>>()) {
        Ok(Err(refusal)) if refusal.try_again => Err(Error::TryAgain),
        Ok(answer) => Ok(answer?),
        // The keeper does not listen yet, or has gone without reading the command.
        Err(error)
            if matches!(
                error.kind(),
                NotFound | ConnectionRefused | BrokenPipe | ConnectionReset
            ) =>
        {
            Err(Error::TryAgain)
        }
        Err(error) => Ok(Err(error).doing("the keeper did not answer; see `ublk-crypt status`")?),
    }
}

fn until_carried_out<T>(mut attempt: impl FnMut() -> Result<T>) -> Result<T> {
    retry_for(Duration::MAX, || Some(attempt()).filter(|it| !matches!(it, Err(Error::TryAgain))))
        .expect("there is no limit")
}

fn ask<T: DeserializeOwned>(name: &Name, request: &Request, key: Option<&[u8]>) -> Result<T> {
    until_carried_out(|| ask_once(&registry::get(name)?, request, key))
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
    let program = match Host::around_container() {
        Some(host) if !is_beside_us(&registry::get(name)?) => runnable_on(&host)?,
        _ => File::open(THIS_PROGRAM)?,
    };
    let volume = registry::get(name)?;
    volume.record.endpoint.check_servable()?;
    if volume.version == 1 && volume.record.phase != Phase::Suspended {
        // That version's keeper hands over a key that can be checked only against the header.
        header_of(&volume, volume.location().header_path())?;
    }
    ask(name, &Request::Refresh { tuning, program: Fd::new(program) }, None)
}

/// Whether the keeper is in our own mount namespace.
fn is_beside_us(volume: &VolumeInfo) -> bool {
    let namespace = |pid| std::fs::read_link(format!("/proc/{pid}/ns/mnt")).ok();
    let theirs = volume.keeper().and_then(|keeper| namespace(keeper.pid));
    theirs.is_none_or(|theirs| Some(theirs) == namespace(std::process::id()))
}

/// A keeper that became a program which the host's libraries cannot run would be lost.
fn runnable_on(host: &Host) -> Result<File> {
    let program = abandoned::move_to(host)?;
    let mut trial = Command::new(path_of(&program));
    let output = trial.arg("--version").stdin(Stdio::null()).output();
    match output.doing("the host cannot run this program")? {
        output if output.status.success() => Ok(program),
        output => {
            let how = format!("ended ({})", String::from_utf8_lossy(&output.stderr).trim());
            Err(Error::DiedStarting { process: "new program", how })
        }
    }
}

fn header_of(volume: &VolumeInfo, path: &Path) -> Result<Header> {
    let header = header::read(path)?;
    match header.check_supported()?.value == volume.record.fingerprint {
        true => Ok(header),
        false => Err(Error::WrongHeader { path: path.into(), name: volume.name().clone() }),
    }
}

pub fn resume<E: From<Error>>(
    name: &Name,
    header: Option<&Path>,
    unlock: impl FnOnce(&Header) -> Result<VolumeKey, E>,
) -> Result<Option<String>, E> {
    let volume = registry::get(name)?;
    let store: Option<Fd> = match volume.version {
        1 if volume.record.phase != Phase::Suspended => return Err(Error::NotSuspended.into()),
        1 => None,
        _ => Some(ask(name, &Request::PrepareResume, None)?),
    };
    // The store's name may have changed, or may be another file's by now.
    let open = store.as_ref().map(|store| path_of(&**store));
    let detached = header.or(volume.location().header.as_deref());
    let header =
        header_of(&volume, detached.or(open.as_deref()).unwrap_or(&volume.location().device))?;
    drop(store);
    let key = unlock(&header)?;
    let request =
        Request::Resume { fingerprint: volume.record.fingerprint, checksum: key.checksum() };
    Ok(ask(name, &request, Some(&key))?)
}

/// Returns once the data is flushed, the store is free and the processes have ended.
pub fn close(name: &Name, force: bool) -> Reply {
    close_by(name, &Request::Close { force }, force)
}

/// Closes the volume now if it is unused, and otherwise as soon as it is.
pub fn close_when_unused(name: &Name) -> Reply {
    close_by(name, &Request::CloseWhenUnused, false)
}

/// Stands in for the keeper of a volume that is open already, as a unit's main process: passes on
/// the request to stop, and returns when the keeper has ended.
pub fn follow(keeper: &Process) -> Result<()> {
    let signals = catch_signals(&[Signal::SIGTERM, Signal::SIGINT, Signal::SIGHUP])?;
    systemd::notify_ready();
    while first_ready(&[Some(keeper.as_fd()), Some(signals.as_fd())], None)? != Some(0) {
        signals.read_signal()?;
        keeper.signal(Signal::SIGTERM);
    }
    Ok(())
}

pub fn cancel_deferred_close(name: &Name) -> Reply {
    ask(name, &Request::CancelDeferredClose, None)
}

fn close_by(name: &Name, request: &Request, force: bool) -> Reply {
    let first = registry::get(name)?;
    let is_same = |volume: &VolumeInfo| volume.store() == first.store();
    until_carried_out(|| {
        // Someone else may have closed it meanwhile.
        let Some(volume) = registry::find(name)?.filter(is_same) else { return Ok(None) };
        if !volume.keeper_alive {
            return match abandoned::close(name, force) {
                Err(Error::NameTaken(_)) => Err(Error::TryAgain),
                reply => reply,
            };
        }
        let keeper = volume.keeper();
        let reply = ask_once(&volume, request, None);
        let successor = registry::find(name)?.map(|now| now.keeper().map(|keeper| keeper.pid));
        if let Some(keeper) = keeper
            .filter(|keeper| successor.is_none_or(|pid| pid.is_some_and(|pid| pid != keeper.pid)))
        {
            keeper.ends_within(Some(Duration::from_secs(5)));
        }
        match reply {
            // The keeper has died, and closing does not need one.
            Err(Error::Io(error)) if error.kind() == std::io::ErrorKind::UnexpectedEof => {
                Err(Error::TryAgain)
            }
            reply => reply,
        }
    })
}
