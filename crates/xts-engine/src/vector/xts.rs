//! The XTS loop, once for every vector width.
//!
//! Block `j` of a sector is masked before and after AES with the tweak `T * x^j` in GF(2^128),
//! where `T`, the sector's *seed*, is its number encrypted under the tweak key.
//!
//! The loop works on a *group* of eight registers, which is enough to hide the latency of an AES
//! round. A group is 128, 256 or 512 bytes, so it never straddles a sector. To keep the AES units
//! busy, seeds are encrypted one register at a time, at least a sector before they are needed, and
//! the next group's [`Masks`] are made between this group's rounds.

use std::arch::x86_64::{__m128i, _MM_HINT_T0, _mm_prefetch, _mm_setzero_si128};
use std::mem::MaybeUninit;

use super::masks::{Masks, OuterKeys, Scratch};
use super::schedule::{RoundKeys, Schedule};
use crate::{BLOCK_SIZE, MIN_SECTOR};

pub(super) const REGISTERS: usize = 8;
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
/// of 512. `schedule` is a raw pointer so that the compiler cannot copy round keys to the stack.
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
    let group = REGISTERS * V::LANES * BLOCK_SIZE;
    // SAFETY: groups tile the range exactly, and `slot` keeps every seed inside `seeds`.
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
        // These are free while the first seed is on its way. Later ones for the target do not pay.
        for start in (0..len.min(PREFETCH_DISTANCE)).step_by(MIN_SECTOR) {
            prefetch(source.add(start), MIN_SECTOR);
            if source != target {
                prefetch(target.add(start), MIN_SECTOR);
            }
        }

        let mut seed = V::splat(*slot(0));
        for _ in 0..skip / group {
            seed = seed.next_group();
        }
        let outer = |round: usize| (&raw const (*keys)[round]).cast();
        let mut scratch = MaybeUninit::<Scratch>::uninit();
        let mut masks =
            M::new(seed, OuterKeys { first: outer(0), last: outer(ROUNDS) }, scratch.as_mut_ptr());

        let (mut sector, mut done, mut sector_end) = (0, 0, sector_size - skip);
        loop {
            let ahead = sector + V::LANES;
            if sector % V::LANES == 0 && reaches(ahead) {
                let number = first_number + ahead as u64 * step;
                encrypt_seeds::<V, ROUNDS>(schedule, number, step).store(slot(ahead).cast());
            }
            let lead = if sector_end + PREFETCH_DISTANCE <= len { PREFETCH_DISTANCE } else { 0 };
            let last_group = sector_end.min(len) - group;
            while done < last_group {
                cipher_group::<V, M, ROUNDS, ENCRYPT>(
                    keys,
                    &mut masks,
                    None,
                    source.add(done),
                    target.add(done),
                    lead,
                );
                done += group;
            }
            sector += 1;
            let seed = Some(V::splat(*slot(sector)));
            cipher_group::<V, M, ROUNDS, ENCRYPT>(
                keys,
                &mut masks,
                seed,
                source.add(done),
                target.add(done),
                lead,
            );
            done += group;
            if done == len {
                return;
            }
            sector_end += sector_size;
        }
    }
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

/// Moves `masks` on to the next group, which starts a sector if there is a `next_seed`.
/// Prefetches the source `lead` bytes on, a line at a time: in a burst it slows cold data down.
#[inline(always)]
unsafe fn cipher_group<V: Vector, M: Masks<V>, const ROUNDS: usize, const ENCRYPT: bool>(
    keys: *const RoundKeys,
    masks: &mut M,
    next_seed: Option<V>,
    source: *const u8,
    target: *mut u8,
    lead: usize,
) {
    let width = V::LANES * BLOCK_SIZE;
    // SAFETY: the caller vouches for the CPU, for one group of memory and for `ROUNDS + 1` keys.
    unsafe {
        let mut states = [V::splat(_mm_setzero_si128()); REGISTERS];
        each_register!(register => {
            states[register] = masks.opening(register).xor(V::load(source.add(register * width)))
        });
        each_register!(step => {
            let key = round_key::<V>(keys, 1 + step);
            each_register!(register => states[register] = states[register].round::<ENCRYPT>(key));
            if (step * width).is_multiple_of(CACHE_LINE) {
                prefetch(source.add(lead + step * width), CACHE_LINE);
            }
            states[REGISTERS - 1] = states[REGISTERS - 1].pinned();
            masks.prepare(step, next_seed);
        });
        for round in 1 + REGISTERS..ROUNDS {
            let key = round_key::<V>(keys, round);
            each_register!(register => states[register] = states[register].round::<ENCRYPT>(key));
        }
        each_register!(register => {
            states[register].last_round::<ENCRYPT>(masks.closing(register)).store(target.add(register * width))
        });
        masks.advance(next_seed);
    }
}

#[inline(always)]
fn prefetch(start: *const u8, len: usize) {
    for line in 0..len / CACHE_LINE {
        // SAFETY: a prefetch never faults, whatever the address.
        unsafe { _mm_prefetch::<_MM_HINT_T0>(start.wrapping_add(line * CACHE_LINE).cast()) };
    }
}
