//! Leaving a container, so that a volume outlives it.
//!
//! When a container stops, every process in its PID namespace or control group is killed. A ublk
//! disk would then hold the host's I/O for a server that never comes.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use nix::sched::{CloneFlags, setns, unshare};
use nix::sys::memfd::{MFdFlags, memfd_create};

use super::error::{Error, Result};
use super::launch::THIS_PROGRAM;
use crate::error::IoContext;
use crate::sys::ExactPath;
use crate::sys::file::{FileId, path_of};
use crate::sys::mounts::Mount;
use crate::sys::process::Process;
use crate::sys::process::has_own_pid_namespace;

const HOST_ROOT: &str = "/proc/1/root";
/// The host, as seen from a container that shares its PID namespace.
pub struct Host {
    own_mounts: Vec<Mount>,
    mounts: Vec<Mount>,
}

impl Host {
    /// `None` unless we have both a mount namespace and a root folder that are not process 1's. So
    /// neither a chroot nor a sandboxed service counts as a container.
    pub fn around_container() -> Option<Self> {
        let namespace = |process| FileId::at(format!("/proc/{process}/ns/mnt").as_ref());
        if namespace("self") == namespace("1") || has_own_pid_namespace() {
            return None;
        }
        // Unlike process 1's namespace, its mounts can be seen without privilege.
        let (own_mounts, mounts) = (Mount::all_of("self").ok()?, Mount::all_of("1").ok()?);
        let own_root = Mount::holding(&own_mounts, "/".as_ref())?;
        let root = Mount::holding(&mounts, "/".as_ref())?;
        let contained = (own_root.device, &own_root.root) != (root.device, &root.root)
            && !mounts.iter().any(|mount| mount.id == own_root.id);
        contained.then_some(Self { own_mounts, mounts })
    }

    pub fn is_within_reach(&self) -> bool {
        Path::new(HOST_ROOT).exists()
    }

    /// How to reach one of the host's paths from here. Without the right to, it is our own.
    pub fn view_of(path: &Path) -> PathBuf {
        match Self::around_container() {
            Some(host) if host.is_within_reach() => through_host_root(path),
            _ => path.to_owned(),
        }
    }

    /// The host's name for one of our paths.
    pub fn path_to(&self, path: &Path) -> Result<ExactPath> {
        let real = fs::canonicalize(path).doing(path.display())?;
        let id = FileId::at(&real);
        let node = id.and_then(FileId::in_sysfs).and_then(|folder| {
            let properties = fs::read_to_string(folder.join("uevent")).ok()?;
            let name = properties.lines().find_map(|line| line.strip_prefix("DEVNAME="))?;
            Some(Path::new("/dev").join(name))
        });
        let own = Mount::holding(&self.own_mounts, &real);
        let under = |mount: &Mount| {
            let own =
                own.filter(|own| own.device == mount.device && own.mount_point != Path::new("/"))?;
            let in_filesystem = own.root.join(real.strip_prefix(&own.mount_point).ok()?);
            let path = mount.mount_point.join(in_filesystem.strip_prefix(&mount.root).ok()?);
            Some(path.components().collect::<PathBuf>())
        };
        let mut candidates = node.into_iter().chain(self.mounts.iter().filter_map(under));
        let found = candidates.find(|candidate| FileId::at(&through_host_root(candidate)) == id);
        found.map(Into::into).ok_or_else(|| Error::NotOnHost(path.to_owned()))
    }

    /// Moves this thread into the host's namespaces. Returns a copy of this program that does not
    /// depend on the container's files.
    pub fn enter(&self) -> io::Result<File> {
        // Volumes that are opened by one copy share it.
        let program = match fs::read_link(THIS_PROGRAM)?.to_string_lossy().starts_with("/memfd:") {
            true => File::open(THIS_PROGRAM)?,
            false => copy_to_memory(THIS_PROGRAM.as_ref())?,
        };
        let namespaces = CloneFlags::CLONE_NEWNS
            | CloneFlags::CLONE_NEWNET
            | CloneFlags::CLONE_NEWIPC
            | CloneFlags::CLONE_NEWUTS
            | CloneFlags::CLONE_NEWCGROUP;
        unshare(CloneFlags::CLONE_FS)?;
        setns(Process::open(1)?, namespaces).doing("cannot enter the host's namespaces")?;
        Ok(program)
    }
}

/// A copy of a program that depends on no filesystem.
pub fn copy_to_memory(program: &Path) -> io::Result<File> {
    let mut copy = File::from(memfd_create(c"ublk-crypt", MFdFlags::MFD_CLOEXEC)?);
    io::copy(&mut File::open(program)?, &mut copy)?;
    // What is open for writing cannot be run.
    File::open(path_of(&copy))
}

fn through_host_root(path: &Path) -> PathBuf {
    Path::new(HOST_ROOT).join(path.strip_prefix("/").unwrap_or(path))
}

/// Moves a process to the top of every hierarchy. We must be in the host's namespaces.
pub fn leave_control_groups(pid: u32) -> io::Result<()> {
    let mounts = Mount::all_of("self")?;
    let is_top = |mount: &&Mount| {
        mount.filesystem.starts_with("cgroup")
            && mount.root == Path::new("/")
            && mount.mount_point.starts_with("/sys")
    };
    mounts.iter().filter(is_top).try_for_each(|mount| {
        fs::write(mount.mount_point.join("cgroup.procs"), pid.to_string())
            .doing("cannot leave the control group")
    })
}
