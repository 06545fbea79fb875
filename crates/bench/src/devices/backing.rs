//! The device that every side is put on.

use std::fs::{self, File};
use std::io::{Seek, SeekFrom, Write};
use std::os::unix::fs::{FileTypeExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use testkit::Lab;

use crate::host;

#[derive(clap::Args)]
pub struct Backing {
    /// Use a new file in this folder, with dm-crypt on a loop device, in place of a ramdisk
    #[arg(long, value_name = "DIR", group = "store")]
    pub file_in: Option<PathBuf>,
    /// Use this disk in place of a ramdisk. Its data is DESTROYED
    #[arg(long, value_name = "DEVICE", group = "store")]
    pub disk: Option<PathBuf>,
    /// Use a disk in memory (null_blk) that takes this long for each request; 80 is like NVMe
    #[arg(long, value_name = "MICROSECONDS", group = "store")]
    pub latency: Option<u32>,
    /// How much of the device to use
    #[arg(long, value_name = "MIB", default_value_t = 1024, value_parser = clap::value_parser!(u64).range(16..1 << 30))]
    pub size: u64,
}

/// Runs a script when dropped, which an error or an interrupt also leads to.
pub struct Undo<'a>(pub &'a Lab, pub String);

impl Drop for Undo<'_> {
    fn drop(&mut self) {
        if let Err(error) = self.0.try_run(&self.1) {
            eprintln!("could not clean up: {error}");
        }
    }
}

impl Backing {
    /// The stem of the report's files, and what it is.
    pub fn describe(&self) -> (&'static str, String) {
        match (&self.disk, &self.file_in, self.latency) {
            (Some(_), ..) => ("devices-disk", "a disk".into()),
            (_, Some(_), _) => ("devices-file", "a file".into()),
            (.., Some(micros)) => ("devices-null-blk", format!("null_blk at {micros} us")),
            _ => ("devices", "a ramdisk".into()),
        }
    }

    /// Makes `backing` in the lab, as a file or a link, so that scripts need no quoting.
    pub fn provide<'a>(&self, lab: &'a Lab) -> Result<Option<Undo<'a>>> {
        let size = self.size;
        if let Some(disk) = &self.disk {
            confirm_destruction(disk, size << 20)?;
            std::os::unix::fs::symlink(fs::canonicalize(disk)?, lab.path("backing"))?;
            return Ok(None);
        }
        if self.file_in.is_some() {
            return lab.try_run(&format!("truncate -s {size}M backing")).map(|_| None);
        }
        let (module, device, parameters) = match self.latency {
            None => ("brd", "ram0", format!("rd_nr=1 rd_size={}", size << 10)),
            Some(micros) => {
                let (nanos, gib, cpus) =
                    (1000 * u64::from(micros), size.div_ceil(1024), host::cpu_count());
                let shape = format!("gb={gib} submit_queues={cpus} hw_queue_depth=256");
                (
                    "null_blk",
                    "nullb0",
                    format!("memory_backed=1 irqmode=2 completion_nsec={nanos} {shape}"),
                )
            }
        };
        ensure!(
            !Path::new("/sys/module").join(module).exists(),
            "{module} has disks already that are not ours; `rmmod {module}`, or use --disk"
        );
        lab.try_run(&format!(
            "modprobe {module} {parameters}; ln -s /dev/{device} backing
             scheduler=/sys/block/{device}/queue/scheduler; [ ! -e $scheduler ] || echo none >$scheduler || true"
        ))?;
        Ok(Some(Undo(lab, format!("udevadm settle 2>/dev/null || true; rmmod {module}"))))
    }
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
