//! The programs that do the work: cryptsetup, the filesystem tools, and `ublk-crypt open`.

use std::fs::File;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Mutex, PoisonError};

use nix::fcntl::{FallocateFlags, fallocate};
use nix::sys::statvfs::fstatvfs;

use super::keys::KeyFile;
use super::options::Filesystem;
use crate::daemon::{Name, THIS_PROGRAM};
use crate::failure::{Context, Exit, Result};

/// Room for the header and keyslots: cryptsetup's default.
pub(super) const HEADER_SIZE: u64 = 16 << 20;

/// Returns the standard output. On failure the program's own words are the error.
pub(super) fn run(command: &mut Command) -> Result<String> {
    let program = Path::new(command.get_program()).display().to_string();
    let output =
        command.stdin(Stdio::null()).output().context(format_args!("cannot run {program}"))?;
    if output.status.success() {
        return Ok(String::from_utf8_lossy(&output.stdout).trim().to_owned());
    }
    let said =
        String::from_utf8_lossy(&output.stderr).split_whitespace().collect::<Vec<_>>().join(" ");
    Err(Exit::Invalid.because(
        said.strip_prefix("ublk-crypt: ")
            .map_or_else(|| format!("{program} failed: {said}"), str::to_owned),
    ))
}

/// However many containers start at once, only a few keys are derived at a time.
fn run_deriving(command: &mut Command) -> Result<String> {
    static LANES: [Mutex<()>; 4] = [const { Mutex::new(()) }; 4];
    static NEXT: AtomicUsize = AtomicUsize::new(0);
    let _lane = LANES[NEXT.fetch_add(1, Relaxed) % LANES.len()]
        .lock()
        .unwrap_or_else(PoisonError::into_inner);
    run(command)
}

pub(super) fn cryptsetup(action: &str, image: &Path, key: &KeyFile) -> Command {
    let mut command = Command::new("cryptsetup");
    command.args([action, "--batch-mode", "--key-file"]).args([&key.path, image]);
    command
}

/// Fixed costs spare cryptsetup its benchmark, which takes seconds.
pub(super) fn run_making_keyslot(command: &mut Command, kdf_mib: u32) -> Result<()> {
    let memory = format!("--pbkdf-memory={}", kdf_mib << 10);
    run_deriving(command.args(["--pbkdf=argon2id", "--pbkdf-force-iterations=4", &memory]))
        .map(drop)
}

/// In a process of its own, so that the key never enters the plugin. Returns the device's path.
pub(super) fn open(image: &Path, name: &Name, key: &KeyFile, discard: bool) -> Result<PathBuf> {
    let mut command = Command::new(THIS_PROGRAM);
    command.arg0("ublk-crypt").arg("open").arg(image).arg(&**name).arg("--key-file").arg(&key.path);
    run_deriving(command.args(discard.then_some("--allow-discards"))).map(Into::into)
}

/// Extends a volume's file. Unless it is sparse, its space is reserved.
pub(super) fn extend(file: &File, data_size: u64, sparse: bool) -> Result<()> {
    let (old, new) = (file.metadata()?.len(), HEADER_SIZE + data_size);
    if new <= old {
        return Ok(());
    }
    if !sparse {
        // Trying anyway would fill the disk for everyone for a moment.
        let space = fstatvfs(file)?;
        let free = space.blocks_available() * space.fragment_size();
        if new - old > free {
            return Err(Exit::Invalid.because(format_args!(
                "no space left: {} MiB are needed and {} MiB are free; free some, or choose a smaller size",
                (new - old) >> 20,
                free >> 20
            )));
        }
        // The length changes in one step afterwards, so that a crash leaves whole sectors.
        if let Err(error) =
            fallocate(file, FallocateFlags::FALLOC_FL_KEEP_SIZE, old as i64, (new - old) as i64)
        {
            file.set_len(old)?;
            return Err(error)
                .context("cannot reserve the volume's space; sparse=true does without");
        }
    }
    file.set_len(new).and_then(|()| file.sync_all()).context("cannot extend the volume's file")
}

impl Filesystem {
    /// Neither discards, which would give the reserved space back.
    pub(super) fn make(self, device: &Path) -> Result<()> {
        let (program, options): (_, &[_]) = match self {
            Self::Ext4 => (
                "mkfs.ext4",
                &["-q", "-F", "-m0", "-Enodiscard,lazy_itable_init=1,lazy_journal_init=1"],
            ),
            Self::Xfs => ("mkfs.xfs", &["-q", "-f", "-K"]),
        };
        run(Command::new(program).args(options).arg(device)).map(drop)
    }

    pub(super) fn grow(self, device: &Path, mount_point: &Path) -> Result<()> {
        match self {
            Self::Ext4 => run(Command::new("resize2fs").arg(device)),
            Self::Xfs => run(Command::new("xfs_growfs").arg(mount_point)),
        }
        .map(drop)
    }
}

pub(super) fn mount(
    device: &Path,
    mount_point: &Path,
    filesystem: Option<Filesystem>,
    discard: bool,
) -> Result<()> {
    super::private_folder(mount_point)?;
    let mut command = Command::new("mount");
    command
        .args(filesystem.map(|known| if known == Filesystem::Ext4 { "-text4" } else { "-txfs" }));
    run(command.args(discard.then_some("-odiscard")).args([device, mount_point])).map(drop)
}

/// Does nothing if nothing is mounted there.
pub(super) fn unmount(mount_point: &Path) -> Result<()> {
    match nix::mount::umount(mount_point) {
        Ok(()) | Err(nix::Error::EINVAL | nix::Error::ENOENT) => {}
        Err(error) => return Err(error).context("cannot unmount the volume"),
    }
    // With no folder there, nothing can be written to the host in the volume's place.
    let _ = std::fs::remove_dir(mount_point);
    Ok(())
}
