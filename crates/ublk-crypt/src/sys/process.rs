//! Processes and threads.

use std::fs::{self, File};
use std::io;
use std::os::fd::{AsFd, BorrowedFd, FromRawFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::time::Duration;

use nix::errno::Errno;
use nix::sys::resource::{UsageWho, getrusage};
use nix::sys::signal::{SigSet, Signal};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use nix::sys::wait::{Id, WaitPidFlag, WaitStatus, waitid};
use nix::unistd::{SysconfVar, sysconf};
use rustix::process::{
    Pid, PidfdFlags, PidfdGetfdFlags, pidfd_getfd, pidfd_open, pidfd_send_signal,
};

use super::wait::first_ready;

/// A handle that cannot come to mean another process. It is readable once the process has ended.
pub struct Process {
    pub pid: u32,
    handle: OwnedFd,
}

impl Process {
    pub fn open(pid: u32) -> io::Result<Self> {
        let number = Pid::from_raw(pid as i32).ok_or(io::ErrorKind::InvalidInput)?;
        Ok(Self { pid, handle: pidfd_open(number, PidfdFlags::empty())? })
    }

    /// Does nothing if the process has ended.
    pub fn signal(&self, signal: Signal) {
        let signal = rustix::process::Signal::from_named_raw(signal as i32).expect("it has a name");
        let _ = pidfd_send_signal(&self.handle, signal);
    }

    pub fn has_ended(&self) -> bool {
        self.ends_within(Some(Duration::ZERO))
    }

    pub fn ends_within(&self, limit: Option<Duration>) -> bool {
        matches!(first_ready(&[Some(self.as_fd())], limit), Ok(Some(_)))
    }

    /// Reaps the process if it is a child that has ended.
    pub fn reap(&self) -> Option<WaitStatus> {
        waitid(Id::PIDFd(self.as_fd()), WaitPidFlag::WEXITED | WaitPidFlag::WNOHANG).ok()
    }

    /// Duplicates of its descriptors, which share their locks. It takes a debugger's rights.
    pub fn copy_descriptors(&self) -> io::Result<Vec<File>> {
        let entries = fs::read_dir(format!("/proc/{}/fd", self.pid))?.flatten();
        let numbers = entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok());
        let copies = numbers.map(|number| pidfd_getfd(self, number, PidfdGetfdFlags::empty()));
        // It may close one meanwhile.
        copies
            .filter(|copy| !matches!(copy, Err(rustix::io::Errno::BADF)))
            .map(|copy| Ok(copy?.into()))
            .collect()
    }
}

impl AsFd for Process {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.handle.as_fd()
    }
}

/// Blocks `signals` in this thread and those it starts, and delivers them as a descriptor.
pub fn catch_signals(signals: &[Signal]) -> nix::Result<SignalFd> {
    let set: SigSet = signals.iter().copied().collect();
    set.thread_block()?;
    SignalFd::with_flags(&set, SfdFlags::SFD_CLOEXEC | SfdFlags::SFD_NONBLOCK)
}

/// Keeps this thread's allocations from waiting on writeback, which may be waiting on this thread.
/// New threads and children inherit it.
pub fn become_io_flusher() -> nix::Result<()> {
    const PR_SET_IO_FLUSHER: libc::c_int = 57;
    // SAFETY: the call takes only integers.
    Errno::result(unsafe { libc::prctl(PR_SET_IO_FLUSHER, 1usize, 0usize, 0usize, 0usize) })
        .map(drop)
}

/// glibc gives each thread a heap of its own, which threads that hardly allocate do not need.
pub fn share_one_heap() {
    // SAFETY: the call takes only integers.
    unsafe { libc::mallopt(libc::M_ARENA_MAX, 1) };
}

/// Gives this thread, but none that it starts, the lowest real-time priority, or takes it away.
pub fn set_realtime(realtime: bool) -> nix::Result<()> {
    let policy =
        if realtime { libc::SCHED_FIFO } else { libc::SCHED_OTHER } | libc::SCHED_RESET_ON_FORK;
    // SAFETY: the call only reads its parameter.
    Errno::result(unsafe {
        libc::sched_setscheduler(0, policy, &libc::sched_param { sched_priority: realtime.into() })
    })
    .map(drop)
}

pub fn sleeps_of_this_thread() -> u64 {
    getrusage(UsageWho::RUSAGE_THREAD).map_or(0, |usage| usage.voluntary_context_switches() as u64)
}

/// Takes ownership of a descriptor that the parent left open and named in an argument.
pub fn inherited_descriptor(number: i32) -> io::Result<OwnedFd> {
    // SAFETY: the call takes only integers, and proves that the descriptor is open.
    Errno::result(unsafe { libc::fcntl(number, libc::F_SETFD, libc::FD_CLOEXEC) })?;
    // SAFETY: the caller asks once, before it opens anything that could have this number.
    Ok(unsafe { OwnedFd::from_raw_fd(number) })
}

/// Keeps what our own parent left open, such as a pipe that it waits on, from reaching a daemon.
pub fn close_inherited_on_exec() {
    // SAFETY: the call takes only integers, and closes nothing in this process.
    unsafe { libc::syscall(libc::SYS_close_range, 3, u32::MAX, libc::CLOSE_RANGE_CLOEXEC) };
}

pub fn has_own_pid_namespace() -> bool {
    /// The kernel fixes the inode number of the first one.
    const HOST: u64 = 0xefff_fffc;
    fs::metadata("/proc/self/ns/pid").is_ok_and(|namespace| namespace.ino() != HOST)
}

pub fn page_size() -> usize {
    sysconf(SysconfVar::PAGE_SIZE).ok().flatten().expect("Linux has a page size") as usize
}
