//! What our processes ask of the kernel for their own safety, and what a server gives up.

use std::collections::BTreeMap;
use std::io;

use caps::{CapSet, Capability};
use nix::sys::mman::{MlockAllFlags, mlockall};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use seccompiler::{BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp};
use seccompiler::{SeccompCondition, SeccompFilter, SeccompRule};

use super::error::{Error, Result};
use crate::sys::file::BLKDISCARD;
use crate::sys::process::{become_io_flusher, share_one_heap};

/// A server can move data on the descriptors that it has, and nothing else.
const SYSTEM_CALLS: &[libc::c_long] = &[
    libc::SYS_io_uring_enter,
    libc::SYS_io_uring_register,
    libc::SYS_pread64,
    libc::SYS_pwrite64,
    libc::SYS_fdatasync,
    libc::SYS_fallocate,
    #[cfg(target_arch = "x86_64")]
    libc::SYS_fadvise64,
    // libc has no name for it there.
    #[cfg(target_arch = "aarch64")]
    223,
    libc::SYS_read,
    libc::SYS_write,
    libc::SYS_writev,
    libc::SYS_accept4,
    libc::SYS_recvmsg,
    libc::SYS_sendmsg,
    libc::SYS_shutdown,
    libc::SYS_close,
    libc::SYS_statx,
    libc::SYS_fstat,
    libc::SYS_newfstatat,
    libc::SYS_ppoll,
    #[cfg(target_arch = "x86_64")]
    libc::SYS_poll,
    libc::SYS_futex,
    libc::SYS_sched_yield,
    libc::SYS_getrusage,
    libc::SYS_clock_gettime,
    libc::SYS_clock_nanosleep,
    libc::SYS_brk,
    libc::SYS_munmap,
    libc::SYS_mremap,
    libc::SYS_madvise,
    libc::SYS_sigaltstack,
    libc::SYS_rt_sigaction,
    libc::SYS_rt_sigprocmask,
    libc::SYS_rt_sigreturn,
    libc::SYS_restart_syscall,
    libc::SYS_getpid,
    libc::SYS_gettid,
    libc::SYS_exit,
    libc::SYS_exit_group,
];

pub(super) fn lift_descriptor_limit() -> nix::Result<()> {
    let (_, most) = getrlimit(Resource::RLIMIT_NOFILE)?;
    setrlimit(Resource::RLIMIT_NOFILE, most, most)
}

/// Only root may, and a VM's disk is no worse off than the VM without it.
pub(super) fn protect_from_oom_killer() {
    let _ = std::fs::write("/proc/self/oom_score_adj", "-1000");
}

/// A process that can neither get memory nor be killed would spin in the kernel for ever.
pub(super) fn offer_to_oom_killer() {
    let _ = std::fs::write("/proc/self/oom_score_adj", "1000");
}

/// For a keeper, whose servers inherit all of this.
pub(super) fn prepare_keeper(serves_kernel: bool) -> Result<()> {
    std::env::set_current_dir("/")?;
    prepare_memory(serves_kernel)?;
    if serves_kernel {
        avoid_reclaim()?;
        // Lets a server without capabilities use the lowest real-time priority, and no other.
        setrlimit(Resource::RLIMIT_RTPRIO, 1, 1)?;
    }
    Ok(())
}

/// Before any thread starts.
pub(super) fn prepare_memory(serves_kernel: bool) -> Result<()> {
    share_one_heap();
    if serves_kernel { stay_resident() } else { Ok(()) }
}

pub(super) fn avoid_reclaim() -> Result<()> {
    become_io_flusher().map_err(|_| Error::NotAnIoFlusher)
}

/// Reading a page back in may need the very disk that this process serves.
fn stay_resident() -> Result<()> {
    // The program is read in now. Stacks and buffers come later, and cost only what is used of them.
    mlockall(MlockAllFlags::MCL_CURRENT)
        .and_then(|()| {
            mlockall(MlockAllFlags::MCL_FUTURE | MlockAllFlags::from_bits_retain(libc::MCL_ONFAULT))
        })
        .map_err(Error::CannotLockMemory)
}

/// Capabilities belong to threads, so each calls this. Locked memory must still be able to grow.
pub(super) fn drop_capabilities() -> io::Result<()> {
    let drop_all = || {
        let mut kept = caps::read(None, CapSet::Effective)?;
        kept.retain(|capability| *capability == Capability::CAP_IPC_LOCK);
        caps::clear(None, CapSet::Inheritable)?;
        caps::set(None, CapSet::Effective, &kept)?;
        caps::set(None, CapSet::Permitted, &kept)
    };
    drop_all().map_err(io::Error::other)
}

/// Confines every thread of this process.
pub(super) fn restrict_system_calls() -> io::Result<()> {
    let restrict = || -> Result<(), seccompiler::Error> {
        let only_if = |argument, comparison, value| {
            let condition =
                SeccompCondition::new(argument, SeccompCmpArgLen::Dword, comparison, value)?;
            SeccompRule::new(vec![condition]).map(|rule| vec![rule])
        };
        let mut rules: BTreeMap<_, _> =
            SYSTEM_CALLS.iter().map(|&call| (call, Vec::new())).collect();
        for call in [libc::SYS_mmap, libc::SYS_mprotect] {
            rules.insert(call, only_if(2, SeccompCmpOp::MaskedEq(libc::PROT_EXEC as u64), 0)?);
        }
        rules.insert(libc::SYS_ioctl, only_if(1, SeccompCmpOp::Eq, BLKDISCARD as _)?);
        let commands =
            [libc::F_GETFD, libc::F_GETFL, libc::F_SETFL, libc::F_OFD_GETLK, libc::F_OFD_SETLK];
        let commands = commands.iter().map(|&command| only_if(1, SeccompCmpOp::Eq, command as u64));
        rules.insert(libc::SYS_fcntl, commands.collect::<Result<Vec<_>, _>>()?.concat());
        rules.insert(libc::SYS_sched_setscheduler, only_if(0, SeccompCmpOp::Eq, 0)?);
        rules.insert(libc::SYS_tgkill, only_if(0, SeccompCmpOp::Eq, std::process::id().into())?);
        let refuse = SeccompAction::Errno(libc::EPERM as u32);
        let filter = SeccompFilter::new(
            rules,
            refuse,
            SeccompAction::Allow,
            std::env::consts::ARCH.try_into()?,
        )?;
        seccompiler::apply_filter_all_threads(&BpfProgram::try_from(filter)?)
    };
    restrict().map_err(io::Error::other)
}
