//! A ublk disk, as the daemon drives it.

use std::fs::File;
use std::io;
use std::path::PathBuf;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use super::control::despite_shortage;
use super::disk::{Disk, DiskState};
use super::worker::{self, WorkerConfig};
use super::{publish, users};
use crate::error::IoContext;
use crate::frontend::error::{Error, Result};
use crate::frontend::interface::*;
use crate::frontend::stack::Stack;
use crate::frontend::tuning::Tuning;
use crate::frontend::vhost_user::Clients;
use crate::queue::Queue;
use crate::sys::cpus::Cpus;
use crate::sys::file::sync_block_device;
use crate::sys::process::in_own_process;
use crate::sys::retry_for;
use crate::volume::State;

impl Frontend for Disk {
    fn kind(&self) -> &'static str {
        "ublk"
    }

    fn path(&self, name: &str) -> PathBuf {
        publish::path(name, self)
    }

    fn device_number(&self) -> Option<u32> {
        Some(self.id)
    }

    fn serves_kernel(&self) -> bool {
        true
    }

    fn effective(&self, tuning: &Tuning) -> Tuning {
        Tuning { queues: Some(self.shape.queues), depth: Some(self.shape.depth), ..tuning.clone() }
    }

    fn check_change(&self, wanted: &Tuning, _: &Tuning, _: &Clients) -> Result<()> {
        Error::unless_same("--queues", wanted.queues, self.shape.queues)?;
        Error::unless_same("--queue-depth", wanted.depth, self.shape.depth)
    }

    fn check_servable(&self) -> Result<()> {
        if self.user_copy { Ok(()) } else { Err(Error::EarlierDisk) }
    }

    fn has_recovery(&self) -> bool {
        !self.without_recovery
    }

    fn recovery_obstacle(&self, state: &State) -> Option<&'static str> {
        if self.without_recovery {
            return Some("its server died, and it was opened without recovery");
        }
        (state.recovery_begun.load(SeqCst) && !self.can_repeat_recovery())
            .then_some("a server died during recovery, which this kernel cannot try twice")
    }

    fn presence(&self) -> Result<Presence> {
        match self.state().doing("cannot query the ublk device")? {
            DiskState::Started => Ok(Presence::Present),
            DiskState::Stopped | DiskState::Gone => Ok(Presence::Absent),
        }
    }

    fn clients_outlive_keeper(&self) -> bool {
        true
    }

    fn place_workers(&self, tuning: &Tuning) -> Result<Vec<Placement>> {
        let (allowed, usable) = (tuning.cpus()?, Cpus::usable());
        let place = |queue| {
            let submitters = self.cpus_of(queue)?.narrowed_to(&usable);
            let cpus = allowed.narrowed_to(&submitters);
            // Such a thread has work only when others have run on its one CPU to submit it, so it
            // cannot starve them.
            let realtime =
                tuning.realtime != Some(false) && cpus == submitters && cpus.0.len() == 1;
            Ok(Placement { cpus, realtime })
        };
        match self.shape.queues {
            // Even on one CPU, a second thread keeps long requests from holding up short ones.
            1 => Ok(vec![place(0)?; tuning.workers()?.max(2)]),
            queues => (0..queues).map(place).collect(),
        }
    }

    fn attach(&self, server: &dyn Server, takeover: &Takeover<'_>) -> Result<()> {
        let (process, begun) = (server.process(), &takeover.state.recovery_begun);
        if takeover.first {
            publish::name(takeover.name, takeover.uuid, self)?;
            server.start()?;
            self.start(process)?;
        } else {
            if let Some(obstacle) = self.recovery_obstacle(takeover.state) {
                return Err(io::Error::other(obstacle).into());
            }
            self.begin_recovery(process, begun)?;
            server.start()?;
            self.end_recovery(process, begun)?;
        }
        // Only `ublk list` misses it.
        let _ = publish::for_ublksrv(self, takeover);
        Ok(())
    }

    fn finish_opening(&self) {
        self.tune_and_scan();
    }

    fn quiesce(&self) -> bool {
        self.stop_sending_requests()
    }

    fn stack(&self) -> Stack {
        Stack::on(&self.block_path())
    }

    fn resize(&self, size: u64) -> Result<()> {
        self.update_size(size)
    }

    fn is_in_use(&self) -> bool {
        users::is_in_use(&self.block_path())
    }

    /// Stopping a disk with recovery fails the writes that are still in its cache.
    fn write_back(&self, usage: Usage) -> Result<WrittenBack> {
        let state = despite_shortage(|| self.state()).doing("cannot query the ublk device")?;
        let path = self.block_path();
        let disk = match usage {
            _ if state != DiskState::Started => return Ok(WrittenBack::default()),
            Usage { serving: false, force: true, .. } => return Ok(WrittenBack::default()),
            Usage { serving: false, .. } => return Err(Error::NoServer),
            Usage { force: true, .. } => File::open(&path).doing(path.display())?,
            Usage { wait_briefly, .. } => users::claim_if_unused(&path, wait_briefly)?,
        };
        let failed = in_own_process(&disk, sync_block_device).is_err();
        Ok(WrittenBack { failed, _claim: Some(disk) })
    }

    fn disconnect(&self, name: &str) -> Result<()> {
        self.stop()?;
        publish::withdraw(name, self);
        Ok(())
    }

    fn remove(&self, name: &str, withdrawn: bool) -> Result<()> {
        publish::withdraw(name, self);
        // `ublk del` waits until our record of the disk is gone, and reports a failure if the disk
        // is gone too. So whoever stopped it gets a moment to delete it.
        if withdrawn {
            retry_for(Duration::from_secs(1), || {
                (self.state() == Ok(DiskState::Gone)).then_some(())
            });
        }
        Ok(self.delete()?)
    }

    fn depth(&self, _: &Tuning) -> u16 {
        self.shape.depth
    }

    fn open_device(&self) -> io::Result<Option<File>> {
        self.open_for_serving().map(Some)
    }

    fn serve<'v>(&self, queue: &mut Queue<'v>, worker: Worker<'v, '_>) -> Result<()> {
        let cpus = worker.placement.cpus.0.len();
        let fetchers = if self.can_divide_queue() { worker.count.min(cpus) } else { 1 };
        if self.shape.queues == 1 && fetchers == 1 && cpus > 1 {
            queue.share_short_requests();
        }
        let (kernel_queue, tags) = self.shape.share_of(worker.index, fetchers);
        let config = WorkerConfig {
            kernel_queue,
            depth: self.shape.depth,
            tags,
            may_be_realtime: worker.placement.realtime,
            poll: if cpus > 1 { worker.tuning.poll() } else { Duration::ZERO },
        };
        let device = worker.device.expect("`open_device` gave one");
        worker::serve(queue, device, config, worker.wake_up, worker.ready)
    }
}
