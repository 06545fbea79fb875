//! The server's control thread, which passes the keeper's orders to the workers.

use std::fs::File;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixListener;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{self, Receiver, Sender};
use std::thread;
use std::time::Duration;

use nix::sys::eventfd::{EfdFlags, EventFd};
use nix::sys::signal::Signal;
use nix::sys::signalfd::SignalFd;

use super::worker::{Ready, WorkerThread};
use super::write_turn::WriteTurn;
use crate::daemon::channel::Channel;
use crate::daemon::directory::{SERVER, SNAPSHOT_SOCKET};
use crate::daemon::error::{Error, RemoteError, Result};
use crate::daemon::messages::{Answer, Order, Setup, answer};
use crate::daemon::sandbox;
use crate::error::IoContext;
use crate::frontend::{Activity, DeviceConfig, MappedDevice, Reconfigure};
use crate::luks::VolumeKey;
use crate::queue::{Sharing, serve_discards};
use crate::secret::THREAD_STACK;
use crate::sys::file::FileId;
use crate::sys::process::{Process, catch_signals};
use crate::sys::{Fd, first_ready, wait_until};
use crate::volume::{Counters, Volume};

const STOP: Signal = Signal::SIGUSR1;

/// Asks a server to finish what it has begun, wipe its keys and exit.
pub fn stop(server: &Process) {
    server.signal(STOP);
    unpause(server);
}

/// Someone may have stopped it with a signal.
pub fn unpause(server: &Process) {
    server.signal(Signal::SIGCONT);
}

pub fn main() -> Result<()> {
    // A thread that died alone would leave its requests hanging. A dead process is replaced.
    let report = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        report(panic);
        std::process::abort();
    }));
    nix::sys::prctl::set_name(c"ublk-crypt")?;
    // Signals to a whole group are for the keeper, which needs its server until the last flush. A
    // write past the limit on file sizes should fail alone.
    catch_signals(&[Signal::SIGTERM, Signal::SIGINT, Signal::SIGHUP, Signal::SIGXFSZ])?;
    let stop = catch_signals(&[STOP])?;
    let channel = Channel::inherited()?;
    let refuse = |error: &_| drop(channel.send(&Answer::<()>::Err(RemoteError::from(error))));
    serve(&channel, &stop).inspect_err(refuse)
}

fn serve(channel: &Channel, stop: &SignalFd) -> Result<()> {
    let setup: Setup = channel.receive()?;
    if setup.expendable {
        sandbox::offer_to_oom_killer();
    }
    let record = &setup.record;
    sandbox::prepare_memory(record.endpoint.serves_kernel())?;
    let key = VolumeKey::received(channel.receive_key()?, &record.fingerprint, setup.key_checksum)?;
    let (store, shared) = (setup.store.clone(), setup.directory.shared()?);
    let (policy, engine) = (record.properties.policy, record.tuning.engine()?);
    let mut volume = Volume::new(store, record.geometry, policy, shared, &key, engine)?;
    volume.monitor = Some(setup.monitor.clone());
    drop(key);

    let event = || EventFd::from_flags(EfdFlags::EFD_CLOEXEC);
    let wake_ups = setup.placements.iter().map(|_| event()).collect::<Result<Vec<_>, _>>()?;
    let (ended, sharing) = (event()?, Sharing::new(wake_ups.len())?);
    // Never closed, so that our lock on it lasts exactly as long as this process.
    let lock_file = Box::leak(Box::new(setup.directory.lock_file()?));
    thread::scope(|scope| {
        let (setup, volume, ended, sharing) = (&setup, &volume, &ended, &sharing);
        let (ready, readiness) = mpsc::channel();
        let mut control = Control {
            channel,
            stop,
            setup,
            volume,
            lock_file,
            ended,
            readiness,
            starts: Vec::new(),
            orders: Vec::new(),
            wake_ups: &wake_ups,
            snapshots: None,
            device: Arc::default(),
            held_back: None,
            turn: WriteTurn::new(volume, record.access),
        };
        let spawn = |name| thread::Builder::new().name(name).stack_size(THREAD_STACK);
        let mut discarder = None;
        if policy.allow_discards && matches!(volume.store.id, FileId::Block { .. }) {
            let (sender, discards) = mpsc::channel();
            let serve = move || {
                sandbox::drop_capabilities().expect("a thread may always give them up");
                serve_discards(discards, volume, sharing)
            };
            spawn("discard".into()).spawn_scoped(scope, serve).doing("cannot start a thread")?;
            discarder = Some(sender);
        }
        for (index, wake_up) in wake_ups.iter().enumerate() {
            let ((start_sender, start), (order_sender, orders)) =
                (mpsc::channel(), mpsc::channel());
            let ready = ready.clone();
            let worker = WorkerThread {
                index,
                setup,
                volume,
                sharing,
                start,
                orders,
                wake_up,
                ready,
                ended,
                discarder: discarder.clone(),
            };
            let builder = spawn(format!("queue-{index}"));
            builder.spawn_scoped(scope, || worker.run()).doing("cannot start a thread")?;
            control.starts.push(start_sender);
            control.orders.push(order_sender);
        }
        control.run()
    })
}

/// Dropping it stops the workers.
struct Control<'a> {
    channel: &'a Channel,
    stop: &'a SignalFd,
    setup: &'a Setup,
    volume: &'a Volume,
    lock_file: &'a File,
    /// Signalled when any worker ends.
    ended: &'a EventFd,
    readiness: Receiver<Ready>,
    starts: Vec<Sender<Option<Arc<File>>>>,
    orders: Vec<Sender<Reconfigure>>,
    wake_ups: &'a [EventFd],
    snapshots: Option<UnixListener>,
    device: Arc<MappedDevice>,
    /// What the client wants served, once it is this volume's turn to write.
    held_back: Option<DeviceConfig>,
    turn: WriteTurn<'a>,
}

impl Control<'_> {
    fn run(&mut self) -> Result<()> {
        let threads = self.await_workers()?;
        sandbox::protect_from_oom_killer();
        self.channel.send(&Answer::Ok(threads))?;
        while self.wait_for(Some(self.channel.as_fd()))? {
            let outcome = match self.channel.receive() {
                Ok(Order::Fence) => Ok(self.fence()?),
                Ok(Order::Start) => Ok(self.start()?),
                Ok(Order::Configure(config)) => self.configure(config),
                Err(_) => return self.outlive_keeper(),
            };
            // If the keeper has just died, the next receive finds out.
            let _ = self.channel.send(&answer(outcome));
        }
        Ok(())
    }

    /// Returns false if it is time to exit instead.
    fn wait_for(&mut self, event: Option<BorrowedFd<'_>>) -> Result<bool> {
        loop {
            let snapshots = self.snapshots.as_ref().map(AsFd::as_fd);
            let sources = [Some(self.stop.as_fd()), Some(self.ended.as_fd()), event, snapshots];
            let ready = first_ready(&sources, self.turn.poll_interval())?;
            self.readiness.try_iter().try_for_each(|report| report.map(drop))?;
            match ready {
                None if self.turn.poll() => {
                    self.held_back.take().map_or(Ok(()), |it| self.apply(it))?
                }
                None => {}
                // The command learns of a failure from its connection. The pause is for a shortage.
                Some(3) => self
                    .begin_snapshot()
                    .unwrap_or_else(|_| thread::sleep(Duration::from_millis(20))),
                Some(source) => return Ok(source == 2),
            }
        }
    }

    fn begin_snapshot(&mut self) -> std::io::Result<()> {
        let Some(listener) = &self.snapshots else { return Ok(()) };
        let channel = Channel::from(OwnedFd::from(listener.accept()?.0));
        first_ready(&[Some(channel.as_fd())], Some(Duration::from_secs(2)))?
            .ok_or(std::io::ErrorKind::TimedOut)?;
        let (Volume { write_log, shared, store, .. }, pipe) =
            (self.volume, channel.receive::<Fd>()?);
        channel.send(&answer(match self.turn.try_hold()? {
            false => Err(Error::CannotSnapshot("not the one that writes to its store".into())),
            true if write_log.attach(pipe, shared) => Ok(store.descriptor()),
            true => Err(Error::SnapshotUnderWay),
        }))
    }

    /// Serving goes on, unless a client leaves or says what only a keeper can answer.
    fn outlive_keeper(&mut self) -> Result<()> {
        let (started, connection) = (self.starts.is_empty(), self.device.config.connection.clone());
        if connection.is_some() || started && self.setup.record.endpoint.clients_outlive_keeper() {
            self.wait_for(connection.as_deref().map(AsFd::as_fd))?;
        }
        Ok(())
    }

    fn await_workers(&self) -> Result<Vec<i32>> {
        let reports = self.readiness.iter().take(self.wake_ups.len());
        let mut threads = reports.collect::<Result<Vec<_>>>()?;
        threads.sort();
        Ok(threads.into_iter().map(|(_, id)| id).collect())
    }

    fn fence(&self) -> Result<()> {
        // The kernel can close the last server's files a moment after it has ended.
        wait_until(|| SERVER.try_take_as_process(self.lock_file))?;
        self.volume.store.fence()?;
        self.volume.shared.waiting_for_space.store(0, Relaxed);
        self.volume.shared.awaiting_write_turn.store(false, Relaxed);
        self.volume.shared.quiesced.store(false, Relaxed);
        self.volume.shared.forget_last_writes();
        self.volume.shared.threads.iter().for_each(Counters::forget_in_flight);
        Ok(())
    }

    fn start(&mut self) -> Result<()> {
        let device = self.setup.record.endpoint.open_device()?.map(Arc::new);
        self.starts.drain(..).for_each(|start| drop(start.send(device.clone())));
        self.await_workers()?;
        // A volume is worth serving without snapshots.
        self.snapshots = self.setup.directory.listen(SNAPSHOT_SOCKET).ok();
        sandbox::drop_capabilities()?;
        Ok(sandbox::restrict_system_calls().doing("cannot confine the server with seccomp")?)
    }

    fn configure(&mut self, config: DeviceConfig) -> Result<()> {
        let activity = config.activity();
        self.held_back = None;
        if self.turn.begin(activity) {
            return self.apply(config);
        }
        self.apply(config.without_rings())?;
        match activity {
            Activity::Running { .. } => self.held_back = Some(config),
            Activity::Paused | Activity::Idle => self.turn.stopped(),
        }
        Ok(())
    }

    fn apply(&mut self, config: DeviceConfig) -> Result<()> {
        self.device = Arc::new(self.device.succeeded_by(config)?);
        let (report, reports) = mpsc::channel();
        for (order, wake_up) in self.orders.iter().zip(self.wake_ups) {
            let _ = order.send(Reconfigure(self.device.clone(), report.clone()));
            wake_up.write(1)?;
        }
        drop(report);
        // Every worker is waited for, even after one has failed.
        Ok(reports.iter().fold(Ok(()), Result::and)?)
    }
}

impl Drop for Control<'_> {
    fn drop(&mut self) {
        self.orders.clear();
        for wake_up in self.wake_ups {
            let _ = wake_up.write(1);
        }
    }
}
