//! The fio workloads of the device race. Job files and raw output are kept.

use std::fs;
use std::path::Path;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use crate::host;

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    Raw,
    /// Pinned to one CPU. With the gain that the other CPUs should bring.
    DeepSubmitter(f64),
    /// On a file in a new ext4.
    File,
    /// `cp` and `sync` in a new ext4, in place of fio.
    FileCopy,
}

pub struct Workload {
    pub name: &'static str,
    /// The measured job's options, and any job that runs beside it.
    options: &'static str,
    pub kind: Kind,
    /// On a ramdisk, against default dm-crypt and against no_workqueue: with 4096-byte sectors, and
    /// with 512-byte ones.
    pub targets: [[Option<f64>; 2]; 2],
}

const fn raw(name: &'static str, options: &'static str) -> Workload {
    Workload { name, options, kind: Kind::Raw, targets: [[None; 2]; 2] }
}

impl Workload {
    const fn of_kind(self, kind: Kind) -> Self {
        Self { kind, ..self }
    }

    const fn with_targets(self, default: f64, no_workqueue: Option<f64>) -> Self {
        Self { targets: [[Some(1.0), None], [Some(default), no_workqueue]], ..self }
    }
}

pub static WORKLOADS: [Workload; 15] = [
    raw("4K mixed psync", "rw=readwrite").with_targets(1.3, None),
    raw("4K random mixed, depth 32", "rw=randrw ioengine=io_uring iodepth=32")
        .with_targets(1.3, Some(1.2)),
    raw(
        "4K random mixed, depth 32 in batches",
        "rw=randrw ioengine=io_uring iodepth=32 iodepth_batch=32 iodepth_batch_complete_max=32",
    ),
    raw("1M sequential mixed", "rw=readwrite bs=1M").with_targets(1.6, Some(1.6)),
    raw("4K random mixed, a job per CPU", "rw=randrw ioengine=io_uring iodepth=8 numjobs=$ncpus"),
    raw("4K writes, each with fsync", "rw=randwrite fsync=1"),
    Workload {
        targets: [[None, Some(0.6)]; 2],
        ..raw(
            "4K reads beside a bulk writer",
            "rw=randread [bulk] new_group rw=write bs=1M ioengine=io_uring iodepth=4",
        )
    },
    raw("4K mixed at 10000/s", "rw=randrw rate_iops=5000"),
    raw("4K mixed at 1000/s", "rw=randrw rate_iops=500"),
    raw("4K mixed at 100/s", "rw=randrw rate_iops=50"),
    raw("one submitter: 1M reads, 8 deep", "rw=read bs=1M ioengine=libaio iodepth=8")
        .of_kind(Kind::DeepSubmitter(1.7)),
    raw("one submitter: 1M writes, 8 deep", "rw=write bs=1M ioengine=libaio iodepth=8")
        .of_kind(Kind::DeepSubmitter(1.7)),
    raw("one submitter: 4K random, 32 deep", "rw=randrw ioengine=libaio iodepth=32")
        .of_kind(Kind::DeepSubmitter(1.4)),
    // As PostgreSQL writes its log.
    raw("ext4: 8K commits", "rw=write bs=8K direct=0 overwrite=1 fdatasync=1 size=8M")
        .of_kind(Kind::File),
    raw("ext4: buffered file copy", "").of_kind(Kind::FileCopy),
];

/// Latency is the total, because dm-crypt without workqueues does its work during submission.
const COMMON: &str = "[global] filename=${DEVICE} size=${SIZE} direct=1 bs=4K ioengine=psync time_based norandommap \
    group_reporting unified_rw_reporting=1 lat_percentiles=1 percentile_list=50:99:99.9";

/// Seconds that are not measured, so that no side is still adapted to the workload before.
const WARM_UP: f64 = 0.1;
/// The kernel reports CPU time in steps of 10 ms, so fewer seconds than this are only noise.
const LEAST_CPU: f64 = 0.05;

pub struct Fio<'a> {
    pub folder: &'a Path,
    pub size: u64,
    pub seconds: f64,
}

impl Fio<'_> {
    fn execute(&self, label: &str, job: &str, device: &Path) -> Result<(Value, f64)> {
        host::check_interrupt()?;
        let stem: String = label
            .chars()
            .map(|character| if character.is_ascii_alphanumeric() { character } else { '-' })
            .collect();
        let (job_file, output) =
            (self.folder.join(format!("{stem}.fio")), self.folder.join(format!("{stem}.json")));
        fs::write(&job_file, format!("{COMMON} {job} ").replace(' ', "\n"))?;
        let mut fio = Command::new("fio");
        fio.args(["--output-format=json", "--eta=never"]).arg(job_file).stderr(Stdio::inherit());
        // fio takes a colon as a separator.
        fio.env("DEVICE", device.to_string_lossy().replace(':', "\\:"))
            .env("SIZE", self.size.to_string());
        let (ran, cpu) = host::with_system_cpu(|| fio.output().context("cannot run fio"))?;
        ensure!(ran.status.success(), "fio failed on {label}");
        fs::write(output, &ran.stdout)?;
        Ok((serde_json::from_slice(&ran.stdout)?, cpu))
    }

    /// The CPU seconds that fio takes to start and stop.
    pub fn overhead(&self, device: &Path) -> Result<f64> {
        let once = || {
            Ok(self.execute("overhead", "[nothing] rw=read time_based=0 number_ios=1", device)?.1)
        };
        (0..3).try_fold(f64::MAX, |least, _| once().map(|cpu: f64| cpu.min(least)))
    }

    /// A sample of [`DISK_METRICS`](crate::report::DISK_METRICS).
    pub fn measure(
        &self,
        label: &str,
        workload: &Workload,
        device: &Path,
        overhead: f64,
    ) -> Result<Vec<f64>> {
        let (warm_up, runtime) = (WARM_UP * 1e3, self.seconds * 1e3);
        let mut job =
            format!("ramp_time={warm_up}ms runtime={runtime:.0}ms [measured] {}", workload.options);
        if let Kind::DeepSubmitter(_) = workload.kind {
            job += &format!(" cpus_allowed={}", host::allowed_cpus()?[0]);
        }
        let (output, cpu) = self.execute(label, &job, device)?;
        let cpu = (cpu - overhead) * self.seconds / (self.seconds + WARM_UP);
        let cpu = if cpu < LEAST_CPU { f64::NAN } else { cpu };
        let measured = &output["jobs"][0]["mixed"];
        let number = |value: &Value| value.as_f64().context("fio's output lacks a figure");
        let latency = |percentile: &str| {
            Ok::<_, anyhow::Error>(number(&measured["lat_ns"]["percentile"][percentile])? / 1e3)
        };
        Ok(vec![
            number(&measured["iops"])?,
            number(&measured["bw_bytes"])? / 1e6,
            latency("50.000000")?,
            latency("99.000000")?,
            latency("99.900000")?,
            cpu * 1e6 / number(&measured["total_ios"])?,
        ])
    }
}
