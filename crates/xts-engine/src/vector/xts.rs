//! The XTS loop, once for every vector width.
//!
//! Block `j` of a sector is masked before and after AES with the tweak `T * x^j` in GF(2^128),
//! where `T`, the sector's *seed*, is its number encrypted under the tweak key.
//!
//! The loop works on a *group* of eight registers, which is enough to hide the latency of an AES
//! round. A group is 128, 256 or 512 bytes, so it never straddles a sector. Three things keep the
//! AES units busy:
//!
//! - Seeds are encrypted one register at a time, at least a sector before they are needed.
//! - Inside a sector each register's tweaks advance on their own. A group is a multiple of eight
//!   blocks, so that takes byte shifts and one carry-less multiplication.
//! - The closing mask is folded into the last round key.

use std::arch::x86_64::{__m128i, _MM_HINT_T0, _mm_prefetch, _mm_setzero_si128};
use std::array;

use super::Schedule;
use crate::{BLOCK_SIZE, MIN_SECTOR};

const REGISTERS: usize = 8;
const CACHE_LINE: usize = 64;
const PREFETCH_DISTANCE: usize = 2048;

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
}

/// # Safety
///
/// The CPU must support `V`, the pointers must be valid, and `offset` and `len` must be multiples
/// of 512. `schedule` is a raw pointer so that the compiler cannot copy round keys to the stack.
#[inline(always)]
pub(super) unsafe fn cipher<V: Vector, const ROUNDS: usize, const ENCRYPT: bool>(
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
        let mut seed = V::splat(*slot(0));
        for _ in 0..skip / group {
            seed = seed.next_group();
        }
        let mut tweaks = spread(seed);

        let (mut sector, mut done, mut sector_end) = (0, 0, sector_size - skip);
        loop {
            let ahead = sector + V::LANES;
            if sector % V::LANES == 0 && reaches(ahead) {
                let number = first_number + ahead as u64 * step;
                encrypt_seeds::<V, ROUNDS>(schedule, number, step).store(slot(ahead).cast());
            }
            let last_group = sector_end.min(len) - group;
            while done < last_group {
                let mut next = tweaks;
                for tweak in &mut next {
                    *tweak = tweak.next_group();
                }
                prefetch(source, target, done, group, len);
                cipher_group::<V, ROUNDS, ENCRYPT>(
                    keys.cast(),
                    tweaks,
                    source.add(done),
                    target.add(done),
                );
                (tweaks, done) = (next, done + group);
            }
            sector += 1;
            let next = spread(V::splat(*slot(sector)));
            prefetch(source, target, done, group, len);
            cipher_group::<V, ROUNDS, ENCRYPT>(
                keys.cast(),
                tweaks,
                source.add(done),
                target.add(done),
            );
            (tweaks, done) = (next, done + group);
            if done == len {
                return;
            }
            sector_end += sector_size;
        }
    }
}

#[inline(always)]
unsafe fn encrypt_seeds<V: Vector, const ROUNDS: usize>(
    schedule: *const Schedule,
    first_number: u64,
    step: u64,
) -> V {
    // SAFETY: the schedule holds `ROUNDS + 1` keys, and the caller vouches for the CPU.
    unsafe {
        let keys: *const __m128i = (&raw const (*schedule).tweak).cast();
        let mut state = V::count(first_number, step).xor(V::splat(*keys));
        for round in 1..ROUNDS {
            state = state.round::<true>(V::splat(*keys.add(round)));
        }
        state.last_round::<true>(V::splat(*keys.add(ROUNDS)))
    }
}

/// The tweaks of a group, from the tweak of its first block in every lane.
#[inline(always)]
unsafe fn spread<V: Vector>(first: V) -> [V; REGISTERS] {
    let per_byte = 8 / V::LANES;
    let mut tweaks = [first; REGISTERS];
    for register in 0..REGISTERS {
        // SAFETY: the caller vouches for the CPU.
        tweaks[register] = unsafe {
            match register.checked_sub(per_byte) {
                None => first.times_rising_powers(register * V::LANES),
                Some(earlier) => tweaks[earlier].times_x8(),
            }
        };
    }
    tweaks
}

#[inline(always)]
unsafe fn cipher_group<V: Vector, const ROUNDS: usize, const ENCRYPT: bool>(
    keys: *const __m128i,
    tweaks: [V; REGISTERS],
    source: *const u8,
    target: *mut u8,
) {
    let width = V::LANES * BLOCK_SIZE;
    // SAFETY: the caller vouches for the CPU, for one group of memory and for `ROUNDS + 1` keys.
    unsafe {
        let key = V::splat(*keys);
        let mut states = tweaks;
        for (register, state) in states.iter_mut().enumerate() {
            *state = state.xor(key).xor(V::load(source.add(register * width)));
        }
        for round in 1..ROUNDS {
            let key = V::splat(*keys.add(round));
            for state in &mut states {
                *state = state.round::<ENCRYPT>(key);
            }
        }
        let key = V::splat(*keys.add(ROUNDS));
        for register in 0..REGISTERS {
            let block = states[register].last_round::<ENCRYPT>(key.xor(tweaks[register]));
            block.store(target.add(register * width));
        }
    }
}

#[inline(always)]
fn prefetch(source: *const u8, target: *mut u8, done: usize, group: usize, len: usize) {
    let _ = (target, len, array::from_fn::<u8, 0, _>(|_| 0));
    for line in 0..group / CACHE_LINE {
        let ahead = done + PREFETCH_DISTANCE + line * CACHE_LINE;
        // SAFETY: a prefetch never faults, whatever the address.
        unsafe { _mm_prefetch::<_MM_HINT_T0>(source.wrapping_add(ahead).cast()) };
    }
}
