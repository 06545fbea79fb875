//! One load generator for every side of the vhost-user race, including the bare file.

use std::fs::File;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use hdrhistogram::Histogram;
use io_uring::{IoUring, opcode, types};
use memmap2::MmapMut;
use testkit::{Client, Io};

use crate::host;

pub const VOLUME_SIZE: u64 = 256 << 20;

#[derive(Clone, Copy)]
pub struct Workload {
    pub name: &'static str,
    pub size: usize,
    pub depth: usize,
    /// Requests take turns among these.
    pub mix: &'static [Io],
    pub polls: bool,
}

pub trait Disk {
    /// `at` is the data's place in the disk's buffer, and names the request.
    fn start(&mut self, io: Io, offset: u64, at: usize, len: usize) -> Result<()>;
    fn wait(&mut self, ended: &mut Vec<(usize, bool)>) -> Result<()>;
    /// How much of the disk requests are spread over.
    fn span(&self) -> u64 {
        VOLUME_SIZE
    }
}

impl Disk for Client {
    fn start(&mut self, io: Io, offset: u64, at: usize, len: usize) -> Result<()> {
        Client::start(self, io, offset, at, len);
        Ok(())
    }

    fn wait(&mut self, ended: &mut Vec<(usize, bool)>) -> Result<()> {
        Client::wait(self, ended)
    }
}

/// Several clients, or one with several queues, which one thread polls in turn.
pub struct Fleet(pub Vec<Client>);

impl Disk for Fleet {
    fn start(&mut self, io: Io, offset: u64, at: usize, len: usize) -> Result<()> {
        let client = at / len % self.0.len();
        Disk::start(&mut self.0[client], io, offset, at, len)
    }

    fn wait(&mut self, ended: &mut Vec<(usize, bool)>) -> Result<()> {
        while ended.is_empty() {
            host::check_interrupt()?;
            self.0.iter_mut().try_for_each(|client| client.collect(ended))?;
        }
        Ok(())
    }
}

/// A client that rests for a millisecond before each request. That counts as latency.
pub struct NearlyIdle(pub Client);

impl Disk for NearlyIdle {
    fn start(&mut self, io: Io, offset: u64, at: usize, len: usize) -> Result<()> {
        std::thread::sleep(Duration::from_millis(1));
        Disk::start(&mut self.0, io, offset, at, len)
    }

    fn wait(&mut self, ended: &mut Vec<(usize, bool)>) -> Result<()> {
        self.0.wait(ended)
    }
}

/// The limit: plain system calls on tmpfs, and io_uring with O_DIRECT elsewhere.
pub struct BareFile {
    file: File,
    ring: Option<IoUring>,
    buffer: MmapMut,
    ended: Vec<(usize, bool)>,
}

impl BareFile {
    pub fn open(path: &Path, workload: Workload) -> Result<Self> {
        let direct = !host::is_tmpfs(path);
        let file = File::options()
            .read(true)
            .write(true)
            .custom_flags(if direct { libc::O_DIRECT } else { 0 })
            .open(path)?;
        let len = (workload.size * workload.depth).next_multiple_of(2 << 20);
        let mut buffer = MmapMut::map_anon(len)?;
        // As the server's buffers are.
        let _ = buffer.advise(memmap2::Advice::HugePage);
        buffer.copy_from_slice(&testkit::noise(3, len));
        Ok(Self {
            file,
            ring: direct.then(|| IoUring::new(256)).transpose()?,
            buffer,
            ended: Vec::new(),
        })
    }
}

impl Disk for BareFile {
    fn start(&mut self, io: Io, offset: u64, at: usize, len: usize) -> Result<()> {
        let offset = offset + testkit::DATA_OFFSET as u64;
        let (data, file) = (&mut self.buffer[at..][..len], types::Fd(self.file.as_raw_fd()));
        let Some(ring) = &mut self.ring else {
            let done = if io == Io::Read {
                self.file.read_exact_at(data, offset)
            } else {
                self.file.write_all_at(data, offset)
            };
            self.ended.push((at, done.is_ok()));
            return Ok(());
        };
        let entry = match io {
            Io::Read => {
                opcode::Read::new(file, data.as_mut_ptr(), len as u32).offset(offset).build()
            }
            _ => opcode::Write::new(file, data.as_ptr(), len as u32).offset(offset).build(),
        };
        // SAFETY: `run` waits for every request before the buffer can be dropped.
        Ok(unsafe { ring.submission().push(&entry.user_data(at as u64)) }?)
    }

    fn wait(&mut self, ended: &mut Vec<(usize, bool)>) -> Result<()> {
        ended.append(&mut self.ended);
        if let Some(ring) = &mut self.ring {
            ring.submit_and_wait(1)?;
            ended.extend(
                ring.completion().map(|done| (done.user_data() as usize, done.result() > 0)),
            );
        }
        Ok(())
    }
}

/// Keeps `depth` random requests in flight until `stop` says so. Returns their latencies in ns.
pub fn run(
    disk: &mut impl Disk,
    workload: Workload,
    mut stop: impl FnMut(Instant) -> bool,
) -> Result<Histogram<u64>> {
    let Workload { size, depth, mix, .. } = workload;
    let (mut random, mut mix) = (fastrand::Rng::with_seed(4), mix.iter().cycle());
    let mut latencies = Histogram::new_with_max(100_000_000_000, 2)?;
    let mut started = vec![Instant::now(); depth];
    let mut free: Vec<_> = (0..depth).map(|slot| (slot * size, true)).collect();
    let (mut now, mut in_flight) = (Instant::now(), 0);
    loop {
        if !stop(now) {
            for &(at, _) in &free {
                started[at / size] = now;
                disk.start(
                    *mix.next().expect("it cycles"),
                    random.u64(..disk.span() / size as u64) * size as u64,
                    at,
                    size,
                )?;
                in_flight += 1;
            }
        }
        if in_flight == 0 {
            return Ok(latencies);
        }
        free.clear();
        disk.wait(&mut free)?;
        now = Instant::now();
        in_flight -= free.len();
        for &(at, succeeded) in &free {
            ensure!(succeeded, "a request failed");
            latencies.saturating_record((now - started[at / size]).as_nanos() as u64);
        }
    }
}

/// A sample of [`DISK_METRICS`](crate::report::DISK_METRICS), after a short warm-up.
pub fn measure(disk: &mut impl Disk, workload: Workload, duration: Duration) -> Result<Vec<f64>> {
    let warm = Instant::now() + duration / 10;
    run(disk, workload, |now| now >= warm)?;
    let start = Instant::now();
    let (latencies, cpu) =
        host::with_system_cpu(|| run(disk, workload, |now| now - start >= duration))?;
    let requests = latencies.len() as f64;
    let rate = requests / start.elapsed().as_secs_f64();
    let [p50, p99, p999] =
        [0.5, 0.99, 0.999].map(|quantile| latencies.value_at_quantile(quantile) as f64 / 1e3);
    Ok(vec![rate, rate * workload.size as f64 / 1e6, p50, p99, p999, cpu * 1e6 / requests])
}
