//! All that the daemon knows of a front end: set-up, recovery and teardown.

use std::fs::File;
use std::io;
use std::os::fd::BorrowedFd;
use std::path::{Path, PathBuf};
use std::sync::mpsc::Receiver;

use serde::{Deserialize, Serialize};

use super::error::Result;
use super::properties::Properties;
use super::stack::Stack;
use super::tuning::Tuning;
use super::vhost_user::{Clients, Reconfigure};
use crate::queue::Queue;
use crate::sys::cpus::Cpus;
use crate::sys::process::Process;
use crate::volume::State;

/// Where one worker thread runs.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Placement {
    pub cpus: Cpus,
    pub realtime: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Presence {
    /// Clients may be using it, or waiting for its next server.
    Present,
    /// It never appeared, or it has been stopped.
    Absent,
}

/// A prepared server, whose predecessor has gone.
pub trait Server {
    fn process(&self) -> &Process;

    /// Returns once every worker takes requests.
    fn start(&self) -> io::Result<()>;
}

/// What a front end is told when a server takes over.
pub struct Takeover<'a> {
    /// The volume's first server.
    pub first: bool,
    pub name: &'a str,
    pub uuid: &'a str,
    pub store: &'a Path,
    pub properties: Properties,
    pub state: &'a State,
    /// Each worker's thread id and placement.
    pub workers: &'a [(i32, Placement)],
}

/// What a front end is told before a volume closes.
pub struct Usage {
    pub force: bool,
    /// Allow for users that come and go in a moment, as udev does.
    pub wait_briefly: bool,
    pub serving: bool,
    pub connection: Option<crate::sys::Fd>,
}

/// Clients' caches have been written back, and no new user is let in while this lives.
#[derive(Default)]
pub struct WrittenBack {
    pub failed: bool,
    pub(super) _claim: Option<File>,
}

/// What one worker thread of a server is given.
pub struct Worker<'v, 'a> {
    pub index: usize,
    pub count: usize,
    pub name: &'a str,
    pub logical_block_size: u32,
    pub tuning: &'a Tuning,
    pub placement: &'a Placement,
    /// From [`Frontend::open_device`].
    pub device: Option<&'v File>,
    /// Closed when it is time to stop.
    pub orders: Receiver<Reconfigure>,
    /// Signalled after each order, and after `orders` is closed.
    pub wake_up: BorrowedFd<'a>,
    /// To be called once requests are being taken.
    pub ready: &'a dyn Fn(),
}

pub trait Frontend: Sync {
    /// The protocol's name.
    fn kind(&self) -> &'static str;

    /// What a client opens.
    fn path(&self, name: &str) -> PathBuf;

    /// The N of /dev/ublkbN.
    fn device_number(&self) -> Option<u32> {
        None
    }

    /// Whether the host's own I/O, and so its memory reclaim, can be waiting for the server.
    fn serves_kernel(&self) -> bool {
        false
    }

    /// The options in force: `tuning`, with whatever the protocol has fixed.
    fn effective(&self, tuning: &Tuning) -> Tuning {
        tuning.clone()
    }

    /// Refuses options that cannot take effect while clients are attached.
    fn check_change(&self, wanted: &Tuning, current: &Tuning, clients: &Clients) -> Result<()>;

    /// Refuses an endpoint that only the program that made it can serve.
    fn check_servable(&self) -> Result<()> {
        Ok(())
    }

    /// Whether clients wait for a successor when a server ends.
    fn has_recovery(&self) -> bool {
        true
    }

    /// Why no server can take over now, if none can.
    fn recovery_obstacle(&self, _state: &State) -> Option<&'static str> {
        None
    }

    fn presence(&self) -> Result<Presence> {
        Ok(Presence::Present)
    }

    /// Whether a client can outlast the keeper that it was talking to.
    fn clients_outlive_keeper(&self) -> bool;

    fn place_workers(&self, tuning: &Tuning) -> Result<Vec<Placement>>;

    /// Hands the clients to `server`. It waits for as long as that takes, unless the server dies.
    fn attach(&self, server: &dyn Server, takeover: &Takeover<'_>) -> Result<()>;

    /// Once the first server serves: the part of opening that waits for requests to be served, and
    /// so may need a server to be replaced meanwhile.
    fn finish_opening(&self) {}

    /// Before a server is asked to stop. Returns whether it will be sent no more requests.
    fn quiesce(&self) -> bool {
        false
    }

    /// The host's block devices that depend on the volume.
    fn stack(&self) -> Stack {
        Stack::default()
    }

    /// Tells the kernel of a larger size. [`Clients`] tell their own.
    fn resize(&self, _size: u64) -> Result<()> {
        Ok(())
    }

    fn is_in_use(&self) -> bool {
        false
    }

    /// Refuses if the volume is in use, unless forced.
    fn write_back(&self, usage: Usage) -> Result<WrittenBack>;

    /// Takes away what clients reach. Requests that wait for a server fail.
    fn disconnect(&self, name: &str) -> Result<()>;

    /// Removes what is left once the server has gone. `withdrawn` says that someone else stopped it.
    fn remove(&self, _name: &str, _withdrawn: bool) -> Result<()> {
        Ok(())
    }

    /// In the server: the depth of each worker's queue.
    fn depth(&self, tuning: &Tuning) -> u16;

    /// In the server, once its predecessor has gone.
    fn open_device(&self) -> io::Result<Option<File>> {
        Ok(None)
    }

    /// In the server: one thread's loop.
    fn serve<'v>(&self, queue: &mut Queue<'v>, worker: Worker<'v, '_>) -> Result<()>;
}
