//! Cloudflare's experiment: one backing device, one detached header, and each side in turn on top.

mod backing;
mod memory;
mod sides;

use std::fs;
use std::path::Path;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use testkit::Lab;

use self::backing::{Backing, Undo};
use self::sides::*;
use crate::fio::{Fio, Kind, WORKLOADS, Workload};
use crate::report::{DISK_METRICS, P99, Report, Summary};
use crate::{Settings, host};

/// cryptsetup's default comes first.
const SECTOR_SIZES: [u32; 2] = [4096, 512];

#[derive(clap::Args)]
pub struct Options {
    #[command(flatten)]
    backing: Backing,
    /// How long each turn lasts. At the lowest rates, CPU per request needs about 60
    #[arg(long, default_value_t = 3.0)]
    seconds: f64,
    /// The clock counts instructions, as in `scripts/guest --counting`; label the results so
    #[arg(long)]
    counting: bool,
    /// Options for `ublk-crypt open`, after `--`
    #[arg(last = true)]
    tuning: Vec<String>,
}

struct Race<'a> {
    lab: &'a Lab,
    options: &'a Options,
    fio: Fio<'a>,
    overhead: f64,
}

impl Race<'_> {
    fn measure(&self, label: &str, workload: &Workload, device: &Path) -> Result<Vec<f64>> {
        let Self { lab, fio, overhead, .. } = self;
        if !matches!(workload.kind, Kind::File | Kind::FileCopy) {
            return fio.measure(label, workload, device, *overhead);
        }
        let size = self.options.backing.size;
        lab.try_run(&format!(
            "ln -sfn '{}' device; mkfs.ext4 -qF -b 4096 -E nodiscard,lazy_itable_init=0,lazy_journal_init=0 device {size}M
             mkdir -p mnt; mount device mnt",
            device.display()
        ))?;
        let _mounted = Undo(lab, "umount mnt".into());
        if workload.kind == Kind::File {
            return fio.measure(label, workload, &lab.path("mnt/file"), *overhead);
        }
        // A request is a MiB of the file.
        let mib = size / 4;
        lab.try_run(&format!("head -c {mib}M /dev/zero >mnt/file; umount mnt; mount device mnt"))?;
        let start = Instant::now();
        let (_, cpu) = host::with_system_cpu(|| {
            lab.try_run("cp --sparse=never mnt/file mnt/copy; sync mnt/copy")
        })?;
        let rate = mib as f64 / start.elapsed().as_secs_f64();
        Ok(vec![rate, rate * 1.048576, f64::NAN, f64::NAN, f64::NAN, cpu * 1e6 / mib as f64])
    }

    fn run_round(
        &self,
        round: u32,
        sector: u32,
        cases: &[(String, &Workload)],
        report: &mut Report,
    ) -> Result<()> {
        let header = format!("header-{sector}");
        let volume = Volume { store: "backing", header: &header, tuning: &self.options.tuning };
        for side in [OURS, OURS_CONFINED, DEFAULT, DEFAULT_CONFINED, INLINE, PLAIN] {
            let takes_part = |(_, workload): &&(_, &Workload)| {
                ![OURS_CONFINED, DEFAULT_CONFINED].contains(&side)
                    || matches!(workload.kind, Kind::DeepSubmitter(_)) && host::cpu_count() > 1
            };
            if cases.iter().any(|case| takes_part(&case)) {
                let (device, _undo) = set_up(self.lab, side, &volume)?;
                for (case, workload) in cases.iter().filter(takes_part) {
                    let label = format!("{case} {side} {round}");
                    report.record(case, side, self.measure(&label, workload, &device)?);
                }
            }
        }
        Ok(())
    }

    fn set_targets(&self, case: &str, workload: &Workload, sector: u32, report: &mut Report) {
        let Backing { file_in, disk, latency, .. } = &self.options.backing;
        let on_ramdisk = file_in.is_none() && disk.is_none() && latency.is_none();
        let [default, inline] =
            workload.targets[usize::from(sector == 512)].map(|it| it.filter(|_| on_ramdisk));
        report.compare(case, OURS, DEFAULT, default);
        report.compare(case, OURS, INLINE, inline);
        report.compare(
            case,
            OURS,
            PLAIN,
            (disk.is_some() && case.contains("depth")).then_some(0.95),
        );
        if let Kind::DeepSubmitter(gain) = workload.kind {
            report.compare(case, OURS, OURS_CONFINED, on_ramdisk.then_some(gain));
            report.compare(case, DEFAULT, DEFAULT_CONFINED, None);
        }
        if latency.is_some() && case.contains("psync") {
            report.compare_time(case, P99, OURS, DEFAULT, Some(1.0));
            report.compare_time(case, P99, OURS, PLAIN, None);
        }
    }
}

pub fn race(settings: &Settings, options: &Options) -> Result<Report> {
    ensure!(nix::unistd::geteuid().is_root(), "this race needs root");
    let ((name, backing), size) = (options.backing.describe(), options.backing.size);
    let mut report = Report::new(
        name,
        format!("Block devices on {backing}, 512-bit key; median round"),
        DISK_METRICS,
        Summary::Median,
    );
    if options.counting {
        report.title = format!("EMULATED: instruction counts, not latency. {}", report.title);
        let units = [
            "requests/G ins",
            "MB/G ins",
            "p50 k ins",
            "p99 k ins",
            "p99.9 k ins",
            "k ins/request",
        ];
        report.metrics = units.map(Into::into).into();
    }
    report.note("fio", Some(host::version_of("fio").context("install fio")?));
    report.note("options", Some(options.tuning.join(" ")).filter(|words| !words.is_empty()));
    report.note("cryptsetup", host::version_of("cryptsetup"));

    let lab = Lab::within(options.backing.file_in.as_deref().unwrap_or("/var/tmp".as_ref()))?;
    // Without udev, nothing loads the fast cipher for dm-crypt.
    lab.try_run("modprobe -a ublk_drv dm_crypt; modprobe -q aesni_intel || true")?;
    let _backing = options.backing.provide(&lab)?;
    lab.try_run(&format!(
        "for sector in 512 4096; do cryptsetup luksFormat $QUICK -d key --sector-size $sector --header header-$sector backing; done
         head -c {size}M /dev/zero | ublk-crypt import -q - backing -d key --header header-512"
    ))?;
    let folder = settings.out.join(format!("{name}-fio"));
    fs::create_dir_all(&folder)?;
    let fio = Fio { folder: &folder, size: size << 20, seconds: options.seconds };
    let race = Race { lab: &lab, options, overhead: fio.overhead(&lab.path("backing"))?, fio };

    for round in settings.rounds(3) {
        for sector in SECTOR_SIZES {
            let name = |it: &'static Workload| (format!("{}, {sector}-byte sectors", it.name), it);
            let cases: Vec<_> =
                WORKLOADS.iter().map(name).filter(|(case, _)| settings.wants(case)).collect();
            race.run_round(round, sector, &cases, &mut report)?;
            for (case, workload) in cases.iter().filter(|_| round == 0) {
                race.set_targets(case, workload, sector, &mut report);
            }
        }
    }
    if settings.wants("memory") {
        memory::measure(&lab, &options.tuning, &mut report)?;
    }
    report.note("kernel XTS driver", kernel_xts_driver());
    Ok(report)
}
