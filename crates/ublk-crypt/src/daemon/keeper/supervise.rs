//! Starting servers, and what happens when one dies.

use std::os::fd::AsFd;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};
use std::{io, thread};

use nix::sys::signal::Signal;
use nix::sys::wait::WaitStatus;

use super::Keeper;
use crate::daemon::channel::Channel;
use crate::daemon::messages::{Order, Placement, Report, Role, Setup};
use crate::daemon::{Endpoint, Phase, launch, publish, teardown};
use crate::failure::{Context, Exit, Result};
use crate::frontend::ublk::DiskState;
use crate::frontend::vhost_user;
use crate::sys::cpus::Cpus;
use crate::sys::file::check_writeback;
use crate::sys::first_ready;
use crate::sys::process::Process;
use crate::volume::MAX_THREADS;

const MAX_STRIKES: u32 = 8;
/// A server that lasts this long clears the strikes.
const HEALTHY_AGE: Duration = Duration::from_secs(5);
/// Longer than the fence, which a new server may be waiting at.
const ANSWER_PATIENCE: Duration = Duration::from_secs(150);
const DEFAULT_POLL_MICROS: u32 = 50;

pub(super) struct Server {
    pub process: Process,
    channel: Channel,
    born: Instant,
    requests_before: u64,
}

impl Server {
    /// The outer error means that the server is dead or stuck.
    pub fn order(&self, order: &Order) -> io::Result<Report> {
        self.channel.send(order)?;
        self.channel.receive()
    }
}

impl Keeper {
    fn assign(&self) -> Result<(Role, Vec<Placement>)> {
        let tuning = &self.record.tuning;
        let allowed = tuning.cpus()?;
        if let Some(disk) = self.record.disk() {
            let online = Cpus::of_system("online");
            let place = |queue| {
                let submitters = disk.cpus_of(queue)?.narrowed_to(&online);
                let cpus = allowed.narrowed_to(&submitters);
                // Such a thread has work only when others have run on its one CPU to submit it,
                // so it cannot starve them.
                let realtime =
                    tuning.realtime != Some(false) && cpus == submitters && cpus.0.len() == 1;
                Ok(Placement { cpus, realtime })
            };
            return Ok((
                Role::Ublk(disk),
                (0..disk.shape.queues).map(place).collect::<Result<_>>()?,
            ));
        }
        let most =
            if tuning.cpus.is_some() { MAX_THREADS } else { vhost_user::DEFAULT_MOST_THREADS };
        // Nothing says where a VM's threads run, so ours are pinned only on request.
        let place = |&cpu| Placement {
            cpus: tuning.cpus.as_ref().map_or(allowed.clone(), |_| Cpus([cpu].into())),
            realtime: false,
        };
        let role = Role::VhostUser {
            depth: tuning.depth.unwrap_or(vhost_user::DEFAULT_DEPTH),
            poll_micros: tuning.poll_micros.unwrap_or(DEFAULT_POLL_MICROS),
            serial: self.record.name.to_string(),
        };
        Ok((
            role,
            allowed.0.iter().take(most.min(self.device().queues.into())).map(place).collect(),
        ))
    }

    /// After an error, `self.server` may be a half-started server.
    pub(super) fn start_server(&mut self) -> Result<()> {
        let key = self.key.as_ref().ok_or_else(|| Exit::Invalid.because("there is no key"))?;
        let (role, placements) = self.assign()?;
        self.record.engine = self.record.tuning.engine()?.name().to_owned();
        let setup = Setup {
            store: self.store.clone(),
            guard: self.guard.clone(),
            alive_token: self.entry.server_token()?,
            counters: self.entry.counters_file()?,
            geometry: self.record.geometry,
            policy: self.record.properties.policy,
            access: self.record.access,
            engine: self.record.engine.clone(),
            threads: placements.clone(),
            role,
            fingerprint: self.record.fingerprint.clone(),
            key_checksum: key.checksum(),
        };
        let requests_before = self.shared.requests();
        let (process, channel) =
            launch::server(&self.record.name).context("cannot start the server")?;
        let server =
            self.server.insert(Server { process, channel, born: Instant::now(), requests_before });
        let prepare = |channel: &Channel| {
            channel.set_patience(Some(ANSWER_PATIENCE))?;
            channel.send(&setup)?;
            channel.send_key(key)?;
            channel.receive::<Report>()
        };
        const DIED: &str = "the server died while starting";
        let threads = prepare(&server.channel).context(DIED)??;
        drop(setup);
        // The last server may have died between seeing a writeback error and recording it.
        self.shared.flush_failed.fetch_or(check_writeback(self.store.file()).is_err(), Relaxed);

        match (self.record.disk(), self.record.phase) {
            (Some(disk), Phase::Opening) => {
                server.order(&Order::Start).context(DIED)??;
                disk.start(&server.process)?;
            }
            // All that is slow is done, which keeps the dangerous window short.
            (Some(disk), _) => {
                self.record.recovering = true;
                // For a later keeper. A full runtime directory must not cost the user the disk.
                let _ = self.entry.save(&self.record);
                disk.begin_recovery()?;
                server.order(&Order::Start).context(DIED)??;
                disk.end_recovery(&server.process)?;
                self.record.recovering = false;
            }
            (None, _) => {
                server.order(&Order::Start).context(DIED)??;
                if let Err(refusal) =
                    server.order(&Order::Rewire(self.wired.clone())).context(DIED)?
                {
                    self.wired = Default::default();
                    server.order(&Order::Rewire(Default::default())).context(DIED)??;
                    self.hang_up(refusal);
                }
            }
        }
        self.record.server_pid = self.server.as_ref().map(|server| server.process.pid);
        if let Some(disk) = self.record.disk() {
            // Only `ublk list` misses it.
            let _ = publish::for_ublksrv(&self.record, &disk, &threads, &placements);
        }
        Ok(())
    }

    pub(super) fn stop_server(&mut self) {
        self.server.take().inspect(|server| teardown::end_server(&server.process));
        self.record.server_pid = None;
    }

    /// Also for a server that has stopped answering.
    pub(super) fn server_ended(&mut self) {
        let Some(server) = self.server.take() else { return };
        server.process.signal(Signal::SIGKILL);
        server.process.ends_within(ANSWER_PATIENCE);
        let status = server.process.reap();
        self.record.server_pid = None;
        if self.stopped_from_outside() {
            return;
        }
        // One that was killed in the middle of useful work is not at fault.
        let killed = matches!(status, Some(WaitStatus::Signaled(_, Signal::SIGKILL, _)));
        let innocent = server.born.elapsed() > HEALTHY_AGE
            || killed && self.shared.requests() > server.requests_before;
        self.strikes = if innocent { 0 } else { self.strikes + 1 };
        self.shared.restarts.fetch_add(1, Relaxed);
        self.save();
        self.replace_server();
        self.save();
        self.log(match status {
            Some(WaitStatus::Signaled(_, signal, _)) => format!("the server was ended by {signal}"),
            Some(WaitStatus::Exited(_, code)) => format!("the server exited with status {code}"),
            _ => "the server stopped answering".into(),
        });
    }

    /// Closes the volume if someone else has stopped its disk.
    fn stopped_from_outside(&mut self) -> bool {
        let stopped = self
            .record
            .disk()
            .is_some_and(|disk| disk.state().is_ok_and(|state| state != DiskState::Started));
        if stopped {
            self.log("the device was stopped from outside, so the volume is closed");
            self.stopped_disk = self.record.disk();
            self.record.endpoint = Endpoint::Withdrawn;
            if let Err(failure) = self.close(true) {
                self.outcome = Some(Err(failure));
            }
        }
        stopped
    }

    /// Ends with a server that is serving, or a volume that has failed or closed.
    pub(super) fn replace_server(&mut self) {
        if self.key.is_none() {
            // Requests wait for `resume`.
            return self.record.phase = Phase::Suspended;
        }
        loop {
            if self.record.recovering
                && self.record.disk().is_some_and(|disk| !disk.can_repeat_recovery())
            {
                return self
                    .give_up("a server died during recovery, which this kernel cannot try twice");
            }
            if self.strikes >= MAX_STRIKES {
                let reason = format!("its server died {MAX_STRIKES} times in a row");
                if self.record.disk().is_some() || self.record.phase == Phase::Failed {
                    return self.give_up(&reason);
                }
                // A VM would wait for ever, so one more server is started, only to refuse requests.
                self.fail(&reason);
                self.strikes = 0;
            }
            thread::sleep(Duration::from_millis(20) * self.strikes.saturating_sub(2));
            let Err(failure) = self.start_server() else { return };
            self.log(failure);
            self.server.as_ref().inspect(|server| server.process.signal(Signal::SIGKILL));
            self.stop_server();
            self.strikes += 1;
            if self.stopped_from_outside() {
                return;
            }
        }
    }

    /// From now on every request fails.
    pub(super) fn fail(&mut self, reason: &str) {
        self.shared.halted.store(true, Relaxed);
        if self.record.phase != Phase::Failed {
            (self.record.phase, self.record.trouble) = (Phase::Failed, Some(reason.to_owned()));
            self.save();
            self.log(format_args!("has failed: {reason}"));
        }
    }

    /// Fails the volume with no server to refuse its requests.
    pub(super) fn give_up(&mut self, reason: &str) {
        self.fail(reason);
        self.listener = None;
        self.hang_up(reason);
        if let Some(Err(failure)) = self.record.disk().map(|disk| disk.stop()) {
            self.log(failure);
        }
    }

    /// Runs `work`, which does I/O on our own disk and so may need the server to be replaced.
    pub(super) fn while_supervising<T: Send>(
        &mut self,
        work: impl FnOnce() -> T + Send,
    ) -> io::Result<T> {
        let (finished, running) = io::pipe()?;
        thread::scope(|scope| {
            let helper =
                thread::Builder::new().spawn_scoped(scope, move || (work(), drop(running)).0)?;
            loop {
                let server = self.server.as_ref().map(|server| server.process.as_fd());
                match first_ready(&[Some(finished.as_fd()), server], None)? {
                    Some(0) => {
                        return helper
                            .join()
                            .map_err(|_| io::Error::other("a helper thread panicked"));
                    }
                    _ => self.server_ended(),
                }
            }
        })
    }
}
