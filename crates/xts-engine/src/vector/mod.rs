//! The back ends on a CPU's own AES instructions: one XTS loop (`sectors`) and one key schedule,
//! over each architecture's way to cipher a group of blocks (`group`).

#[cfg(target_arch = "aarch64")]
mod arm;
mod group;
mod keys;
mod schedule;
mod sectors;
#[cfg(target_arch = "x86_64")]
mod x86;

pub(crate) use keys::Keys;
