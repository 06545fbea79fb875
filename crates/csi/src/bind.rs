//! Bind mounts, by which a pod gets a volume's folder or its device node.

use std::ffi::CString;
use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use nix::errno::Errno;
use nix::mount::{MntFlags, umount2};
use nix::sys::statvfs::{FsFlags, statvfs};
use ublk_crypt::error::IoContext;
use ublk_crypt::sys::file::FileId;
use ublk_crypt::sys::mounts::Mount;
use ublk_crypt::volumes::{self, VolumeLock};

use crate::error::{Error, Result};

/// Kubelet makes the folder that holds a target. If we cannot see it, a mount there would stay in
/// our own container, and the pod would get a bare folder of the node and write plaintext to it.
pub fn check_seen_by_kubelet(target: &Path) -> Result<()> {
    match target.parent().is_some_and(Path::is_dir) {
        true => Ok(()),
        false => Err(Error::KubeletFolderUnseen(target.into())),
    }
}

/// Makes `target` too, but never its parent. Succeeds if it is bound in the same way already.
pub fn bind(source: &Path, target: &Path, read_only: bool) -> Result<()> {
    if is_mount_point(target)? {
        let wanted = read_only || is_read_only(source)?;
        return match FileId::at(target) == FileId::at(source) && is_read_only(target)? == wanted {
            true => Ok(()),
            false => Err(Error::TargetTaken(target.into())),
        };
    }
    match source.is_dir() {
        true if target.is_dir() => Ok(()),
        true => fs::create_dir(target),
        false => File::options().append(true).create(true).open(target).map(drop),
    }
    .and_then(|()| attach_copy(source, target, read_only))
    .doing(format_args!("cannot mount at {}", target.display()))?;
    Ok(())
}

/// In one step. A later change to read-only would not propagate from our container to kubelet.
fn attach_copy(source: &Path, target: &Path, read_only: bool) -> io::Result<()> {
    let [source, target] = [source, target].map(|path| CString::new(path.as_os_str().as_bytes()));
    let (source, target, here, itself) = (source?, target?, libc::AT_FDCWD, c"".as_ptr());
    let attr_set = if read_only { libc::MOUNT_ATTR_RDONLY } else { 0 };
    let attributes = libc::mount_attr { attr_set, attr_clr: 0, propagation: 0, userns_fd: 0 };
    let (change, size) = (&raw const attributes, size_of_val(&attributes));
    // SAFETY: the strings and the attributes outlive the calls, which only read them. `open_tree`
    // returns a new descriptor.
    unsafe {
        use libc::{SYS_mount_setattr, SYS_move_mount, SYS_open_tree, syscall};
        let flags = libc::OPEN_TREE_CLONE | libc::OPEN_TREE_CLOEXEC;
        let copy = Errno::result(syscall(SYS_open_tree, here, source.as_ptr(), flags))?;
        let _closed = OwnedFd::from_raw_fd(copy as i32);
        Errno::result(syscall(SYS_mount_setattr, copy, itself, libc::AT_EMPTY_PATH, change, size))?;
        let flags = libc::MOVE_MOUNT_F_EMPTY_PATH;
        Errno::result(syscall(SYS_move_mount, copy, itself, here, target.as_ptr(), flags))?;
    }
    Ok(())
}

/// Removes `target` too, unless something else has been put in it.
pub fn unbind(target: &Path) -> io::Result<()> {
    let unbind = || {
        while is_mount_point(target)? {
            umount2(target, MntFlags::empty())?;
        }
        match fs::symlink_metadata(target) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
            Ok(found) if found.is_file() && found.len() == 0 => fs::remove_file(target),
            _ => fs::remove_dir(target),
        }
    };
    unbind().doing(format_args!("cannot unmount {}", target.display()))
}

/// This asks nothing of what is mounted there, which may be dead.
pub fn is_mount_point(path: &Path) -> io::Result<bool> {
    let (Some(parent), Some(name)) = (path.parent(), path.file_name()) else { return Ok(false) };
    let Ok(path) = fs::canonicalize(parent).map(|real| real.join(name)) else { return Ok(false) };
    Ok(Mount::all_of("self")?.iter().any(|mount| mount.mount_point == path))
}

fn is_read_only(path: &Path) -> io::Result<bool> {
    Ok(statvfs(path).doing(path.display())?.flags().contains(FsFlags::ST_RDONLY))
}

/// Where a device node is bound.
fn bindings(device: &Path) -> io::Result<Vec<PathBuf>> {
    let Ok(node) = fs::canonicalize(device) else { return Ok(Vec::new()) };
    let filesystem = node.metadata()?.dev();
    let is_node = |it: &Mount| it.device == filesystem && it.root.file_name() == node.file_name();
    Ok(Mount::all_of("self")?.into_iter().filter(is_node).map(|it| it.mount_point).collect())
}

/// A node that outlived its device would lead to the next volume that is given that number.
pub fn check_node_unbound(volume: &VolumeLock) -> Result<()> {
    match volume.device()? {
        Some(device) if !bindings(&device.path)?.is_empty() => {
            Err(volumes::Error::InUse(volume.name().clone()).into())
        }
        _ => Ok(()),
    }
}

/// A read-only mount does not stop writes through a device node, so the device itself must refuse.
pub fn bind_node(volume: &VolumeLock, target: &Path, read_only: bool) -> Result<()> {
    nix::ioctl_write_ptr_bad!(set_read_only, nix::request_code_none!(0x12, 93), libc::c_int);
    let device = volume.working_device()?.path;
    if !is_mount_point(target)? {
        for other in bindings(&device)? {
            if is_read_only(&other)? != read_only {
                return Err(Error::MixedModes(volume.name().clone()));
            }
        }
        let disk = File::open(&device).doing(device.display())?;
        // SAFETY: BLKROSET reads one integer.
        unsafe { set_read_only(disk.as_raw_fd(), &read_only.into()) }.doing(device.display())?;
    }
    bind(&device, target, read_only)
}
