//! What the keeper does for each command.

use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixListener;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use super::{Keeper, UNFLUSHED};
use crate::daemon::channel::Channel;
use crate::daemon::messages::{Handoff, Reply, Request};
use crate::daemon::{Phase, Tuning, launch, teardown};
use crate::failure::{Context, Exit, Result};
use crate::frontend::ublk::DiskState;
use crate::luks::VolumeKey;
use crate::sys::Fd;
use crate::sys::file::path_of;
use crate::volume::{Kind, Totals};

const REQUEST_PATIENCE: Duration = Duration::from_secs(5);

impl Keeper {
    /// Returns the requester if it closed the volume. It is answered once all is let go.
    pub(super) fn answer_request(&mut self, control: &UnixListener) -> Option<Channel> {
        let channel = Channel::from(OwnedFd::from(control.accept().ok()?.0));
        let reply = self.obey(&channel);
        if self.outcome.is_some() {
            return Some(channel);
        }
        self.save();
        // The requester may have been interrupted.
        let _ = channel.send(&reply);
        None
    }

    fn obey(&mut self, channel: &Channel) -> Reply {
        channel.set_patience(Some(REQUEST_PATIENCE))?;
        let request = channel.receive()?;
        if !matches!(request, Request::Close { .. }) {
            self.condition()?;
        }
        match request {
            Request::Close { force } => self.close(force).map(|()| None),
            Request::Refresh { tuning, program } => self.refresh(tuning, &program, channel),
            Request::Resize => self.resize(),
            Request::Suspend => self.suspend(),
            Request::Resume { fingerprint, checksum } => {
                let key = VolumeKey::received(channel.receive_key()?, &fingerprint, checksum)?;
                self.resume(&fingerprint, key)
            }
        }
    }

    /// On success the volume is gone, and `self.outcome` says whether all its data was saved.
    pub(super) fn close(&mut self, force: bool) -> Result<()> {
        let name = self.record.name.clone();
        let busy = |why: &str| Err(Exit::Busy.because(format_args!("{name} {why}")));
        let failed = |kind| Totals::of(&self.shared.threads, kind).errors > 0;
        let reported = failed(Kind::Write) || failed(Kind::Flush);
        let has_client = !force && self.has_client();
        let settled = match self.record.disk() {
            None if has_client => {
                return busy("is in use by a client; stop that first, or use --force");
            }
            Some(disk) if disk.state()? == DiskState::Started => match self.server {
                Some(_) => {
                    Some(self.while_supervising(|| teardown::settle(disk, force))?.context(&name)?)
                }
                None if force => None,
                None => {
                    return busy(
                        "is suspended, and may hold unwritten data; resume it first, or use --force",
                    );
                }
            },
            _ => None,
        };
        if self.outcome.is_some() {
            return Ok(());
        }
        let written = settled.as_ref().is_none_or(|settled| settled.written.is_ok());
        self.listener = None;
        teardown::remove_endpoint(
            &self.record,
            self.server.as_ref().map(|server| &server.process),
            settled,
        )?;
        (self.server, self.connection, self.wired) = (None, None, Default::default());
        let flushed =
            self.store.flush().is_ok() && written && !self.shared.flush_failed.load(Relaxed);
        self.entry.remove();
        self.outcome = Some(match flushed {
            true => Ok(None),
            // Clients have had errors already, so this is no news and not the closing's fault.
            false if reported || self.record.phase == Phase::Failed => Ok(Some(UNFLUSHED.into())),
            false => Err(Exit::Invalid.because(UNFLUSHED)),
        });
        Ok(())
    }

    /// Returns only if it fails. The new keeper answers, after it has replaced the server.
    fn refresh(&mut self, tuning: Tuning, program: &Fd, requester: &Channel) -> Reply {
        let fixed = match self.record.disk() {
            Some(disk) => vec![
                ("--queues", tuning.queues, disk.shape.queues),
                ("--queue-depth", tuning.depth, disk.shape.depth),
            ],
            None if self.connection.is_some() => {
                vec![("--queues", tuning.queues, self.device().queues)]
            }
            None => Vec::new(),
        };
        if let Some((option, _, now)) =
            fixed.iter().find(|(_, wanted, now)| wanted.is_some_and(|wanted| wanted != *now))
        {
            return Err(Exit::Invalid.because(format_args!(
                "{option} cannot change from {now} while the disk is attached; close the volume and open it again"
            )));
        }
        let handoff = Handoff {
            record: crate::daemon::Record {
                tuning: tuning.over(self.record.tuning.clone()),
                ..self.record.clone()
            },
            entry: self.entry.clone(),
            store: self.store.clone(),
            guard: self.guard.clone(),
            listener: self.listener.as_ref().map(UnixListener::try_clone).transpose()?.map(Fd::new),
            connection: self.connection.clone(),
            requester: Some(Fd::new(requester.as_fd().try_clone_to_owned()?)),
            terminating: self.terminating,
            key_checksum: self.key.as_ref().map(VolumeKey::checksum),
        };
        // VolumeInfo out now, because a server that cannot start would fail the volume.
        let wanted = handoff.record.tuning.cpus()?;
        let usable = |cpu| crate::sys::cpus::Cpus([cpu].into()).pin_this_thread().is_ok();
        if let Some(cpu) =
            std::thread::spawn(move || wanted.0.into_iter().find(|&cpu| !usable(cpu)))
                .join()
                .unwrap_or(None)
        {
            return Err(Exit::Invalid.because(format_args!(
                "the volume's control group may not use CPU {cpu}; change --cpus"
            )));
        }
        Err(launch::become_keeper(&path_of(&**program), &handoff, &mut self.key))
    }

    fn resize(&mut self) -> Reply {
        let old = self.record.properties.size;
        let size = self
            .record
            .geometry
            .size_in(self.store.size()?)
            .context(self.record.location.device.display())?;
        let size = size - size % u64::from(self.record.properties.logical_block_size);
        if size < old || self.shared.size() < old {
            return Err(Exit::Invalid
                .because("the backing store has shrunk, and a volume can only grow; close it"));
        }
        if size == old {
            return Ok(Some("the size is unchanged; grow the backing store first".into()));
        }
        // Requests past the old end may come as soon as anyone is told.
        self.shared.size.store(size, Relaxed);
        if let Some(disk) = self.record.disk()
            && !disk.resize(size)?
        {
            self.shared.size.store(old, Relaxed);
            return Ok(Some("this kernel cannot resize a live ublk device; the new size will show after `close` and `open`".into()));
        }
        self.record.properties.size = size;
        let told = self.connection.as_ref().is_none_or(|connection| connection.announce_resize());
        Ok((!told).then(|| {
            "this client cannot be told; the new size will show when it next connects".into()
        }))
    }

    fn suspend(&mut self) -> Reply {
        if self.record.phase == Phase::Suspended {
            return Err(
                Exit::Invalid.because(format_args!("{} is suspended already", self.record.name))
            );
        }
        self.key = None;
        self.record.phase = Phase::Suspended;
        self.stop_server();
        let flushed = self.store.flush().context(
            "the volume is suspended, but its last writes did not reach the backing store",
        );
        self.shared.flush_failed.fetch_or(flushed.is_err(), Relaxed);
        flushed.map(|()| None)
    }

    fn resume(&mut self, fingerprint: &[u8], key: VolumeKey) -> Reply {
        if fingerprint != self.record.fingerprint {
            return Err(Exit::WrongDevice
                .because(format_args!("{} is another volume now; try again", self.record.name)));
        }
        if self.record.phase != Phase::Suspended {
            return Err(
                Exit::Invalid.because(format_args!("{} is not suspended", self.record.name))
            );
        }
        (self.key, self.record.phase, self.strikes) = (Some(key), Phase::Active, 0);
        self.replace_server();
        self.condition()
    }
}
