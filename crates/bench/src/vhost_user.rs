//! The vhost-user race: a libblkio client on one CPU, each server on another.

use std::path::{Path, PathBuf};
use std::process::Child;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use nix::sched::{CpuSet, sched_setaffinity};
use nix::unistd::Pid;
use testkit::{Client, Io, Lab};

use crate::load::{self, BareFile, Fleet, NearlyIdle, VOLUME_SIZE, Workload};
use crate::report::{DISK_METRICS, Report, Summary};
use crate::{Place, Settings, host};

const OURS: &str = "ublk-crypt";
const LIMIT: &str = "backing file";
const MIXED: &[Io] = &[Io::Read, Io::Write];

const OTHER_BUILD: &str = "the other build";
const QUEUES: i32 = 4;

#[derive(Clone, Copy, PartialEq)]
enum Clients {
    Sleeps,
    Polls,
    NearlyIdle,
    SeveralQueues,
    SeveralVolumes,
}

struct Row {
    workload: Workload,
    clients: Clients,
    /// How many times faster than QEMU we mean to be on tmpfs.
    target: Option<f64>,
}

const fn row(
    name: &'static str,
    (size, depth): (usize, usize),
    mix: &'static [Io],
    clients: Clients,
    target: Option<f64>,
) -> Row {
    let polls = !matches!(clients, Clients::Sleeps | Clients::NearlyIdle);
    Row { workload: Workload { name, size, depth, mix, polls }, clients, target }
}

static ROWS: [Row; 13] = {
    use Clients::*;
    [
        row("4K mixed, depth 1, client polls", (4 << 10, 1), MIXED, Polls, Some(10.0)),
        row("4K mixed, depth 1, client sleeps", (4 << 10, 1), MIXED, Sleeps, Some(3.5)),
        row("4K mixed, nearly idle", (4 << 10, 1), MIXED, NearlyIdle, None),
        row("4K read, depth 32", (4 << 10, 32), &[Io::Read], Sleeps, Some(7.5)),
        row("4K write, depth 32", (4 << 10, 32), &[Io::Write], Sleeps, Some(7.5)),
        row("16K mixed, depth 4", (16 << 10, 4), MIXED, Sleeps, None),
        row("128K read, depth 8", (128 << 10, 8), &[Io::Read], Sleeps, Some(9.0)),
        row("128K write, depth 8", (128 << 10, 8), &[Io::Write], Sleeps, Some(11.0)),
        row("128K mixed, depth 32", (128 << 10, 32), MIXED, Sleeps, None),
        row("512B mixed, depth 4", (512, 4), MIXED, Sleeps, None),
        row("2M mixed, depth 4", (2 << 20, 4), MIXED, Sleeps, None),
        row("16K mixed, 4 queues at depth 1", (16 << 10, 4), MIXED, SeveralQueues, None),
        row("16K mixed, 2 volumes at depth 2", (16 << 10, 4), MIXED, SeveralVolumes, None),
    ]
};

impl Row {
    /// Each build opens the volumes afresh, so that all use the same blocks of the same files.
    fn measure_build(
        &self,
        lab: &Lab,
        program: &Path,
        pinned: &str,
        duration: Duration,
    ) -> Result<Option<Vec<f64>>> {
        let for_each_volume = |command: &str| {
            let script = format!("for name in image second; do {command} >/dev/null; done");
            let status = lab.command(&script).env("PROGRAM", program).status()?;
            status.success().then_some(()).context(script)
        };
        for_each_volume(&format!(
            r#"{pinned} "$PROGRAM" open $name $name -d key --vhost-user $name.sock"#
        ))?;
        let sample =
            self.measure(&["image.sock", "second.sock"].map(|it| lab.path(it)), duration)?;
        for_each_volume(r#""$PROGRAM" close --force $name"#).map(|()| sample)
    }

    /// `None` if the server has too few volumes.
    fn measure(&self, sockets: &[PathBuf], duration: Duration) -> Result<Option<Vec<f64>>> {
        let Self { workload, clients, .. } = *self;
        let queues = if clients == Clients::SeveralQueues { QUEUES } else { 1 };
        let connect = |socket: &PathBuf| {
            let memory = workload.size * workload.depth;
            let mut client = Client::connect_queues(socket, memory, workload.polls, false, queues)?;
            client.memory().fill(0xa5);
            Ok(client)
        };
        let fleet =
            |sockets: &[PathBuf]| sockets.iter().map(connect).collect::<Result<_>>().map(Fleet);
        match clients {
            Clients::SeveralVolumes if sockets.len() < 2 => return Ok(None),
            Clients::SeveralVolumes => load::measure(&mut fleet(sockets)?, workload, duration),
            Clients::SeveralQueues => load::measure(&mut fleet(&sockets[..1])?, workload, duration),
            Clients::NearlyIdle => {
                load::measure(&mut NearlyIdle(connect(&sockets[0])?), workload, duration)
            }
            Clients::Sleeps | Clients::Polls => {
                load::measure(&mut connect(&sockets[0])?, workload, duration)
            }
        }
        .map(Some)
    }
}

#[derive(clap::Args)]
pub struct Options {
    #[command(flatten)]
    place: Place,
    /// How long each turn lasts
    #[arg(long, default_value_t = 1.0)]
    seconds: f64,
    /// Also race the server on this socket. Its first 256 MiB are OVERWRITTEN
    #[arg(long, value_name = "SOCKET")]
    overwrite: Vec<PathBuf>,
    /// Also race this other build of ublk-crypt
    #[arg(long, value_name = "PROGRAM")]
    beside: Option<PathBuf>,
}

struct Peer(Child);

impl Drop for Peer {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

/// Pins this thread to the first CPU, and returns a command prefix that pins to the last.
fn divide_cpus() -> Result<String> {
    let cpus = host::allowed_cpus()?;
    let mut own = CpuSet::new();
    own.set(cpus[0])?;
    sched_setaffinity(Pid::from_raw(0), &own)?;
    Ok(format!("taskset -c {}", cpus[cpus.len() - 1]))
}

/// LUKS1, which is all that QEMU reads: 512-byte sectors and a 512-bit key. Every block is written.
fn make_image(dir: &Path) -> Result<Lab> {
    let lab = Lab::within(dir)?;
    lab.try_run(&format!("format image {VOLUME_SIZE} --type luks1; head -c {VOLUME_SIZE} /dev/zero | ublk-crypt import -q - image -d key"))?;
    Ok(lab)
}

fn start_qemu(lab: &Lab, pinned: &str, aio: &str) -> Result<(Peer, PathBuf)> {
    let direct = if host::is_tmpfs(&lab.path("")) { "off" } else { "on" };
    // Every side uses the same blocks of the same file, one side at a time.
    let script = format!(
        "exec {pinned} qemu-storage-daemon --object secret,id=key,file=key --object iothread,id=io \
         --blockdev file,node-name=file,filename=image,locking=off,aio={aio},cache.direct={direct} \
         --blockdev luks,node-name=luks,file=file,key-secret=key --pidfile {aio}.pid \
         --export vhost-user-blk,id=disk,node-name=luks,writable=on,num-queues={QUEUES},iothread=io,addr.type=unix,addr.path={aio}.sock"
    );
    let mut peer = Peer(lab.command(&script).spawn()?);
    while !lab.path(&format!("{aio}.pid")).exists() {
        ensure!(peer.0.try_wait()?.is_none(), "qemu-storage-daemon did not start");
        std::thread::sleep(Duration::from_millis(10));
    }
    Ok((peer, lab.path(&format!("{aio}.sock"))))
}

pub fn race(settings: &Settings, options: &Options) -> Result<Report> {
    let dir = &options.place.dir;
    let storage = if host::is_tmpfs(dir) { "tmpfs" } else { "a disk with O_DIRECT" };
    let title = format!("vhost-user-blk on {storage}, random offsets; median round");
    let mut report = Report::new(
        format!("vhost-user-{}", host::storage_name(dir)),
        title,
        DISK_METRICS,
        Summary::Median,
    );
    report.note(
        "peer",
        Some(host::version_of("qemu-storage-daemon").context("install qemu-storage-daemon")?),
    );
    let lab = make_image(dir)?;
    let pinned = divide_cpus()?;

    let other = options.beside.as_ref().map(std::fs::canonicalize).transpose()?;
    let builds: Vec<_> =
        [(OURS, testkit::program())].into_iter().chain(other.map(|it| (OTHER_BUILD, it))).collect();
    lab.try_run("cp --reflink=never image second; sync second")?;
    let mut servers = Vec::new();
    let mut peers = Vec::new();
    for aio in ["threads", "io_uring"].into_iter().chain((!host::is_tmpfs(dir)).then_some("native"))
    {
        let (peer, socket) = start_qemu(&lab, &pinned, aio)?;
        peers.push(peer);
        servers.push((format!("QEMU, aio={aio}"), vec![socket]));
    }
    servers.extend(
        options.overwrite.iter().map(|socket| (socket.display().to_string(), vec![socket.clone()])),
    );

    let duration = Duration::try_from_secs_f64(options.seconds)?;
    for round in settings.rounds(5) {
        for row in ROWS.iter().filter(|row| settings.wants(row.workload.name)) {
            let Row { workload, target, .. } = *row;
            for (name, program) in &builds {
                let sample = row.measure_build(&lab, program, &pinned, duration)?;
                sample.into_iter().for_each(|sample| report.record(workload.name, name, sample));
            }
            for (name, sockets) in &servers {
                host::check_interrupt()?;
                if let Some(sample) = row.measure(sockets, duration).context(name.clone())? {
                    report.record(workload.name, name, sample);
                }
            }
            let mut bare = BareFile::open(&lab.path("image"), workload)?;
            report.record(workload.name, LIMIT, load::measure(&mut bare, workload, duration)?);
            if round == 0 {
                let in_memory = host::is_tmpfs(dir);
                report.compare(workload.name, OURS, OTHER_BUILD, None);
                report.compare(workload.name, OURS, "QEMU", target.filter(|_| in_memory));
                report.compare(
                    workload.name,
                    OURS,
                    LIMIT,
                    (!in_memory && workload.depth >= 8).then_some(0.95),
                );
            }
        }
    }
    Ok(report)
}

pub fn recovery(settings: &Settings, dir: &Path) -> Result<Report> {
    let storage = host::storage_name(dir);
    let title = format!("The longest wait of a busy vhost-user client, on {storage}; median round");
    let mut report =
        Report::new(format!("recovery-{storage}"), title, &["ms"], Summary::MedianTime);
    let lab = make_image(dir)?;
    lab.try_run("ublk-crypt open image race -d key --vhost-user ours.sock")?;
    let workload = Workload { name: "", size: 16 << 10, depth: 32, mix: MIXED, polls: false };
    let mut client = Client::new(&lab.path("ours.sock"));
    let mut worst = [0f64; 2];
    let cases = ["SIGKILL of the server", "refresh"];
    for _ in settings.rounds(30) {
        for (index, case) in cases.into_iter().enumerate().filter(|(_, case)| settings.wants(case))
        {
            host::check_interrupt()?;
            let script = [
                format!("kill -9 {}", lab.pid("race", "server")),
                "ublk-crypt refresh race".into(),
            ];
            let done = AtomicBool::new(false);
            let latencies = std::thread::scope(|scope| {
                let upset = scope.spawn(|| {
                    let outcome = lab.try_run(&format!("sleep 0.05; {}; sleep 0.1", script[index]));
                    done.store(true, Relaxed);
                    outcome
                });
                let latencies = load::run(&mut client, workload, |_| done.load(Relaxed));
                upset.join().expect("it does not panic").and(latencies)
            })?;
            let pause = latencies.max() as f64 / 1e6;
            worst[index] = worst[index].max(pause);
            report.record(case, OURS, vec![pause]);
        }
    }
    for (case, worst) in cases.into_iter().zip(worst).filter(|(case, _)| settings.wants(case)) {
        report.record(case, "worst round", vec![worst]);
        report.record(case, "100 ms", vec![100.0]);
        report.compare(case, "worst round", "100 ms", Some(1.0));
    }
    Ok(report)
}
