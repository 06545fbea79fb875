//! Keeping this process from opening block devices for a moment, with a control group's device filter.

use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};

use nix::errno::Errno;

use super::control_group;

const PROG_LOAD: libc::c_int = 5;
const LINK_CREATE: libc::c_int = 28;
const PROG_TYPE_CGROUP_DEVICE: u32 = 15;
const ATTACH_CGROUP_DEVICE: u32 = 6;
const GET_CURRENT_PID_TGID: i32 = 14;
/// `BPF_DEVCG_ACC_READ` above `BPF_DEVCG_DEV_BLOCK`.
const READ_BLOCK_DEVICE: i32 = 2 << 16 | 1;

/// `struct bpf_insn`, whose registers share a byte: the source above the destination.
#[repr(C)]
struct Instruction(u8, u8, i16, i32);

/// The start of `union bpf_attr`, for `BPF_PROG_LOAD`.
#[repr(C)]
struct Load {
    program_type: u32,
    count: u32,
    instructions: u64,
    license: u64,
}

/// The same for `BPF_LINK_CREATE`.
#[repr(C)]
struct Link {
    program: i32,
    control_group: i32,
    attach_type: u32,
}

/// Until the descriptor is closed, no thread of this process can open a block device only for
/// reading, and nor can the kernel on its behalf. This process must be in the host's PID namespace.
pub fn refuse_to_read_block_devices() -> io::Result<OwnedFd> {
    let groups = control_group::own_and_ancestors();
    let group = File::open(groups.first().ok_or(io::ErrorKind::NotFound)?)?;
    let program = [
        Instruction(0x61, 0x16, 0, 0), // r6 = the kind of access
        Instruction(0x85, 0x00, 0, GET_CURRENT_PID_TGID),
        Instruction(0xbf, 0x07, 0, 0),  // r7 = r0
        Instruction(0x77, 0x07, 0, 32), // r7 = the process
        Instruction(0xb7, 0x00, 0, 1),  // r0 = allow
        Instruction(0x55, 0x07, 2, std::process::id() as i32), // if r7 is another, return
        Instruction(0x55, 0x06, 1, READ_BLOCK_DEVICE), // if r6 is another, return
        Instruction(0xb7, 0x00, 0, 0),  // r0 = refuse
        Instruction(0x95, 0x00, 0, 0),  // return r0
    ];
    let load = Load {
        program_type: PROG_TYPE_CGROUP_DEVICE,
        count: program.len() as u32,
        instructions: program.as_ptr() as u64,
        license: c"Dual MIT/GPL".as_ptr() as u64,
    };
    // SAFETY: the instructions and the license outlive the call, which only reads them.
    let loaded = unsafe { bpf(PROG_LOAD, &load) }?;
    let (program, control_group) = (loaded.as_raw_fd(), group.as_raw_fd());
    // SAFETY: the attributes point to no memory.
    unsafe { bpf(LINK_CREATE, &Link { program, control_group, attach_type: ATTACH_CGROUP_DEVICE }) }
}

/// # Safety
///
/// `attributes` must be those of `command`, which must return a new descriptor.
unsafe fn bpf<T>(command: libc::c_int, attributes: &T) -> io::Result<OwnedFd> {
    // SAFETY: the caller vouches for the attributes, and the descriptor is ours alone.
    unsafe {
        let result = libc::syscall(libc::SYS_bpf, command, attributes, size_of::<T>());
        Ok(OwnedFd::from_raw_fd(Errno::result(result)? as i32))
    }
}
