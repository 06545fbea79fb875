//! From the handoff to the event loop.

use std::fs::File;
use std::io;
use std::os::unix::net::UnixListener;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use nix::sys::eventfd::{EfdFlags, EventFd};
use nix::sys::signal::Signal;

use super::control::{Control, Payload};
use super::event_loop::{Keeper, Resources};
use super::open_volume::OpenVolume;
use super::servers::{ServerProcess, Servers};
use super::tasks::Tasks;
use super::watch::Watch;
use crate::daemon::channel::Channel;
use crate::daemon::directory::{CONTROL_SOCKET, KEEPER};
use crate::daemon::error::{RemoteError, Result};
use crate::daemon::lifecycle::{Initial, Origin, Phase};
use crate::daemon::log::log;
use crate::daemon::messages::{Answer, Handoff};
use crate::daemon::{abandoned, container, sandbox};
use crate::error::IoContext;
use crate::luks::VolumeKey;
use crate::secret::Secret;
use crate::sys::process::catch_signals;
use crate::sys::{Fd, retry_for};
use crate::volume::header;

pub fn main() -> Result<()> {
    sandbox::lift_descriptor_limit()?;
    nix::sys::prctl::set_name(c"ublk-crypt")?;
    catch_signals(&[Signal::SIGXFSZ])?;
    let signals = catch_signals(&[Signal::SIGTERM, Signal::SIGINT, Signal::SIGHUP])?;
    let input = Channel::inherited()?;
    let mut handoff: Handoff = input.receive_upgraded(Handoff::upgrade)?;
    let key = checked_key(&handoff, input.receive_key()?);
    drop(input);
    let requester =
        handoff.requester.take().map(|socket| socket.duplicate::<Channel>()).transpose()?;
    let origin = match (&handoff.refresh, handoff.record.phase) {
        (Some(_), _) => Origin::Refresh,
        (None, Phase::Opening) => Origin::Open,
        (None, _) => Origin::Reopen,
    };
    if requester.is_some() && origin != Origin::Refresh {
        nix::unistd::setsid()?;
        nix::unistd::dup2_stderr(File::options().write(true).open("/dev/null")?)?;
    }

    let mut resources = match origin {
        // There is no going back to the last keeper, and its server serves meanwhile.
        Origin::Refresh => until_it_works(|| acquire(&handoff, origin)),
        Origin::Open | Origin::Reopen => match acquire(&handoff, origin) {
            Ok(resources) => resources,
            Err(error) => {
                give_up(handoff, origin);
                requester.map(|it| it.send(&Answer::<()>::Err(RemoteError::from(&error))));
                return Err(error);
            }
        },
    };
    let serving = resources.servers.current().is_some();
    let mut clients = std::mem::take(&mut handoff.clients).taken_over();
    if key.is_some() && !serving {
        clients.server_exited(false);
    }
    let initial = Initial {
        origin,
        client: requester.map_or(Keeper::FOREGROUND, |it| resources.control.add(it, Payload::None)),
        has_key: key.is_some(),
        serving,
        deferred_close: handoff.deferred_close,
        recoverable: handoff.record.endpoint.has_recovery(),
    };
    let earlier_tuning = handoff.refresh.take().and_then(|predecessor| predecessor.tuning);
    drop(handoff);
    Keeper::new(resources, signals, clients, key, earlier_tuning).run(initial)
}

fn checked_key(handoff: &Handoff, bytes: Secret) -> Option<VolumeKey> {
    let record = &handoff.record;
    match handoff.key_checksum {
        Some(checksum) => VolumeKey::received(bytes, &record.fingerprint, checksum).ok(),
        None if bytes.is_empty() => None,
        // The first release sends no checksum, and its key may have been wiped.
        None => header::describe(record.location.header_path())
            .ok()
            .filter(|header| {
                header.digest.as_ref().is_some_and(|it| it.value == record.fingerprint)
            })
            .and_then(|header| header.check_volume_key(bytes).ok()),
    }
}

fn until_it_works<T>(mut attempt: impl FnMut() -> Result<T>) -> T {
    let mut logged = false;
    let attempt = || match attempt() {
        Err(error) if !std::mem::replace(&mut logged, true) => {
            log(format_args!("the new keeper waits: {error}"));
            None
        }
        outcome => outcome.ok(),
    };
    retry_for(Duration::MAX, attempt).expect("there is no limit")
}

/// All that can fail before the loop runs. It may be tried again.
fn acquire(handoff: &Handoff, origin: Origin) -> Result<Resources> {
    let Handoff { record, lock, store, guard, refresh, .. } = handoff;
    if handoff.leave_control_groups {
        container::leave_control_groups(std::process::id())?;
    }
    sandbox::prepare_keeper(record.endpoint.serves_kernel())?;
    // Until a new volume has all its memory, the way out of a shortage is to kill it.
    if origin != Origin::Open {
        sandbox::protect_from_oom_killer();
    }
    KEEPER.try_take_as_process(&lock.file)?;
    let predecessor = refresh.as_ref();
    let channel =
        predecessor.and_then(|it| it.server_channel.as_ref()).map(Fd::duplicate).transpose()?;
    let server = lock.running_server(record)?.map(|process| ServerProcess { process, channel });
    let listener = match predecessor.and_then(|it| it.control.as_ref()) {
        Some(control) => control.duplicate::<UnixListener>()?,
        None => lock.directory.listen(CONTROL_SOCKET).doing("cannot make the control socket")?,
    };
    let monitor = match predecessor.and_then(|it| it.monitor.clone()) {
        Some(monitor) => monitor,
        None => Fd::new(EventFd::from_flags(EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK)?),
    };
    let shared = Arc::new(lock.directory.shared()?);
    shared.recovery_begun.fetch_or(record.recovering, Relaxed);
    let mut volume = OpenVolume {
        record: record.clone(),
        lock: lock.clone(),
        store: store.clone(),
        guard: guard.clone(),
        shared,
        foreign_writes: Arc::default(),
        pinned: None,
    };
    volume.record.keeper_pid = None;
    volume.record.set_tuning(record.tuning.clone());
    let watch = Watch::new(&volume)
        .map_err(io::Error::from)
        .doing("cannot watch the header; raise the sysctl fs.inotify.max_user_instances")?;
    Ok(Resources {
        volume,
        control: Control::new(listener),
        servers: Servers::new(server),
        tasks: Tasks::new()?,
        watch,
        monitor,
    })
}

/// A volume that was open before stays on record, for another `open` to take over.
fn give_up(mut handoff: Handoff, origin: Origin) {
    if origin == Origin::Open {
        handoff.clients.close();
        abandoned::tear_down(&handoff.record, None).unwrap_or_else(log);
        handoff.lock.remove();
    }
}
