//! What the XTS loop asks of an architecture: to cipher one group of blocks after another.
//!
//! The boundary is a group and not an AES round, because x86 adds a round's key last and Arm adds
//! it first, so the two fold tweaks into different keys.

use super::schedule::{Block, RoundKeys};
use crate::pass::MIN_SECTOR;

/// A group fills this many registers, enough to hide the latency of an AES round.
pub(super) const REGISTERS: usize = 8;
/// The loop takes this many bytes at a time: one, two or four groups, all in one sector.
pub(super) const UNIT: usize = MIN_SECTOR;
/// The most sector numbers that are encrypted together.
pub(super) const MAX_BATCH: usize = 4;
/// `x^128` in the field: what a bit shifted out at the top of a tweak adds at the bottom.
pub(super) const POLYNOMIAL: u64 = 0x87;

/// Repeats the body for each register. A loop that the compiler chose not to unroll would move
/// the whole group from registers to the stack.
macro_rules! each_register {
    ($register:ident => $body:expr) => {
        each_register!($register => $body; 0 1 2 3 4 5 6 7)
    };
    ($register:ident => $body:expr; $($index:literal)*) => {$({
        let $register: usize = $index;
        $body;
    })*};
}

pub(super) use each_register;

/// The memory of one unit.
#[derive(Clone, Copy)]
pub(super) struct Unit {
    pub source: *const u8,
    pub target: *mut u8,
    /// How far ahead to prefetch: [`GroupCipher::PREFETCH_DISTANCE`], or zero near the end.
    #[cfg_attr(target_arch = "aarch64", expect(dead_code, reason = "only x86 prefetches"))]
    pub lead: usize,
}

/// Ciphers consecutive groups with one key size and direction, and carries their tweaks along.
///
/// # Safety
///
/// Every method needs the CPU features of the implementing type, and valid pointers. The keys and
/// the scratch space must outlive it.
pub(super) trait GroupCipher {
    const ENCRYPT: bool;
    /// Blocks per register.
    const LANES: usize;
    /// How many sector numbers it encrypts together: 1, 2 or [`MAX_BATCH`].
    const BATCH: usize = Self::LANES;
    /// Whether it must be given the first tweak of every unit, and not only of every sector.
    const RESTARTS_EACH_UNIT: bool = false;
    /// In bytes.
    const PREFETCH_DISTANCE: usize = 0;

    /// One block's tweak.
    type Tweak: Copy;
    /// Memory for tweaks that do not fit in registers.
    type Scratch;

    /// Stores the first tweaks of `BATCH` sectors, whose numbers are `step` apart.
    unsafe fn encrypt_numbers(keys: *const RoundKeys, first: u64, step: u64, target: *mut Block);
    unsafe fn load_tweak(source: *const Block) -> Self::Tweak;
    /// The tweak that comes one group later.
    unsafe fn skip_group(tweak: Self::Tweak) -> Self::Tweak;
    /// Asks for the memory of a unit that will soon be needed.
    unsafe fn prefetch(_source: *const u8, _target: *mut u8) {}

    /// For the group that starts with `tweak`.
    unsafe fn new(keys: *const RoundKeys, tweak: Self::Tweak, scratch: *mut Self::Scratch) -> Self;
    /// Ciphers a unit's `group`th group, loading each block once and storing only its result.
    /// Between the rounds it makes the next group's tweaks, from `restart` if there is one.
    unsafe fn cipher_group(&mut self, unit: Unit, group: usize, restart: Option<Self::Tweak>);
}
