//! The switch-over of a live migration, without the VMM's own work.

use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use testkit::Lab;
use testkit::raw_guest::*;

use crate::report::{Report, Summary};
use crate::{Settings, host};

const WRITE_LEN: u32 = 128 << 10;

/// A large write on each ring, left in flight.
fn keep_busy(guest: &RawGuest) {
    for ring in 0..guest.eventfds.len() as u64 {
        let place = FREE + 32 * ring;
        guest.put(place, &header(WRITE, ring * u64::from(WRITE_LEN) / 512));
        let buffers = [(place, 16, 0), (SEAM, WRITE_LEN, 0), (place + 16, 1, WRITABLE)];
        guest.offer(ring as usize, &chain(&buffers), &[0]);
    }
}

pub fn downtime(settings: &Settings, dir: &Path) -> Result<Report> {
    let storage = host::storage_name(dir);
    let title = format!(
        "From stopping the source's rings to the destination's first read, on {storage}; median round"
    );
    let mut report =
        Report::new(format!("migration-{storage}"), title, &["ms"], Summary::MedianTime);
    let lab = Lab::within(dir)?;
    lab.try_run(
        "format image 64M; ublk-crypt open image a -d key --vhost-user a
         ublk-crypt open image b -d key --vhost-user b --incoming",
    )?;
    for (case, queues) in [("1 queue", 1), ("16 queues", 16)] {
        if !settings.wants(case) {
            continue;
        }
        let mut source = RawGuest::connect_to(&lab.path("a"), queues, LOG_ALL);
        let mut worst = 0f64;
        for (_, socket) in settings.rounds(30).zip(["b", "a"].into_iter().cycle()) {
            host::check_interrupt()?;
            let mut destination = RawGuest::stopped(&lab.path(socket), queues, LOG_ALL);
            // Memory is copied meanwhile, and our threads fall asleep.
            std::thread::sleep(Duration::from_millis(100));
            keep_busy(&source);
            let start = Instant::now();
            source.pause();
            destination.start();
            let status = destination.request(queues - 1, READ, 0, 4096, WRITABLE);
            let pause = start.elapsed().as_secs_f64() * 1e3;
            ensure!(status == Some(0), "the destination's read failed");
            report.record(case, "ublk-crypt", vec![pause]);
            (source, worst) = (destination, worst.max(pause));
        }
        report.record(case, "worst round", vec![worst]);
        report.record(case, "50 ms", vec![50.0]);
        report.compare(case, "worst round", "50 ms", Some(1.0));
    }
    Ok(report)
}
