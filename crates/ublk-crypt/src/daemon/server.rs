//! The server process: it runs the queues, and nothing else.

use std::fs::File;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, Sender};
use std::thread;
use std::time::Duration;

use nix::sys::eventfd::{EfdFlags, EventFd};
use nix::sys::signal::Signal;
use nix::sys::signalfd::SignalFd;

use super::channel::Channel;
use super::messages::{Order, Placement, Report, Role, Setup};
use super::sandbox;
use crate::failure::{Context, Exit, Result};
use crate::frontend::vhost_user::{Attachment, Rewire, Wiring, WorkerConfig};
use crate::frontend::{ublk, vhost_user};
use crate::luks::VolumeKey;
use crate::queue::{Config, Queue};
use crate::secret::{THREAD_STACK, on_locked_stack};
use crate::sys::first_ready;
use crate::sys::process::catch_signals;
use crate::volume::{Access, Shared, Volume};

/// Asks a server to finish what it has begun, wipe its keys and exit.
pub(super) const STOP: Signal = Signal::SIGUSR1;

pub fn main() -> Result<()> {
    // A thread that died alone would leave its requests hanging. A dead process is replaced.
    let report = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        report(panic);
        std::process::abort();
    }));
    nix::sys::prctl::set_name(c"ublk-crypt")?;
    // Signals to a whole group are for the keeper, which needs its server until the last flush.
    catch_signals(&[Signal::SIGTERM, Signal::SIGINT, Signal::SIGHUP])?;
    let stop = catch_signals(&[STOP])?;
    let channel = Channel::inherited()?;
    serve(&channel, &stop).inspect_err(|failure| drop(channel.send(&Report::Err(failure.clone()))))
}

fn serve(channel: &Channel, stop: &SignalFd) -> Result<()> {
    let Setup {
        store,
        guard: _guard,
        alive_token: _alive,
        counters,
        geometry,
        policy,
        access,
        engine,
        threads,
        role,
        fingerprint,
        key_checksum,
    } = channel.receive()?;
    let engine = engine.parse().map_err(|error| Exit::Invalid.because(error))?;
    let volume = Volume::new(
        store,
        geometry,
        policy,
        Shared::map(&counters)?,
        &VolumeKey::received(channel.receive_key()?, &fingerprint, key_checksum)?,
        engine,
    )?;
    volume.store.fence()?;

    let event = || EventFd::from_flags(EfdFlags::EFD_CLOEXEC);
    let bells = threads.iter().map(|_| event()).collect::<Result<Vec<_>, _>>()?;
    let ended = event()?;
    let crew = Crew { volume: &volume, role: &role, access, size: threads.len(), ended: &ended };
    thread::scope(|scope| {
        let (report, reports) = mpsc::channel();
        let mut foreman = Foreman {
            channel,
            stop,
            crew,
            reports,
            starts: Vec::new(),
            orders: Vec::new(),
            bells: &bells,
        };
        for (index, placement) in threads.iter().enumerate() {
            let ((start, started), (order, orders)) = (mpsc::channel(), mpsc::channel());
            let post = Post {
                index,
                placement,
                started,
                orders,
                bell: &bells[index],
                report: report.clone(),
            };
            let builder =
                thread::Builder::new().name(format!("queue-{index}")).stack_size(THREAD_STACK);
            builder.spawn_scoped(scope, move || crew.work(post))?;
            foreman.starts.push(start);
            foreman.orders.push(order);
        }
        foreman.run()
    })
}

/// What all queue threads share.
#[derive(Clone, Copy)]
struct Crew<'a> {
    volume: &'a Volume,
    role: &'a Role,
    access: Access,
    size: usize,
    ended: &'a EventFd,
}

/// What one queue thread has to itself.
struct Post<'a> {
    index: usize,
    placement: &'a Placement,
    /// Brings the ublk character device, if there is one.
    started: Receiver<Option<Arc<File>>>,
    orders: Receiver<Rewire>,
    bell: &'a EventFd,
    report: Sender<Result<(usize, i32)>>,
}

impl Crew<'_> {
    fn work(self, post: Post<'_>) {
        let report = post.report.clone();
        if let Err(failure) =
            on_locked_stack(|| self.serve(post)).unwrap_or_else(|error| Err(error.into()))
        {
            let _ = report.send(Err(failure));
        }
        let _ = self.ended.write(1);
    }

    fn serve(self, post: Post<'_>) -> Result<()> {
        let Post { index, placement, started, orders, bell, report } = post;
        let tell = |outcome: Result<()>| {
            drop(report.send(outcome.map(|()| (index, nix::unistd::gettid().as_raw()))))
        };
        // Not sooner: the kernel allows no partitions on a disk whose queues fetch without privilege.
        let ready = || tell(sandbox::drop_capabilities().map_err(Into::into));
        placement
            .cpus
            .pin_this_thread()
            .context(format_args!("cannot run on CPUs {}", placement.cpus))?;
        let (depth, layout) = match self.role {
            Role::Ublk(disk) => {
                sandbox::avoid_reclaim()?;
                (disk.shape.depth, disk.shape.layout())
            }
            Role::VhostUser { depth, .. } => (*depth, vhost_user::layout(self.size)),
        };
        let mut queue =
            Queue::new(self.volume, Config { index, depth, layout, access: self.access })?;
        tell(Ok(()));
        match (started.recv(), self.role) {
            (Ok(Some(device)), _) => {
                let config = ublk::WorkerConfig {
                    index: index as u16,
                    depth,
                    may_be_realtime: placement.realtime,
                };
                ublk::serve(&mut queue, &device, config, bell.as_fd(), ready)
            }
            (Ok(None), Role::VhostUser { poll_micros, serial, .. }) => {
                let poll = Duration::from_micros((*poll_micros).into());
                let config =
                    WorkerConfig { index, workers: self.size, depth, poll, serial: serial.clone() };
                vhost_user::serve(&mut queue, config, orders, bell.as_fd(), ready)
            }
            _ => Ok(()),
        }
    }
}

/// The main thread, which passes the keeper's orders to the crew. Dropping it sends them home.
struct Foreman<'a> {
    channel: &'a Channel,
    stop: &'a SignalFd,
    crew: Crew<'a>,
    reports: Receiver<Result<(usize, i32)>>,
    starts: Vec<Sender<Option<Arc<File>>>>,
    orders: Vec<Sender<Rewire>>,
    bells: &'a [EventFd],
}

impl Foreman<'_> {
    fn run(&mut self) -> Result<()> {
        let threads = self.all_ready()?;
        if let Role::Ublk(_) = self.crew.role {
            sandbox::stay_resident()?;
        }
        self.channel.send(&Report::Ok(threads))?;
        let mut attachment = Arc::<Attachment>::default();
        while self.wait_for(Some(self.channel.as_fd()))? {
            let report = match self.channel.receive() {
                Ok(Order::Start) => Ok(self.start()?),
                Ok(Order::Rewire(wiring)) => {
                    self.rewire(&mut attachment, wiring).map(|()| Vec::new())
                }
                Err(_) => return self.outlive_keeper(&attachment),
            };
            // If the keeper has just died, the next turn finds out.
            let _ = self.channel.send(&report);
        }
        Ok(())
    }

    /// Returns false if it is time to exit instead.
    fn wait_for(&self, event: Option<std::os::fd::BorrowedFd<'_>>) -> Result<bool> {
        let ready =
            first_ready(&[Some(self.stop.as_fd()), Some(self.crew.ended.as_fd()), event], None)?;
        self.reports.try_iter().try_for_each(|report| report.map(drop))?;
        Ok(ready == Some(2))
    }

    /// Serving goes on until a vhost-user client leaves or says what only a keeper can answer.
    fn outlive_keeper(&self, attachment: &Attachment) -> Result<()> {
        match (self.crew.role, &attachment.wiring.connection) {
            (Role::Ublk(_), _) if self.starts.is_empty() => self.wait_for(None).map(drop),
            (_, Some(connection)) => self.wait_for(Some(connection.as_fd())).map(drop),
            _ => Ok(()),
        }
    }

    fn all_ready(&self) -> Result<Vec<i32>> {
        let mut threads = self.reports.iter().take(self.crew.size).collect::<Result<Vec<_>>>()?;
        threads.sort();
        Ok(threads.into_iter().map(|(_, id)| id).collect())
    }

    fn start(&mut self) -> Result<Vec<i32>> {
        let device = match self.crew.role {
            Role::Ublk(disk) => Some(Arc::new(disk.open_for_serving()?)),
            Role::VhostUser { .. } => None,
        };
        self.starts.drain(..).for_each(|start| drop(start.send(device.clone())));
        let threads = self.all_ready()?;
        sandbox::drop_capabilities()?;
        sandbox::restrict_system_calls().context("cannot confine the server with seccomp")?;
        Ok(threads)
    }

    fn rewire(&self, attachment: &mut Arc<Attachment>, wiring: Wiring) -> Result<()> {
        *attachment = Arc::new(attachment.succeeded_by(wiring)?);
        let (report, reports) = mpsc::channel();
        for (order, bell) in self.orders.iter().zip(self.bells) {
            let _ = order.send(Rewire(attachment.clone(), report.clone()));
            bell.write(1)?;
        }
        drop(report);
        // Every worker is waited for, even after one has failed.
        Ok(reports.iter().fold(Ok(()), Result::and)?)
    }
}

impl Drop for Foreman<'_> {
    fn drop(&mut self) {
        self.orders.clear();
        for bell in self.bells {
            let _ = bell.write(1);
        }
    }
}
