//! The AES rounds of a group, once for every width.

#![allow(unsafe_op_in_unsafe_fn, reason = "each body is intrinsics under the trait's one contract")]

use std::arch::x86_64::{__m128i, _MM_HINT_T0, _mm_prefetch, _mm_setzero_si128};
use std::marker::PhantomData;

use super::tweaks::{OuterKeys, Scratch, Tweaks};
use super::vector::Vector;
use crate::vector::group::{GroupCipher, REGISTERS, UNIT, Unit, each_register};
use crate::vector::schedule::{Block, RoundKeys};

const CACHE_LINE: usize = 64;

pub(super) struct Rounds<V, T, const ROUNDS: usize, const ENCRYPT: bool> {
    keys: *const RoundKeys,
    tweaks: T,
    width: PhantomData<V>,
}

impl<V: Vector, T: Tweaks<V>, const ROUNDS: usize, const ENCRYPT: bool> GroupCipher
    for Rounds<V, T, ROUNDS, ENCRYPT>
{
    const ENCRYPT: bool = ENCRYPT;
    const LANES: usize = V::LANES;
    const RESTARTS_EACH_UNIT: bool = T::RESTARTS_EACH_UNIT;
    const PREFETCH_DISTANCE: usize = 4096;

    /// In every lane.
    type Tweak = V;
    type Scratch = Scratch;

    #[inline(always)]
    unsafe fn encrypt_numbers(keys: *const RoundKeys, first: u64, step: u64, target: *mut Block) {
        let mut state = V::count(first, step).xor(round_key(keys, 0));
        for round in 1..ROUNDS {
            state = state.round::<true>(round_key(keys, round));
        }
        state.last_round::<true>(round_key(keys, ROUNDS)).store(target.cast());
    }

    #[inline(always)]
    unsafe fn load_tweak(source: *const Block) -> V {
        V::splat(*source.cast::<__m128i>())
    }

    #[inline(always)]
    unsafe fn skip_group(tweak: V) -> V {
        tweak.next_group()
    }

    #[inline(always)]
    unsafe fn prefetch(source: *const u8, target: *mut u8) {
        prefetch(source, UNIT);
        if source != target {
            prefetch(target, UNIT);
        }
    }

    #[inline(always)]
    unsafe fn new(keys: *const RoundKeys, tweak: V, scratch: *mut Scratch) -> Self {
        let outer = |round: usize| (&raw const (*keys)[round]).cast();
        let tweaks = T::new(tweak, OuterKeys { first: outer(0), last: outer(ROUNDS) }, scratch);
        Self { keys, tweaks, width: PhantomData }
    }

    /// Prefetches a line at a time: a burst slows cold data down.
    #[inline(always)]
    unsafe fn cipher_group(&mut self, unit: Unit, group: usize, restart: Option<V>) {
        let Unit { source, target, lead } = unit;
        let (keys, tweaks) = (self.keys, &mut self.tweaks);
        let place = |register| T::place(group, register);
        let mut states = [V::splat(_mm_setzero_si128()); REGISTERS];
        each_register!(register => {
            states[register] = tweaks.opening(register).xor(V::load(source.add(place(register))))
        });
        each_register!(step => {
            let key = round_key(keys, 1 + step);
            each_register!(register => states[register] = states[register].round::<ENCRYPT>(key));
            if place(step).is_multiple_of(CACHE_LINE) {
                prefetch(source.add(lead + place(step)), CACHE_LINE);
                // One lane is slow enough for the CPU's own prefetcher to keep up.
                if V::LANES > 1 {
                    prefetch(target.add(lead / 4 + place(step)), CACHE_LINE);
                }
            }
            states[REGISTERS - 1] = states[REGISTERS - 1].pinned();
            tweaks.prepare(step, restart);
        });
        for round in 1 + REGISTERS..ROUNDS {
            let key = round_key(keys, round);
            each_register!(register => states[register] = states[register].round::<ENCRYPT>(key));
        }
        each_register!(register => {
            let last = states[register].last_round::<ENCRYPT>(tweaks.closing(register));
            last.store(target.add(place(register)))
        });
        tweaks.advance(restart);
    }
}

#[inline(always)]
unsafe fn round_key<V: Vector>(keys: *const RoundKeys, round: usize) -> V {
    V::load((&raw const (*keys)[round]).cast())
}

#[inline(always)]
fn prefetch(start: *const u8, len: usize) {
    for line in 0..len / CACHE_LINE {
        // SAFETY: a prefetch never faults, whatever the address.
        unsafe { _mm_prefetch::<_MM_HINT_T0>(start.wrapping_add(line * CACHE_LINE).cast()) };
    }
}
