//! `snapshot` against cp, and a client's writes with and without one.

use std::path::PathBuf;
use std::time::Instant;

use anyhow::Result;
use testkit::{Client, Io, Lab};

use crate::commands::{in_turn, time};
use crate::load::{self, Disk, Workload};
use crate::report::{Report, Summary};
use crate::{Settings, host};

const OURS: &str = "snapshot";
const SNAPSHOT: &str = "exec ublk-crypt snapshot race copy";
const DURING: &str = "during a snapshot";
const ALONE: &str = "alone";
/// The server bypasses the page cache, so a live volume is not in it.
const RESET: &str = "rm -f copy; sync -f .; dd if=image iflag=nocache count=0 status=none";

#[derive(clap::Args)]
pub struct Options {
    /// The folder to make images in. It needs room for two
    #[arg(long, default_value = "/var/tmp")]
    dir: PathBuf,
    /// The size of the volume; may be repeated
    #[arg(long, default_values_t = [1, 20], value_parser = clap::value_parser!(u32).range(1..))]
    gib: Vec<u32>,
}

/// Spreads its requests over all of the volume.
struct WholeDisk(Client, u64);

impl Disk for WholeDisk {
    fn start(&mut self, io: Io, offset: u64, at: usize, len: usize) -> Result<()> {
        Disk::start(&mut self.0, io, offset, at, len)
    }

    fn wait(&mut self, ended: &mut Vec<(usize, bool)>) -> Result<()> {
        self.0.wait(ended)
    }

    fn span(&self) -> u64 {
        self.1
    }
}

/// The client's sample, for as long as `script` runs.
fn write_during(lab: &Lab, disk: &mut WholeDisk, depth: usize, script: &str) -> Result<Vec<f64>> {
    let workload = Workload { name: "", size: 4 << 10, depth, mix: &[Io::Write], polls: false };
    std::thread::scope(|scope| {
        let (start, command) = (Instant::now(), scope.spawn(|| time(lab, script)));
        let latencies = load::run(disk, workload, |_| command.is_finished())?;
        let rate = (latencies.len() << 12) as f64 / 1e6 / start.elapsed().as_secs_f64();
        let (seconds, memory) = command.join().expect("it does not panic")?;
        Ok(vec![rate, latencies.max() as f64 / 1e6, seconds, memory])
    })
}

pub fn race(settings: &Settings, options: &Options) -> Result<Report> {
    let storage = host::storage_name(&options.dir);
    let mut report = Report::new(
        format!("snapshot-{storage}"),
        format!("A snapshot of a full volume on {storage}, flush included; median round"),
        &["MB/s", "longest wait ms", "seconds", "peak MiB"],
        Summary::Median,
    );
    report.note("targets", Some("a wait of at most 100 ms, and under 32 MiB".into()));
    for &gib in &options.gib {
        let (lab, size) = (Lab::within(&options.dir)?, u64::from(gib) << 30);
        lab.try_run(&format!(
            "format image {size}; truncate -s {size} zeros; ublk-crypt import -q zeros image -d key
             ublk-crypt open image race -d key --vhost-user socket"
        ))?;
        let case = format!("{gib} GiB, idle");
        if settings.wants(&case) {
            for round in settings.rounds(4) {
                for (side, script) in
                    in_turn([(OURS, SNAPSHOT), ("cp", "cp image copy; sync copy")], round)
                {
                    lab.try_run(RESET)?;
                    let (seconds, memory) = time(&lab, script)?;
                    report.record(
                        &case,
                        side,
                        vec![size as f64 / 1e6 / seconds, f64::NAN, seconds, memory],
                    );
                }
            }
            report.compare(&case, OURS, "cp", Some(0.8));
        }
        let mut disk =
            WholeDisk(Client::connect(&lab.path("socket"), 1 << 20, false, false)?, size);
        for depth in [1, 32] {
            let case = format!("{gib} GiB, 4K writes, depth {depth}");
            if !settings.wants(&case) {
                continue;
            }
            for _ in settings.rounds(4) {
                lab.try_run(RESET)?;
                let during = write_during(&lab, &mut disk, depth, SNAPSHOT)?;
                // For as long, since a disk has stalls of its own, and may be fast only in bursts.
                let pause = format!("sleep {}", during[2]);
                report.record(&case, DURING, during);
                lab.try_run(RESET)?;
                report.record(&case, ALONE, write_during(&lab, &mut disk, depth, &pause)?);
            }
            report.compare(&case, DURING, ALONE, Some(0.5));
        }
    }
    Ok(report)
}
