//! Commands on /dev/ublk-control.
//!
//! These use libublk's bindings, but not its controller: that can start a disk only for its own
//! process, and cannot give up on a command whose server has died.

use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Duration;

use io_uring::{IoUring, opcode, squeue, types};
use libublk_rs_sys::{self as ublk, ublksrv_ctrl_cmd};
use nix::errno::Errno;

use crate::error::IoContext;
use crate::frontend::error::{Error, Result};
use crate::queue;
use crate::sys::cpus::CpuMask;
use crate::sys::{first_ready, retry_for};

const PATH: &str = "/dev/ublk-control";
pub(super) const ANY_ID: u32 = u32::MAX;

/// Loads the driver if need be, and says what to do if it cannot be used.
pub fn check_driver() -> Result<()> {
    if !Path::new(PATH).exists() {
        let _ = Command::new("modprobe").arg("ublk_drv").stderr(Stdio::null()).status();
    }
    open().map_err(|error| match error.kind() {
        io::ErrorKind::PermissionDenied => Error::NeedsRoot,
        _ => Error::NoDriver,
    })?;
    IoUring::new(1).map_err(queue::Error::from_setup)?;
    Ok(())
}

pub(super) fn driver_features() -> Result<u64> {
    let mut features = 0u64;
    exchange(ublk::UBLK_U_CMD_GET_FEATURES, ANY_ID, 0, &mut features)
        .doing("cannot query the ublk driver; Linux 6.6 or later is needed")?;
    Ok(features)
}

fn open() -> io::Result<File> {
    File::options().read(true).write(true).open(PATH)
}

/// Plain data that the driver may read or overwrite.
///
/// # Safety
///
/// Every bit pattern must be a valid value.
pub(super) unsafe trait Payload {}
// SAFETY: integers only.
unsafe impl Payload for u64 {}
// SAFETY: integers only.
unsafe impl Payload for CpuMask {}
// SAFETY: integers only.
unsafe impl Payload for ublk::ublksrv_ctrl_dev_info {}
// SAFETY: integers only.
unsafe impl Payload for ublk::ublk_params {}

/// A command with a buffer. These never wait for a server.
pub(super) fn exchange<T: Payload>(
    op: u32,
    id: u32,
    data: u64,
    payload: &mut T,
) -> nix::Result<()> {
    let (addr, len) = (&raw mut *payload as u64, size_of::<T>() as u16);
    // SAFETY: with nothing to make it give up, `run` returns only once the driver is done.
    unsafe {
        run(
            op,
            ublksrv_ctrl_cmd { dev_id: id, data: [data], addr, len, ..Default::default() },
            None,
            None,
        )
    }
}

/// A command that may wait. It is abandoned after `limit`, or when `unless` becomes readable.
pub(super) fn order(
    op: u32,
    id: u32,
    data: u64,
    unless: Option<BorrowedFd<'_>>,
    limit: Option<Duration>,
) -> nix::Result<()> {
    // SAFETY: the command points to no memory.
    unsafe {
        run(op, ublksrv_ctrl_cmd { dev_id: id, data: [data], ..Default::default() }, unless, limit)
    }
}

/// Repeats a command for as long as it fails for lack of a thread, a descriptor or memory.
pub(super) fn despite_shortage<T>(mut command: impl FnMut() -> nix::Result<T>) -> nix::Result<T> {
    let attempt = || match command() {
        Err(Errno::EAGAIN | Errno::EMFILE | Errno::ENFILE | Errno::ENOMEM) => None,
        outcome => Some(outcome),
    };
    retry_for(Duration::MAX, attempt).expect("there is no limit")
}

/// Returns only once the kernel has stopped running `command`, even if that was abandoned. It gets a
/// thread of its own, since a thread does not end before its io_uring workers do.
pub(super) fn outlasting(command: impl Fn() -> nix::Result<()> + Sync) -> nix::Result<()> {
    std::thread::scope(|scope| {
        // The stack is small because a keeper's memory is locked.
        let spawn =
            || std::thread::Builder::new().stack_size(64 << 10).spawn_scoped(scope, &command);
        let thread = despite_shortage(|| spawn().map_err(|_| Errno::EAGAIN))?;
        thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    })
}

unsafe fn run(
    op: u32,
    command: ublksrv_ctrl_cmd,
    unless: Option<BorrowedFd<'_>>,
    limit: Option<Duration>,
) -> nix::Result<()> {
    let errno = |error: io::Error| Errno::from_raw(error.raw_os_error().unwrap_or(libc::EIO));
    let control = open().map_err(errno)?;
    // Dropping the ring interrupts the command.
    let mut ring = IoUring::<squeue::Entry128>::builder().build(1).map_err(errno)?;
    let mut bytes = [0; 80];
    // SAFETY: the command fits in the array, and the caller vouches for what it points to.
    unsafe {
        bytes
            .as_mut_ptr()
            .cast::<ublksrv_ctrl_cmd>()
            .write_unaligned(ublksrv_ctrl_cmd { queue_id: u16::MAX, ..command });
        let entry = opcode::UringCmd80::new(types::Fd(control.as_raw_fd()), op).cmd(bytes).build();
        ring.submission().push(&entry).expect("the ring is empty");
    }
    ring.submit().map_err(errno)?;
    loop {
        if let Some(completion) = ring.completion().next() {
            return match -completion.result() {
                ..=0 => Ok(()),
                // The ring could not start a thread to run the command.
                libc::ECANCELED => Err(Errno::EAGAIN),
                errno => Err(Errno::from_raw(errno)),
            };
        }
        // SAFETY: the ring outlives the borrow.
        let completions = unsafe { BorrowedFd::borrow_raw(ring.as_raw_fd()) };
        match first_ready(&[Some(completions), unless], limit) {
            Ok(None) => return Err(Errno::ETIMEDOUT),
            Ok(Some(1)) => return Err(Errno::ESRCH),
            Ok(Some(_)) | Err(_) => {}
        }
    }
}
