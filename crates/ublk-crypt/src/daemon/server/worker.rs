//! One of the server's worker threads, each of which has one queue.

use std::fs::File;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, Sender};

use nix::sys::eventfd::EventFd;

use crate::daemon::error::Result;
use crate::daemon::messages::Setup;
use crate::daemon::sandbox;
use crate::error::IoContext;
use crate::frontend::{Reconfigure, Worker};
use crate::queue::{Config, Discarder, Queue, Sharing};
use crate::secret::on_locked_stack;
use crate::sys::cpus::Cpus;
use crate::volume::Volume;

/// A worker's index and thread id, sent once it is prepared and again once it serves.
pub type Ready = Result<(usize, i32)>;

pub struct WorkerThread<'a> {
    pub index: usize,
    pub setup: &'a Setup,
    pub volume: &'a Volume,
    pub sharing: &'a Sharing,
    /// Brings the front end's device, if it has one.
    pub start: Receiver<Option<Arc<File>>>,
    pub orders: Receiver<Reconfigure>,
    pub wake_up: &'a EventFd,
    pub ready: Sender<Ready>,
    pub ended: &'a EventFd,
    pub discarder: Option<Discarder>,
}

impl WorkerThread<'_> {
    pub fn run(self) {
        let (ready, ended) = (self.ready.clone(), self.ended);
        if let Err(error) =
            on_locked_stack(|| self.serve()).unwrap_or_else(|error| Err(error.into()))
        {
            let _ = ready.send(Err(error));
        }
        let _ = ended.write(1);
    }

    fn serve(self) -> Result<()> {
        let Self { index, setup: Setup { record, placements, expendable, .. }, .. } = self;
        let tell = |outcome: Result<()>| {
            drop(self.ready.send(outcome.map(|()| (index, nix::unistd::gettid().as_raw()))))
        };
        let mut placement = placements[index].clone();
        // A thread that was never pinned follows its cpuset when that grows.
        let is_inherited = Cpus::affinity().is_ok_and(|own| own == placement.cpus);
        match if is_inherited { Ok(()) } else { placement.cpus.pin_this_thread() } {
            // A volume that is waiting is better served from any CPU than from none. So is a queue
            // whose own CPUs are offline.
            Err(_) if !expendable || record.tuning.cpus.is_none() => placement.realtime = false,
            pinned => pinned
                .doing(format_args!("cannot run on CPUs {}; change --cpus", placement.cpus))?,
        }
        let locked = record.endpoint.serves_kernel();
        if locked {
            sandbox::avoid_reclaim()?;
        }
        let (depth, access) = (record.endpoint.depth(&record.tuning), record.access);
        // Declared first, so that it outlives the queue.
        let device;
        let mut queue =
            Queue::new(self.volume, self.sharing, Config { index, depth, access, locked })?;
        if let Some(discarder) = self.discarder {
            queue.send_blocking_discards_to(discarder);
        }
        tell(Ok(()));
        let Ok(received) = self.start.recv() else { return Ok(()) };
        device = received;
        let worker = Worker {
            index,
            count: placements.len(),
            name: &record.name,
            logical_block_size: record.properties.logical_block_size,
            tuning: &record.tuning,
            placement: &placement,
            device: device.as_deref(),
            orders: self.orders,
            wake_up: self.wake_up.as_fd(),
            // Not sooner: the kernel allows no partitions on a disk whose queues fetch without privilege.
            ready: &|| tell(sandbox::drop_capabilities().map_err(Into::into)),
        };
        Ok(record.endpoint.serve(&mut queue, worker)?)
    }
}
