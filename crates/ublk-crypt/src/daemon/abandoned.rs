//! Volumes whose keeper has died.

use std::fs::File;
use std::path::Path;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use super::container::Host;
use super::directory::VolumeLock;
use super::error::{Error, Reply, Result};
use super::lifecycle::Phase;
use super::name::Name;
use super::record::Record;
use super::{registry, server};
use crate::frontend::{self, Presence, Usage, WrittenBack};
use crate::sys::file::FileId;
use crate::sys::process::Process;
use crate::sys::retry_for;
use crate::volume::{Shared, Store};

/// Refuses a store whose volume, other than `except`, has lost its processes and so its claim. The
/// requests that it had in flight would be replayed over whatever was written meanwhile.
pub fn check_not_abandoned(device: &Path, except: Option<&Name>) -> Result<()> {
    let store = FileId::at(device);
    // With no runtime directory there is no such volume.
    for volume in registry::each().unwrap_or_default() {
        let volume = match volume {
            Err(error @ Error::UnreadableRecord { store: on, .. })
                if on.is_some() && on == store =>
            {
                return Err(error);
            }
            Err(_) => continue,
            Ok(volume) => volume,
        };
        if Some(volume.name()) != except
            && Some(volume.store()) == store
            && !volume.keeper_alive
            && is_awaited(&volume.record)?
        {
            return Err(Error::StoreAbandoned(volume.name().clone()));
        }
    }
    Ok(())
}

/// Whether clients may be waiting for the volume to come back.
pub(super) fn is_awaited(record: &Record) -> Result<bool> {
    let had_clients = record.phase != Phase::Opening || record.endpoint.clients_outlive_keeper();
    Ok(had_clients
        && record.phase != Phase::Closing
        && record.endpoint.presence()? == Presence::Present)
}

/// Leaves the container, and takes the runtime directory along. Returns a copy of this program.
pub(super) fn move_to(host: &Host) -> Result<File> {
    let root = registry::chosen_root().map(|root| {
        std::fs::create_dir_all(&root)?;
        host.path_to(&root)
    });
    let root = root.transpose()?;
    let program = host.enter()?;
    root.map(|root| registry::RELOCATED.set(root.to_path_buf()));
    Ok(program)
}

/// Cuts off the clients and ends any server, however long the store takes.
pub(super) fn tear_down(record: &Record, server: Option<&Process>) -> Result<()> {
    record.endpoint.disconnect(&record.name)?;
    if let Some(server) = server {
        server::stop(server);
        server.ends_within(None);
    }
    Ok(record.endpoint.remove(&record.name, false)?)
}

/// Clears away what a keeper left of a volume that nobody waits for.
pub(super) fn clear_remains(lock: &VolumeLock, name: &Name) -> Result<()> {
    match registry::find(name)? {
        Some(remains) if is_awaited(&remains.record)? => Err(Error::NameTaken(name.clone())),
        Some(remains) => tear_down(&remains.record, lock.running_server(&remains.record)?.as_ref()),
        None => Ok(()),
    }
}

/// With no keeper to give up in time, a stalled store must be found before anything waits on it.
fn is_stalled(shared: &Shared) -> bool {
    let before: Vec<_> = shared.progress().collect();
    let moved = || {
        let mut lanes = shared.progress().zip(&before);
        lanes.all(|(now, then)| then.in_flight == 0 || now.finished > then.finished).then_some(())
    };
    retry_for(Duration::from_secs(10), moved).is_none()
}

/// `None` if the server dies first. No keeper would replace it, so the wait would never end.
fn write_back(
    record: &Record,
    usage: Usage,
    server: Option<&Process>,
) -> Option<Result<WrittenBack>> {
    let (endpoint, (sender, outcome)) = (record.endpoint.clone(), mpsc::channel());
    if let Err(error) =
        thread::Builder::new().spawn(move || sender.send(endpoint.write_back(usage)))
    {
        return Some(Err(error.into()));
    }
    loop {
        match outcome.recv_timeout(Duration::from_millis(100)) {
            Ok(outcome) => return Some(outcome.map_err(Into::into)),
            Err(_) if server.is_some_and(Process::has_ended) => return None,
            Err(_) => {}
        }
    }
}

pub(super) fn close(name: &Name, force: bool) -> Reply {
    // A container that cannot leave may still be able to do all of this.
    Host::around_container().map(|host| move_to(&host));
    let lock = registry::lock(name)?;
    let Some(volume) = registry::find(name)? else {
        lock.remove();
        return Ok(None);
    };
    let (record, shared) = (&volume.record, volume.shared().ok());
    let server = lock.running_server(record)?;
    if server.is_some() && force && shared.as_ref().is_some_and(is_stalled) {
        return Err(Error::Stalled);
    }
    if server.is_some() && !force && !record.endpoint.clients_outlive_keeper() {
        // Such a server stays only for as long as it has a client.
        let how = "it has a client; stop that first, or use --force";
        return Err(frontend::Error::InUse(how.into()).into());
    }
    server.iter().for_each(server::unpause);
    let usage = Usage { force, wait_briefly: true, serving: server.is_some(), connection: None };
    let written_back = match write_back(record, usage, server.as_ref()) {
        None if !force => return Err(Error::NoServer),
        outcome => outcome.transpose()?,
    };
    let lost = written_back.as_ref().is_none_or(|it| it.failed);
    record.endpoint.disconnect(name)?;
    drop(written_back);
    tear_down(record, server.as_ref())?;
    let flushed = match record.properties.policy.read_only {
        true => Ok(Ok(())),
        false => Store::flush_unclaimed(&record.location.device, record.store),
    };
    lock.remove();
    match flushed {
        Ok(Ok(())) if !lost && !shared.is_some_and(|it| it.flush_failed.load(Relaxed)) => Ok(None),
        Ok(_) => Err(Error::Unflushed),
        Err(error) => Err(Error::FlushImpossible(error.to_string())),
    }
}
