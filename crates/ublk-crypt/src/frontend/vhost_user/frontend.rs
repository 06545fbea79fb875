//! A vhost-user socket, as the daemon drives it.

use std::os::fd::AsFd;
use std::path::PathBuf;
use std::time::Duration;

use super::clients::Clients;
use super::device::most_queues;
use super::socket::SocketSpec;
use super::worker::{self, WorkerConfig};
use crate::frontend::error::{Error, Result};
use crate::frontend::interface::*;
use crate::frontend::tuning::Tuning;
use crate::queue::Queue;
use crate::sys::cpus::Cpus;
use crate::sys::hangs_up_within;

const DEFAULT_DEPTH: u16 = 128;
/// A client that has just exited may not have closed its socket yet.
const EXIT_TIME: Duration = Duration::from_millis(50);

impl Frontend for SocketSpec {
    fn kind(&self) -> &'static str {
        "vhost-user"
    }

    fn path(&self, _: &str) -> PathBuf {
        self.path.to_path_buf()
    }

    fn check_change(&self, wanted: &Tuning, current: &Tuning, clients: &Clients) -> Result<()> {
        let queues = wanted.queues.filter(|_| clients.connection().is_some());
        Error::unless_same("--queues", queues, most_queues(current))
    }

    /// What a client has negotiated is kept by the keeper.
    fn clients_outlive_keeper(&self) -> bool {
        false
    }

    fn place_workers(&self, tuning: &Tuning) -> Result<Vec<Placement>> {
        let allowed = tuning.cpus()?;
        // Nothing says where a VM's threads run, so ours are pinned only on request.
        let place = |&cpu| Placement {
            cpus: tuning.cpus.as_ref().map_or(allowed.clone(), |_| Cpus([cpu].into())),
            realtime: false,
        };
        Ok(allowed.0.iter().take(tuning.workers()?).map(place).collect())
    }

    fn attach(&self, server: &dyn Server, _: &Takeover<'_>) -> Result<()> {
        Ok(server.start()?)
    }

    /// A client's cache is its own affair.
    fn write_back(&self, usage: Usage) -> Result<WrittenBack> {
        match usage.connection {
            Some(socket) if !usage.force && !hangs_up_within(socket.as_fd(), EXIT_TIME) => {
                Err(Error::InUse("it has a client; stop that first, or use --force".into()))
            }
            _ => Ok(WrittenBack::default()),
        }
    }

    fn disconnect(&self, _: &str) -> Result<()> {
        self.remove_if_stale();
        Ok(())
    }

    fn depth(&self, tuning: &Tuning) -> u16 {
        tuning.depth.unwrap_or(DEFAULT_DEPTH)
    }

    fn serve<'v>(&self, queue: &mut Queue<'v>, worker: Worker<'v, '_>) -> Result<()> {
        let config = WorkerConfig {
            index: worker.index,
            workers: worker.count,
            depth: self.depth(worker.tuning),
            poll: worker.tuning.poll(),
            block_size: worker.logical_block_size,
            serial: worker.name.to_owned(),
        };
        worker::serve(queue, config, worker.orders, worker.wake_up, worker.ready)
    }
}
