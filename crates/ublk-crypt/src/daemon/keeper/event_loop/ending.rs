//! How a keeper ends: by becoming its successor, or with its volume.

use std::os::fd::AsFd;
use std::sync::atomic::Ordering::Relaxed;

use super::{Keeper, Resources};
use crate::daemon::error::{Error, Result};
use crate::daemon::keeper::control::Payload;
use crate::daemon::keeper::open_volume::OpenVolume;
use crate::daemon::launch;
use crate::daemon::lifecycle::ClientId;
use crate::daemon::messages::{Handoff, Predecessor, answer};
use crate::sys::Fd;

impl Keeper {
    pub(super) fn exec(
        &mut self,
        client: ClientId,
        volume: OpenVolume,
    ) -> Result<std::convert::Infallible> {
        let Resources { control, servers, monitor, .. } = &mut self.held;
        let OpenVolume { mut record, lock, store, guard, .. } = volume;
        // What the server has yet to confirm cannot be handed over.
        if self.clients.await_server() {
            return Err(if servers.current().is_some() {
                Error::TryAgain
            } else {
                Error::NoServer
            });
        }
        let (Payload::Program(wanted, program), Some(requester)) =
            (control.take_payload(client), control.channel(client))
        else {
            return Err(Error::TryAgain);
        };
        record.endpoint.check_change(&wanted, &record.tuning, &self.clients)?;
        let copy = |descriptor: &dyn AsFd| descriptor.as_fd().try_clone_to_owned().map(Fd::new);
        let server_channel = servers.current().and_then(|server| server.channel.as_ref());
        let refresh = Some(Predecessor {
            tuning: Some(record.tuning.clone()),
            control: Some(copy(&control.listener)?),
            server_channel: server_channel.map(|channel| copy(channel)).transpose()?,
            monitor: Some(monitor.clone()),
        });
        record.tuning = wanted.over(record.tuning);
        let handoff = Handoff {
            deferred_close: record.deferred_close,
            record,
            lock,
            store,
            guard,
            clients: self.clients.clone(),
            requester: Some(copy(requester)?),
            key_checksum: None,
            leave_control_groups: false,
            refresh,
        };
        Err(launch::become_keeper(&program, handoff, &mut self.key))
    }

    pub(super) fn exit(
        mut self,
        client: Option<ClientId>,
        error: Option<Error>,
        withdrawn: bool,
    ) -> Result<()> {
        let requester = client.and_then(|client| self.held.control.remove(client));
        let OpenVolume { record, lock, shared, .. } = self.held.volume.clone();
        let had_errors = self.had_errors == Some(true);
        // The store must be free before anyone hears that it is.
        drop(self);
        // Whoever stopped the disk waits for the record to go before deleting it.
        if withdrawn {
            lock.remove();
        }
        let removed = record.endpoint.remove(&record.name, withdrawn).map_err(Error::from);
        lock.remove();
        let reply = match (error, shared.flush_failed.load(Relaxed)) {
            (Some(error), _) => Err(error),
            (None, true) if had_errors => Ok(Some(Error::Unflushed.to_string())),
            (None, true) => Err(Error::Unflushed),
            (None, false) => removed.map(|()| None),
        };
        let reply = answer(reply);
        match (requester, &reply) {
            (Some(requester), _) => drop(requester.send(&reply)),
            (None, Err(error)) if client.is_none() => {
                crate::daemon::log::log(format_args!("{}: {error}", record.name))
            }
            (None, _) => {}
        }
        Ok(reply.map(drop)?)
    }
}
