//! The XTS loop, once for every vector width.
//!
//! Block `j` of a sector is masked before and after AES with the tweak `T * x^j` in GF(2^128),
//! where `T`, the sector's *seed*, is its number encrypted under the tweak key.
//!
//! The loop takes a *unit* of 512 bytes at a time, which never straddles a sector. A unit is one,
//! two or four *groups* of eight registers, enough to hide the latency of an AES round. To keep
//! the AES circuits busy, seeds are encrypted one register at a time, at least a sector before they
//! are needed, and the next group's [`Masks`] are made between this group's rounds.

use std::arch::x86_64::{__m128i, _MM_HINT_T0, _mm_prefetch, _mm_setzero_si128};
use std::mem::MaybeUninit;

use super::masks::{Masks, OuterKeys, Scratch};
use super::schedule::{RoundKeys, Schedule};
use crate::{BLOCK_SIZE, MIN_SECTOR};

pub(super) const REGISTERS: usize = 8;
pub(super) const UNIT: usize = MIN_SECTOR;
const CACHE_LINE: usize = 64;
const PREFETCH_DISTANCE: usize = 4096;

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

/// A register of AES blocks, one per lane.
///
/// # Safety
///
/// Every method needs the CPU features of the implementing type, and valid pointers.
pub(super) trait Vector: Copy {
    const LANES: usize;

    unsafe fn load(source: *const u8) -> Self;
    unsafe fn store(self, target: *mut u8);
    /// Puts one block in every lane.
    unsafe fn splat(block: __m128i) -> Self;
    /// Lane `i` holds the number `first + i * step`.
    unsafe fn count(first: u64, step: u64) -> Self;
    unsafe fn xor(self, other: Self) -> Self;
    unsafe fn round<const ENCRYPT: bool>(self, key: Self) -> Self;
    unsafe fn last_round<const ENCRYPT: bool>(self, key: Self) -> Self;
    /// Multiplies lane `i` by `x^(power + i)`, for powers below 8.
    unsafe fn times_rising_powers(self, power: usize) -> Self;
    /// Multiplies every lane by `x^8`.
    unsafe fn times_x8(self) -> Self;
    /// Multiplies every lane by `x^(8 * LANES)`, which moves a tweak on by one group.
    unsafe fn next_group(self) -> Self;
    /// The same value, which the compiler must have computed by this point.
    unsafe fn pinned(self) -> Self;
}

/// # Safety
///
/// The CPU must support `V`, the pointers must be valid, and `offset` and `len` must be multiples
/// of 512. `schedule` is a raw pointer so that the compiler does not copy it whole to the stack.
#[inline(always)]
pub(super) unsafe fn cipher<V: Vector, M: Masks<V>, const ROUNDS: usize, const ENCRYPT: bool>(
    schedule: *const Schedule,
    offset: u64,
    source: *const u8,
    target: *mut u8,
    len: usize,
) {
    if len == 0 {
        return;
    }
    let groups = UNIT / (REGISTERS * V::LANES * BLOCK_SIZE);
    // SAFETY: units tile the range exactly, and `slot` keeps every seed inside `seeds`.
    unsafe {
        let keys =
            if ENCRYPT { &raw const (*schedule).encrypt } else { &raw const (*schedule).decrypt };
        let sector_size = (*schedule).sector_size;
        let skip = offset as usize & (sector_size - 1);
        let first_number = (offset - skip as u64) / MIN_SECTOR as u64;
        let step = (sector_size / MIN_SECTOR) as u64;

        // A ring of two registers: the seeds in use, and the next ones.
        let mut seeds = [_mm_setzero_si128(); 8];
        let seeds = seeds.as_mut_ptr();
        let slot = |sector: usize| seeds.add(sector % (2 * V::LANES));
        let reaches = |sector: usize| sector * sector_size < skip + len;

        encrypt_seeds::<V, ROUNDS>(schedule, first_number, step).store(slot(0).cast());
        // These are free while the first seed is on its way.
        for start in (0..len.min(PREFETCH_DISTANCE)).step_by(MIN_SECTOR) {
            prefetch(source.add(start), MIN_SECTOR);
            if source != target {
                prefetch(target.add(start), MIN_SECTOR);
            }
        }

        let mut seed = skip_groups(V::splat(*slot(0)), skip / UNIT * groups);
        let outer = |round: usize| (&raw const (*keys)[round]).cast();
        let mut scratch = MaybeUninit::<Scratch>::uninit();
        let mut masks =
            M::new(seed, OuterKeys { first: outer(0), last: outer(ROUNDS) }, scratch.as_mut_ptr());

        let (mut sector, mut done) = (0, 0);
        loop {
            let ahead = sector + V::LANES;
            if sector % V::LANES == 0 && reaches(ahead) {
                let number = first_number + ahead as u64 * step;
                encrypt_seeds::<V, ROUNDS>(schedule, number, step).store(slot(ahead).cast());
            }
            sector += 1;
            loop {
                let unit = Unit {
                    keys,
                    source: source.add(done),
                    target: target.add(done),
                    lead: if done + UNIT + PREFETCH_DISTANCE <= len {
                        PREFETCH_DISTANCE
                    } else {
                        0
                    },
                };
                done += UNIT;
                each_register!(group => if group + 1 < groups {
                    unit.cipher_group::<V, M, ROUNDS, ENCRYPT>(group, &mut masks, None)
                }; 0 1 2);
                let sector_ends = (skip + done) & (sector_size - 1) == 0;
                if sector_ends || M::SEEDS_EACH_UNIT {
                    seed = if sector_ends {
                        V::splat(*slot(sector))
                    } else {
                        skip_groups(seed, groups)
                    };
                    unit.cipher_group::<V, M, ROUNDS, ENCRYPT>(groups - 1, &mut masks, Some(seed));
                } else {
                    unit.cipher_group::<V, M, ROUNDS, ENCRYPT>(groups - 1, &mut masks, None);
                }
                if done == len {
                    return;
                }
                if sector_ends {
                    break;
                }
            }
        }
    }
}

#[inline(always)]
unsafe fn skip_groups<V: Vector>(mut tweak: V, groups: usize) -> V {
    for _ in 0..groups {
        // SAFETY: the caller vouches for the CPU.
        tweak = unsafe { tweak.next_group() };
    }
    tweak
}

#[inline(always)]
unsafe fn round_key<V: Vector>(keys: *const RoundKeys, round: usize) -> V {
    // SAFETY: the caller vouches for the schedule, and each key fills the widest register.
    unsafe { V::load((&raw const (*keys)[round]).cast()) }
}

#[inline(always)]
unsafe fn encrypt_seeds<V: Vector, const ROUNDS: usize>(
    schedule: *const Schedule,
    first_number: u64,
    step: u64,
) -> V {
    // SAFETY: the schedule holds `ROUNDS + 1` keys, and the caller vouches for the CPU.
    unsafe {
        let keys = &raw const (*schedule).tweak;
        let mut state = V::count(first_number, step).xor(round_key::<V>(keys, 0));
        for round in 1..ROUNDS {
            state = state.round::<true>(round_key::<V>(keys, round));
        }
        state.last_round::<true>(round_key::<V>(keys, ROUNDS))
    }
}

struct Unit {
    keys: *const RoundKeys,
    source: *const u8,
    target: *mut u8,
    /// How far ahead to prefetch. That is done a line at a time: a burst slows cold data down.
    lead: usize,
}

impl Unit {
    /// Moves `masks` on to the next group, whose first tweak is `next_seed` if there is one.
    #[inline(always)]
    unsafe fn cipher_group<V: Vector, M: Masks<V>, const ROUNDS: usize, const ENCRYPT: bool>(
        &self,
        group: usize,
        masks: &mut M,
        next_seed: Option<V>,
    ) {
        let Self { keys, source, target, lead } = *self;
        let place = |register| M::place(group, register);
        // SAFETY: the caller vouches for the CPU, for the unit's memory and for `ROUNDS + 1` keys.
        unsafe {
            let mut states = [V::splat(_mm_setzero_si128()); REGISTERS];
            each_register!(register => {
                states[register] = masks.opening(register).xor(V::load(source.add(place(register))))
            });
            each_register!(step => {
                let key = round_key::<V>(keys, 1 + step);
                each_register!(register => states[register] = states[register].round::<ENCRYPT>(key));
                if place(step).is_multiple_of(CACHE_LINE) {
                    prefetch(source.add(lead + place(step)), CACHE_LINE);
                    // One lane is slow enough for the CPU's own prefetcher to keep up.
                    if V::LANES > 1 {
                        prefetch(target.add(lead / 4 + place(step)), CACHE_LINE);
                    }
                }
                states[REGISTERS - 1] = states[REGISTERS - 1].pinned();
                masks.prepare(step, next_seed);
            });
            for round in 1 + REGISTERS..ROUNDS {
                let key = round_key::<V>(keys, round);
                each_register!(register => states[register] = states[register].round::<ENCRYPT>(key));
            }
            each_register!(register => {
                let last = states[register].last_round::<ENCRYPT>(masks.closing(register));
                last.store(target.add(place(register)))
            });
            masks.advance(next_seed);
        }
    }
}

#[inline(always)]
fn prefetch(start: *const u8, len: usize) {
    for line in 0..len / CACHE_LINE {
        // SAFETY: a prefetch never faults, whatever the address.
        unsafe { _mm_prefetch::<_MM_HINT_T0>(start.wrapping_add(line * CACHE_LINE).cast()) };
    }
}
