//! Locks and properties of files and block devices.

use std::fs::{self, File, Metadata, TryLockError};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileExt, FileTypeExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use nix::errno::Errno;
use nix::fcntl::{FcntlArg, fcntl};
use nix::sys::stat::{major, minor};
use serde::{Deserialize, Serialize};

use super::wait::retry_for;

/// The most that an ordinary user may ask of a pipe.
pub const LARGEST_PIPE: usize = 1 << 20;

/// What a path leads to, whichever name or device node was used.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum FileId {
    Block { device: u64 },
    File { device: u64, inode: u64 },
}

impl From<Metadata> for FileId {
    fn from(metadata: Metadata) -> Self {
        match metadata.file_type().is_block_device() {
            true => Self::Block { device: metadata.rdev() },
            false => Self::File { device: metadata.dev(), inode: metadata.ino() },
        }
    }
}

impl FileId {
    pub fn of(file: &File) -> io::Result<Self> {
        Ok(file.metadata()?.into())
    }

    pub fn at(path: &Path) -> Option<Self> {
        fs::metadata(path).ok().map(Self::from)
    }

    /// A block device's folder under /sys.
    pub fn in_sysfs(self) -> Option<PathBuf> {
        let Self::Block { device } = self else { return None };
        Some(format!("/sys/dev/block/{}:{}", major(device), minor(device)).into())
    }
}

/// A path that reaches the same file as the descriptor, even after a rename.
pub fn path_of(descriptor: &impl AsRawFd) -> PathBuf {
    format!("/proc/self/fd/{}", descriptor.as_raw_fd()).into()
}

/// A lock file is worth nothing once its last holder has removed it, as the next makes another.
pub fn is_still_at(path: &Path, lock: &File) -> io::Result<bool> {
    Ok(FileId::at(path) == Some(FileId::of(lock)?))
}

/// Takes a shared flock. `None` if an exclusive one is still in the way after `timeout`.
pub fn lock_shared_within(file: &File, timeout: Duration) -> Option<io::Result<()>> {
    retry_for(timeout, || match file.try_lock_shared() {
        Err(TryLockError::WouldBlock) => None,
        outcome => Some(outcome.map_err(Into::into)),
    })
}

/// A lock that belongs to an open file description, and so passes between processes with it.
#[derive(Clone, Copy)]
pub struct ByteLock {
    pub start: i64,
    /// 0 means without end.
    pub len: i64,
}

impl ByteLock {
    fn describe(self, kind: libc::c_int) -> libc::flock {
        libc::flock {
            l_type: kind as _,
            l_whence: libc::SEEK_SET as _,
            l_start: self.start,
            l_len: self.len,
            l_pid: 0,
        }
    }

    /// Returns false if another description's lock is in the way.
    pub fn try_take(self, file: &File, exclusive: bool) -> io::Result<bool> {
        let kind = if exclusive { libc::F_WRLCK } else { libc::F_RDLCK };
        granted(fcntl(file, FcntlArg::F_OFD_SETLK(&self.describe(kind))))
    }

    pub fn release(self, file: &File) -> io::Result<()> {
        Ok(fcntl(file, FcntlArg::F_OFD_SETLK(&self.describe(libc::F_UNLCK))).map(drop)?)
    }

    pub fn would_conflict(self, file: &File, exclusive: bool) -> io::Result<bool> {
        Ok(self
            .conflict_with(file, if exclusive { libc::F_WRLCK } else { libc::F_RDLCK })?
            .is_some())
    }

    fn conflict(self, file: &File) -> io::Result<Option<libc::flock>> {
        self.conflict_with(file, libc::F_WRLCK)
    }

    fn conflict_with(self, file: &File, kind: libc::c_int) -> io::Result<Option<libc::flock>> {
        let mut lock = self.describe(kind);
        fcntl(file, FcntlArg::F_OFD_GETLK(&mut lock))?;
        Ok((lock.l_type != libc::F_UNLCK as libc::c_short).then_some(lock))
    }

    /// Where another's lock on these bytes starts.
    pub fn start_of_conflict(self, file: &File) -> io::Result<Option<i64>> {
        Ok(self.conflict(file)?.map(|lock| lock.l_start))
    }

    /// Takes the lock for this process and not for the description, so that others can learn from
    /// the kernel who holds it. Closing any descriptor of the file lets go of it.
    pub fn try_take_as_process(self, file: &File) -> io::Result<bool> {
        granted(fcntl(file, FcntlArg::F_SETLK(&self.describe(libc::F_WRLCK))))
    }

    pub fn holder(self, file: &File) -> io::Result<Option<LockHolder>> {
        Ok(self.conflict(file)?.map(|lock| match lock.l_pid {
            ..0 => LockHolder::Description,
            0 => LockHolder::OutOfSight,
            pid => LockHolder::Process(pid as u32),
        }))
    }

    pub fn is_held_by_another(self, file: &File) -> io::Result<bool> {
        Ok(self.holder(file)?.is_some())
    }

    /// Whether this very description holds the lock.
    pub fn is_held_through(self, file: &File) -> bool {
        let end =
            if self.len == 0 { "EOF".into() } else { (self.start + self.len - 1).to_string() };
        let is_this = |line: &str| {
            line.starts_with("lock:") && line.ends_with(&format!(" {} {end}", self.start))
        };
        fs::read_to_string(format!("/proc/self/fdinfo/{}", file.as_raw_fd()))
            .is_ok_and(|info| info.lines().any(is_this))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LockHolder {
    /// With its number in our own PID namespace.
    Process(u32),
    /// A process that has no number in our PID namespace.
    OutOfSight,
    Description,
}

fn granted(outcome: nix::Result<libc::c_int>) -> io::Result<bool> {
    match outcome {
        Ok(_) => Ok(true),
        Err(Errno::EAGAIN | Errno::EACCES) => Ok(false),
        Err(error) => Err(error.into()),
    }
}

/// The alignment that O_DIRECT needs, or `None` if it would fail or quietly be buffered.
pub fn direct_io_alignment(file: &File) -> Option<u32> {
    // SAFETY: `statx` is plain integers, and the call writes only to it.
    let status = unsafe {
        let mut status: libc::statx = std::mem::zeroed();
        libc::statx(
            file.as_raw_fd(),
            c"".as_ptr(),
            libc::AT_EMPTY_PATH,
            libc::STATX_DIOALIGN,
            &mut status,
        );
        status
    };
    match (status.stx_mask & libc::STATX_DIOALIGN, status.stx_dio_offset_align) {
        (0, _) => smallest_direct_read(file),
        (_, 0) => None,
        (_, alignment) => Some(alignment.max(status.stx_dio_mem_align)),
    }
}

/// For the filesystems that do not say, such as Btrfs and FUSE.
fn smallest_direct_read(file: &File) -> Option<u32> {
    let direct =
        File::options().read(true).custom_flags(libc::O_DIRECT).open(path_of(file)).ok()?;
    let mut page = memmap2::MmapMut::map_anon(4096).ok()?;
    let works = |&size: &u32| direct.read_exact_at(&mut page[..size as usize], size.into()).is_ok();
    [512, 4096].into_iter().find(works)
}

/// Starts writing back a range, without waiting for it.
pub fn start_writeback(file: &File, offset: u64, len: u64) -> io::Result<()> {
    sync_range(file, offset, len, libc::SYNC_FILE_RANGE_WRITE)
}

/// Writes back a range and waits for that. A later flush will not report its error again.
pub fn finish_writeback(file: &File, offset: u64, len: u64) -> io::Result<()> {
    use libc::{SYNC_FILE_RANGE_WAIT_AFTER, SYNC_FILE_RANGE_WAIT_BEFORE, SYNC_FILE_RANGE_WRITE};
    let flags = SYNC_FILE_RANGE_WAIT_BEFORE | SYNC_FILE_RANGE_WRITE | SYNC_FILE_RANGE_WAIT_AFTER;
    sync_range(file, offset, len, flags)
}

/// Fails if any writeback has failed since this description was opened or last asked.
pub fn check_writeback(file: &File) -> io::Result<()> {
    sync_range(file, 0, 1, libc::SYNC_FILE_RANGE_WAIT_BEFORE)
}

fn sync_range(file: &File, offset: u64, len: u64, flags: libc::c_uint) -> io::Result<()> {
    // SAFETY: the call takes only integers.
    Errno::result(unsafe {
        libc::sync_file_range(file.as_raw_fd(), offset as i64, len as i64, flags)
    })?;
    Ok(())
}

pub const BLKDISCARD: libc::Ioctl = 0x1277;
const BLKROGET: libc::Ioctl = 0x125e;
const BLKRRPART: libc::Ioctl = 0x125f;
const BLKFLSBUF: libc::Ioctl = 0x1261;

pub fn discard_blocks(device: &File, offset: u64, len: u64) -> nix::Result<()> {
    // SAFETY: the request reads two `u64`s.
    Errno::result(unsafe { libc::ioctl(device.as_raw_fd(), BLKDISCARD, &[offset, len]) }).map(drop)
}

/// Makes `target` share a range of `source`'s blocks, at the same offset.
pub fn clone_range(source: &File, target: &File, range: std::ops::Range<u64>) -> nix::Result<()> {
    let request = libc::file_clone_range {
        src_fd: source.as_raw_fd().into(),
        src_offset: range.start,
        src_length: range.end - range.start,
        dest_offset: range.start,
    };
    // SAFETY: the request only reads its argument.
    Errno::result(unsafe { libc::ioctl(target.as_raw_fd(), libc::FICLONERANGE, &request) })
        .map(drop)
}

/// A read-only block device can still be opened for writing; only the writes fail.
pub fn is_write_protected(device: &File) -> bool {
    let mut protected: libc::c_int = 0;
    // SAFETY: the request writes one `int`, and fails on anything but a block device.
    unsafe { libc::ioctl(device.as_raw_fd(), BLKROGET, &mut protected) };
    protected != 0
}

/// Writes out the cache of a block device, and of a filesystem mounted on it.
pub fn sync_block_device(device: &File) -> io::Result<()> {
    // SAFETY: the request takes no argument.
    Errno::result(unsafe { libc::ioctl(device.as_raw_fd(), BLKFLSBUF, 0) })?;
    device.sync_all()
}

pub fn scan_partitions(disk: &File) -> io::Result<()> {
    // SAFETY: the request takes no argument.
    Ok(Errno::result(unsafe { libc::ioctl(disk.as_raw_fd(), BLKRRPART, 0) }).map(drop)?)
}

/// Keeps all of a file in memory, and out of swap, for as long as the result lives.
pub fn pin_in_memory(file: &File) -> io::Result<memmap2::MmapRaw> {
    let mapping = memmap2::MmapRaw::map_raw(file)?;
    mapping.lock().map(|()| mapping)
}

/// Btrfs would need new space for every overwrite of an empty file without this. Others refuse it.
pub fn overwrite_in_place(file: &File) {
    const NO_COPY_ON_WRITE: libc::c_int = 0x0080_0000;
    let mut flags: libc::c_int = 0;
    // SAFETY: the requests write and read one `int`.
    unsafe {
        if libc::ioctl(file.as_raw_fd(), libc::FS_IOC_GETFLAGS, &mut flags) == 0 {
            libc::ioctl(file.as_raw_fd(), libc::FS_IOC_SETFLAGS, &(flags | NO_COPY_ON_WRITE));
        }
    }
}
