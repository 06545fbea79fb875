//! The vhost-user race: a libblkio client on one CPU, each server on another, one queue.

use std::path::{Path, PathBuf};
use std::process::Child;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use nix::sched::{CpuSet, sched_getaffinity, sched_setaffinity};
use nix::unistd::Pid;
use testkit::{Client, Io, Lab};

use crate::load::{self, BareFile, VOLUME_SIZE, Workload};
use crate::report::{DISK_METRICS, Report, Summary};
use crate::{Place, Settings, host};

const OURS: &str = "ublk-crypt";
const LIMIT: &str = "backing file";
const MIXED: &[Io] = &[Io::Read, Io::Write];

/// Each with how many times faster than QEMU we mean to be on tmpfs.
const WORKLOADS: [(Workload, Option<f64>); 9] = [
    (
        Workload {
            name: "4K mixed, depth 1, client polls",
            size: 4 << 10,
            depth: 1,
            mix: MIXED,
            polls: true,
        },
        Some(10.0),
    ),
    (
        Workload {
            name: "4K mixed, depth 1, client sleeps",
            size: 4 << 10,
            depth: 1,
            mix: MIXED,
            polls: false,
        },
        Some(3.5),
    ),
    (
        Workload {
            name: "4K read, depth 32",
            size: 4 << 10,
            depth: 32,
            mix: &[Io::Read],
            polls: false,
        },
        Some(7.5),
    ),
    (
        Workload {
            name: "4K write, depth 32",
            size: 4 << 10,
            depth: 32,
            mix: &[Io::Write],
            polls: false,
        },
        Some(7.5),
    ),
    (
        Workload {
            name: "128K read, depth 8",
            size: 128 << 10,
            depth: 8,
            mix: &[Io::Read],
            polls: false,
        },
        Some(9.0),
    ),
    (
        Workload {
            name: "128K write, depth 8",
            size: 128 << 10,
            depth: 8,
            mix: &[Io::Write],
            polls: false,
        },
        Some(11.0),
    ),
    (
        Workload {
            name: "128K mixed, depth 32",
            size: 128 << 10,
            depth: 32,
            mix: MIXED,
            polls: false,
        },
        None,
    ),
    (Workload { name: "512B mixed, depth 4", size: 512, depth: 4, mix: MIXED, polls: false }, None),
    (
        Workload { name: "2M mixed, depth 4", size: 2 << 20, depth: 4, mix: MIXED, polls: false },
        None,
    ),
];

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
    let allowed = sched_getaffinity(Pid::from_raw(0))?;
    let cpus: Vec<_> =
        (0..CpuSet::count()).filter(|&cpu| allowed.is_set(cpu) == Ok(true)).collect();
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
         --export vhost-user-blk,id=disk,node-name=luks,writable=on,iothread=io,addr.type=unix,addr.path={aio}.sock"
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
    let title = format!("vhost-user-blk on {storage}, random offsets, one queue; median round");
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

    lab.try_run(&format!("{pinned} ublk-crypt open image race -d key --vhost-user ours.sock"))?;
    let mut servers = vec![(OURS.to_owned(), lab.path("ours.sock"))];
    let mut peers = Vec::new();
    for aio in ["threads", "io_uring"].into_iter().chain((!host::is_tmpfs(dir)).then_some("native"))
    {
        let (peer, socket) = start_qemu(&lab, &pinned, aio)?;
        peers.push(peer);
        servers.push((format!("QEMU, aio={aio}"), socket));
    }
    servers.extend(
        options.overwrite.iter().map(|socket| (socket.display().to_string(), socket.clone())),
    );

    let duration = Duration::try_from_secs_f64(options.seconds)?;
    for round in settings.rounds(5) {
        for (workload, target) in
            WORKLOADS.into_iter().filter(|(workload, _)| settings.wants(workload.name))
        {
            for (name, socket) in &servers {
                host::check_interrupt()?;
                let mut client =
                    Client::connect(socket, workload.size * workload.depth, workload.polls, false)
                        .context(name.clone())?;
                client.memory().fill(0xa5);
                report.record(workload.name, name, load::measure(&mut client, workload, duration)?);
            }
            let mut bare = BareFile::open(&lab.path("image"), workload)?;
            report.record(workload.name, LIMIT, load::measure(&mut bare, workload, duration)?);
            if round == 0 {
                let in_memory = host::is_tmpfs(dir);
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
