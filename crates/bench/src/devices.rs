//! Cloudflare's experiment: one backing device, one detached header, and each side in turn on top.

use std::fs::{self, File};
use std::io::{Seek, SeekFrom, Write};
use std::os::unix::fs::{FileTypeExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use testkit::Lab;

use crate::fio::{Fio, WORKLOADS};
use crate::report::{DISK_METRICS, Report, Summary};
use crate::{Settings, host};

const OURS: &str = "ublk-crypt";
const PLAIN: &str = "no encryption";
const DEFAULT: &str = "dm-crypt, default";
const INLINE: &str = "dm-crypt, no_workqueue";

#[derive(clap::Args)]
pub struct Options {
    /// Use a new file in this folder, with dm-crypt on a loop device, in place of a ramdisk
    #[arg(long, value_name = "DIR")]
    file_in: Option<PathBuf>,
    /// Use this disk in place of a ramdisk. Its data is DESTROYED
    #[arg(long, value_name = "DEVICE", conflicts_with = "file_in")]
    disk: Option<PathBuf>,
    /// How much of the device to use
    #[arg(long, value_name = "MIB", default_value_t = 1024, value_parser = clap::value_parser!(u64).range(16..1 << 30))]
    size: u64,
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

/// Runs a script when dropped, which an error or an interrupt also leads to.
struct Undo<'a>(&'a Lab, String);

impl Drop for Undo<'_> {
    fn drop(&mut self) {
        if let Err(error) = self.0.try_run(&self.1) {
            eprintln!("could not clean up: {error}");
        }
    }
}

/// Makes `backing` in the lab, as a file or a link, so that scripts need no quoting.
fn provide_backing<'a>(lab: &'a Lab, options: &Options) -> Result<Option<Undo<'a>>> {
    let size = options.size;
    if let Some(disk) = &options.disk {
        confirm_destruction(disk, size << 20)?;
        std::os::unix::fs::symlink(fs::canonicalize(disk)?, lab.path("backing"))?;
    } else if options.file_in.is_some() {
        lab.try_run(&format!("truncate -s {size}M backing"))?;
    } else {
        ensure!(
            !Path::new("/sys/module/brd").exists(),
            "ramdisks exist already and are not ours; `rmmod brd`, or use --disk"
        );
        lab.try_run(&format!(
            "modprobe brd rd_nr=1 rd_size={}; ln -s /dev/ram0 backing",
            size << 10
        ))?;
        return Ok(Some(Undo(lab, "udevadm settle 2>/dev/null || true; rmmod brd".into())));
    }
    Ok(None)
}

fn claim(disk: &Path) -> Result<File> {
    let opened = File::options().write(true).custom_flags(libc::O_EXCL).open(disk);
    opened.with_context(|| format!("{} is in use or cannot be opened", disk.display()))
}

fn confirm_destruction(disk: &Path, size: u64) -> Result<()> {
    ensure!(
        fs::metadata(disk)?.file_type().is_block_device(),
        "{} is not a block device",
        disk.display()
    );
    ensure!(
        claim(disk)?.seek(SeekFrom::End(0))? >= size,
        "{} is smaller than --size",
        disk.display()
    );
    eprint!("All data on {} will be destroyed. Type YES to go on: ", disk.display());
    std::io::stderr().flush()?;
    let answer = std::io::stdin().lines().next().transpose()?;
    ensure!(answer.as_deref() == Some("YES"), "not confirmed; nothing was written");
    host::check_interrupt()?;
    claim(disk).map(drop)
}

/// Returns the device to test, and how to take it down.
fn set_up<'a>(
    lab: &'a Lab,
    side: &str,
    sector: u32,
    options: &Options,
) -> Result<(PathBuf, Vec<Undo<'a>>)> {
    let name = format!("ublk-crypt-bench-{}", std::process::id());
    let unlock = format!("{name} -d key --header header-{sector}");
    let mut undo = Vec::new();
    let device = match side {
        PLAIN => lab.path("backing"),
        OURS => {
            lab.write(
                "tuning",
                options.tuning.iter().map(|word| format!("{word}\0")).collect::<String>(),
            );
            let path =
                lab.try_run(&format!("xargs -0 -a tuning ublk-crypt open backing {unlock}"))?;
            undo.push(Undo(lab, format!("ublk-crypt close {name}")));
            path.into()
        }
        _ => {
            let mut lower = "backing".to_owned();
            if options.file_in.is_some() {
                lower = lab.try_run("modprobe -q loop || true; losetup --find --show backing")?;
                undo.push(Undo(lab, format!("losetup -d {lower}")));
                // Not every filesystem allows it, and then we do without it too.
                lab.outcome(&format!("losetup --direct-io=on {lower}"));
            }
            let flags = if side == INLINE {
                "--perf-no_read_workqueue --perf-no_write_workqueue"
            } else {
                ""
            };
            lab.try_run(&format!("cryptsetup open {flags} {lower} {unlock}"))?;
            undo.insert(0, Undo(lab, format!("cryptsetup close {name}")));
            format!("/dev/mapper/{name}").into()
        }
    };
    lab.outcome("udevadm settle");
    Ok((device, undo))
}

/// The implementation that dm-crypt gets: the one with the highest priority.
fn kernel_xts_driver() -> Option<String> {
    let listing = fs::read_to_string("/proc/crypto").ok()?;
    let drivers = listing.split("\n\n").filter_map(|entry| {
        let field = |name| {
            entry.lines().find_map(|line| Some(line.strip_prefix(name)?.split_once(": ")?.1))
        };
        (field("name")? == "xts(aes)")
            .then_some((field("priority")?.parse::<u32>().ok()?, field("driver")?))
    });
    Some(drivers.max()?.1.to_owned())
}

pub fn race(settings: &Settings, options: &Options) -> Result<Report> {
    ensure!(nix::unistd::geteuid().is_root(), "this race needs root");
    let (name, backing) = match (&options.disk, &options.file_in) {
        (Some(_), _) => ("devices-disk", "a disk"),
        (_, Some(_)) => ("devices-file", "a file"),
        _ => ("devices", "a ramdisk"),
    };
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

    let lab = Lab::within(options.file_in.as_deref().unwrap_or("/var/tmp".as_ref()))?;
    // Without udev, nothing loads the fast cipher for dm-crypt.
    lab.try_run("modprobe -a ublk_drv dm_crypt; modprobe -q aesni_intel || true")?;
    let _backing = provide_backing(&lab, options)?;
    lab.try_run(&format!(
        "for sector in 512 4096; do cryptsetup luksFormat $QUICK -d key --sector-size $sector --header header-$sector backing; done
         head -c {}M /dev/zero | ublk-crypt import -q - backing -d key --header header-512",
        options.size
    ))?;
    let folder = settings.out.join(format!("{name}-fio"));
    fs::create_dir_all(&folder)?;
    let fio = Fio { folder: &folder, size: options.size << 20, seconds: options.seconds };
    let overhead = fio.overhead(&lab.path("backing"))?;

    for round in settings.rounds(3) {
        for sector in [512, 4096] {
            let named = WORKLOADS
                .iter()
                .map(|workload| (format!("{}, {sector}-byte sectors", workload.name), workload));
            let cases: Vec<_> = named.filter(|(case, _)| settings.wants(case)).collect();
            for side in [OURS, DEFAULT, INLINE, PLAIN].into_iter().filter(|_| !cases.is_empty()) {
                let (device, _undo) = set_up(&lab, side, sector, options)?;
                for (case, workload) in &cases {
                    report.record(
                        case,
                        side,
                        fio.measure(
                            &format!("{case} {side} {round}"),
                            workload,
                            &device,
                            overhead,
                        )?,
                    );
                }
            }
            for (case, workload) in cases.iter().filter(|_| round == 0) {
                let [default, inline] = match sector {
                    _ if name != "devices" => [None, None],
                    512 => workload.targets,
                    _ => [workload.targets[0].map(|_| 1.0), None],
                };
                report.compare(case, OURS, DEFAULT, default);
                report.compare(case, OURS, INLINE, inline);
                report.compare(
                    case,
                    OURS,
                    PLAIN,
                    (options.disk.is_some() && case.contains("depth")).then_some(0.95),
                );
            }
        }
    }
    report.note("kernel XTS driver", kernel_xts_driver());
    Ok(report)
}
