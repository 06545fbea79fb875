//! Processes and threads.

use std::fs::{self, File};
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::sync::Mutex;
use std::time::Duration;

use nix::errno::Errno;
use nix::fcntl::{FcntlArg, FdFlag, fcntl};
use nix::sched::{CloneFlags, clone};
use nix::sys::resource::{UsageWho, getrusage};
use nix::sys::signal::{SigSet, Signal};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use nix::sys::wait::{Id, WaitPidFlag, WaitStatus, waitid, waitpid};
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
    let policy = if realtime { libc::SCHED_FIFO } else { libc::SCHED_OTHER };
    set_scheduler(0, policy | libc::SCHED_RESET_ON_FORK, realtime.into())
}

/// The same for all of a process's threads, and for those that they start. They take turns on a CPU.
/// Some control groups forbid it, and then nothing changes.
pub fn set_realtime_of_process(pid: u32, realtime: bool) {
    let policy = if realtime { libc::SCHED_RR } else { libc::SCHED_OTHER };
    let threads = fs::read_dir(format!("/proc/{pid}/task")).into_iter().flatten().flatten();
    for thread in threads.filter_map(|entry| entry.file_name().to_str()?.parse().ok()) {
        _ = set_scheduler(thread, policy, realtime.into());
    }
}

fn set_scheduler(
    thread: libc::pid_t,
    policy: libc::c_int,
    priority: libc::c_int,
) -> nix::Result<()> {
    let parameter = libc::sched_param { sched_priority: priority };
    // SAFETY: the call only reads its parameter.
    Errno::result(unsafe { libc::sched_setscheduler(thread, policy, &parameter) }).map(drop)
}

pub fn sleeps_of_this_thread() -> u64 {
    getrusage(UsageWho::RUSAGE_THREAD).map_or(0, |usage| usage.voluntary_context_switches() as u64)
}

/// Takes ownership of a descriptor that the parent left open and named, and refuses any other.
///
/// Whatever this program opens is closed on exec, and whatever it inherited is not. Taking a
/// descriptor sets that flag, so none can get a second owner.
pub fn inherited_descriptor(number: i32) -> io::Result<OwnedFd> {
    static ONE_AT_A_TIME: Mutex<()> = Mutex::new(());
    let _turn = ONE_AT_A_TIME.lock();
    // SAFETY: the call takes only integers, and changes nothing.
    let flags = unsafe { libc::fcntl(number, libc::F_GETFD) };
    if number <= libc::STDERR_FILENO || flags != 0 {
        return Err(io::Error::other(format!(
            "descriptor {number} was not passed to this program"
        )));
    }
    // SAFETY: it is open, and is neither a standard descriptor nor one that has an owner.
    let descriptor = unsafe { OwnedFd::from_raw_fd(number) };
    fcntl(&descriptor, FcntlArg::F_SETFD(FdFlag::FD_CLOEXEC))?;
    Ok(descriptor)
}

/// Runs `call` in a process that has no descriptor but `file`, or on this thread if that fails. It
/// shares our memory, so `call` must take no lock and must not allocate.
///
/// A thread that waits for a disk cannot be killed. If it were one of ours, then this process could not
/// end before the disk answered. If it had our locks and sockets, nobody could take our place.
pub fn in_own_process(file: &File, call: fn(&File) -> io::Result<()>) -> io::Result<()> {
    let (mut outcome, mut stack) = (None, vec![0; 64 << 10]);
    let alone = Box::new(|| {
        let kept = file.as_raw_fd() as u32;
        // SAFETY: the process has a table of its own, so no other loses a descriptor. `call` captures
        // nothing, and the process ends when it returns.
        unsafe {
            libc::syscall(libc::SYS_close_range, kept + 1, u32::MAX, 0);
            kept.checked_sub(1).map(|below| libc::syscall(libc::SYS_close_range, 0, below, 0));
        }
        outcome = Some(call(file));
        0
    });
    // SAFETY: this thread sleeps until the process ends, which so has the closure, the stack and this
    // thread's locals to itself. If we end first, the memory lasts as long as the process does.
    let child =
        unsafe { clone(alone, &mut stack, CloneFlags::CLONE_VM | CloneFlags::CLONE_VFORK, None) };
    _ = child.and_then(|child| waitpid(child, Some(WaitPidFlag::__WALL)));
    outcome.unwrap_or_else(|| call(file))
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

#[cfg(test)]
mod tests {
    use std::os::fd::IntoRawFd;

    use super::*;

    #[test]
    fn only_a_descriptor_that_has_no_owner_is_taken() {
        let own = File::open("/dev/null").unwrap();
        for number in [-1, 0, 2, own.as_raw_fd(), i32::MAX] {
            assert!(inherited_descriptor(number).is_err(), "{number}");
        }
        let inherited = nix::unistd::dup(&own).unwrap().into_raw_fd();
        let _taken = inherited_descriptor(inherited).unwrap();
        assert!(inherited_descriptor(inherited).is_err());
    }

    #[test]
    fn a_call_in_its_own_process_has_one_descriptor_and_returns_its_error() {
        let outcome = in_own_process(&File::open("/dev/null").unwrap(), |file| {
            // SAFETY: the call takes only integers, and changes nothing.
            let is_open = |number| unsafe { libc::fcntl(number, libc::F_GETFD) } >= 0;
            let is_alone = (0..1024).all(|number| is_open(number) == (number == file.as_raw_fd()));
            let is_first_thread = nix::unistd::gettid() == nix::unistd::getpid();
            if is_alone && is_first_thread { Err(Errno::EDOM.into()) } else { Ok(()) }
        });
        assert_eq!(outcome.unwrap_err().raw_os_error(), Some(libc::EDOM));
    }
}
