//! The real host: `ublk-crypt open`, the filesystem tools and the kernel.

use std::fs::{self, File};
use std::io::{self, Read};
use std::os::unix::fs::MetadataExt;
use std::os::unix::process::CommandExt;
use std::panic::resume_unwind;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::thread;

use nix::mount::{MntFlags, umount2};

use super::error::{Error, Result};
use super::files::private_folder;
use super::host::{Device, Host};
use super::key::Key;
use super::mount_table::MountTable;
use super::program::{last_words, output, run};
use super::settings::Filesystem;
use crate::daemon::{self, Name, commands, registry};
use crate::error::{Categorized, Category, IoContext};

pub struct Linux {
    /// The `ublk-crypt` that opens volumes. Their processes outlive the caller.
    pub program: PathBuf,
}

impl Linux {
    /// Moves an open volume to [`Self::program`].
    pub fn refresh(&self, name: &Name) -> Result<()> {
        call(self.command("refresh").arg(&**name), None)
    }

    fn command(&self, action: &str) -> Command {
        let mut command = Command::new(&self.program);
        command.arg0("ublk-crypt").arg(action);
        command
    }
}

impl Host for Linux {
    fn device(&self, name: &Name) -> Result<Option<Device>> {
        Ok(registry::find(name)?.map(|found| Device {
            name: name.clone(),
            path: found.path(),
            number: fs::metadata(found.path()).ok().map(|node| node.rdev()),
            image: found.location().device.to_path_buf(),
            store: found.store(),
            size: found.size(),
            state: found.state(),
            requests: found.requests().unwrap_or(0),
        }))
    }

    /// In a process of its own, so that the volume key never enters this one.
    fn open(&self, image: &Path, name: &Name, key: &Key, discard: bool) -> Result<()> {
        let mut command = self.command("open");
        command.arg(image).args([name, "--key-file", "-"]);
        call(command.args(discard.then_some("--allow-discards")), Some(key))
    }

    fn close(&self, name: &Name, force: bool) -> Result<()> {
        // In a container, closing may move the calling thread out to the host for good.
        let closed = thread::scope(|scope| scope.spawn(|| commands::close(name, force)).join());
        match closed.unwrap_or_else(|panic| resume_unwind(panic))? {
            // A note means that the store lost writes.
            Some(message) if !force => Err(Error::Device { category: Category::Invalid, message }),
            _ => Ok(()),
        }
    }

    fn resize(&self, name: &Name) -> Result<()> {
        match commands::resize(name).map_err(Error::from) {
            Err(error) if error.category() != Category::Unsupported => Err(error),
            _ => Ok(()),
        }
    }

    fn snapshot(&self, name: &Name, target: &Path) -> Result<()> {
        Ok(daemon::snapshot(name, target, None, |_, _| ()).map(drop)?)
    }

    /// Neither discards, which would give the reserved space back.
    fn make_filesystem(&self, fs: Filesystem, device: &Path) -> Result<()> {
        let (program, options): (_, &[_]) = match fs {
            Filesystem::Ext4 => (
                "mkfs.ext4",
                &["-q", "-F", "-m0", "-Enodiscard,lazy_itable_init=1,lazy_journal_init=1"],
            ),
            Filesystem::Xfs => ("mkfs.xfs", &["-q", "-f", "-K"]),
        };
        run(Command::new(program).args(options).arg(device), None)
    }

    fn grow_filesystem(&self, fs: Filesystem, device: &Path, mount_point: &Path) -> Result<()> {
        match fs {
            Filesystem::Ext4 => run(Command::new("resize2fs").arg(device), None),
            Filesystem::Xfs => run(Command::new("xfs_growfs").arg(mount_point), None),
        }
    }

    fn mount(
        &self,
        device: &Path,
        mount_point: &Path,
        fs: Option<Filesystem>,
        options: &[&str],
    ) -> Result<()> {
        let kind: &[_] = match fs {
            Some(Filesystem::Ext4) => &["-text4"],
            None if !holds_xfs(device).doing(device.display())? => &[],
            // A copy has the UUID of its original, which XFS would take for a second path to it.
            Some(Filesystem::Xfs) | None => &["-txfs", "-onouuid"],
        };
        private_folder(mount_point)?;
        let mut command = Command::new("mount");
        command.args(kind).args((!options.is_empty()).then(|| format!("-o{}", options.join(","))));
        run(command.args([device, mount_point]), None)
    }

    fn unmount(&self, mount_point: &Path, lazy: bool) -> Result<()> {
        match umount2(mount_point, if lazy { MntFlags::MNT_DETACH } else { MntFlags::empty() }) {
            Ok(()) | Err(nix::Error::EINVAL | nix::Error::ENOENT) => {}
            failed => failed.doing("cannot unmount the volume")?,
        }
        // With no folder there, nothing can be written to the host in the volume's place.
        let _ = fs::remove_dir(mount_point);
        Ok(())
    }

    fn mounted(&self, mount_point: &Path) -> Result<Option<u64>> {
        // Most volumes are locked, and this keeps a long list of them quick.
        if let Ok(false) = mount_point.try_exists() {
            return Ok(None);
        }
        Ok(MountTable::own_namespace()?.at(mount_point))
    }

    fn mount_table(&self) -> MountTable {
        MountTable::every_namespace()
    }
}

/// Runs `ublk-crypt`, whose exit code is the category of its error.
fn call(command: &mut Command, key: Option<&Key>) -> Result<()> {
    let output = output(command, key)?;
    let category = match output.status.code() {
        Some(0) => return Ok(()),
        Some(2) => Category::Denied,
        Some(3) => Category::NoMemory,
        Some(4) => Category::NotFound,
        Some(5) => Category::Busy,
        _ => Category::Invalid,
    };
    let message = last_words(&output).trim_start_matches("ublk-crypt: ").to_owned();
    Err(Error::Device { category, message })
}

fn holds_xfs(device: &Path) -> io::Result<bool> {
    let mut magic = [0; 4];
    File::open(device)?.read_exact(&mut magic)?;
    Ok(&magic == b"XFSB")
}
