//! Two ways to keep a group's tweaks ready. Both fold the closing tweak into the last round key.

#![allow(unsafe_op_in_unsafe_fn, reason = "each body is intrinsics under the trait's one contract")]

use std::arch::x86_64::*;

use super::vector::Vector;
use crate::pass::BLOCK_SIZE;
use crate::vector::group::{POLYNOMIAL, REGISTERS, UNIT, each_register};

/// The tweaks of one group after another, combined with the first and last round keys.
///
/// # Safety
///
/// Every unsafe method needs the CPU features of the implementing type. The keys and the scratch
/// space must outlive it.
pub(super) trait Tweaks<V: Vector> {
    /// Whether they must be given the first tweak of every unit, and not only of every sector.
    const RESTARTS_EACH_UNIT: bool;

    /// Where in its unit a register's data lies.
    fn place(group: usize, register: usize) -> usize;
    /// For the group whose first tweak fills `first`.
    unsafe fn new(first: V, keys: OuterKeys<V>, scratch: *mut Scratch) -> Self;
    /// What to add to a register before the first round.
    unsafe fn opening(&self, register: usize) -> V;
    /// Does one register's share of the work for the next group, whose first tweak is `restart`
    /// if there is one.
    unsafe fn prepare(&mut self, register: usize, restart: Option<V>);
    /// The key for a register's last round.
    unsafe fn closing(&self, register: usize) -> V;
    /// Moves on to the next group.
    unsafe fn advance(&mut self, restart: Option<V>);
}

const PAIRS: usize = REGISTERS / 2;

pub(super) type Scratch = [[__m256i; PAIRS]; 2];

/// Where the first and the last round key are.
#[derive(Clone, Copy)]
pub(super) struct OuterKeys<V> {
    pub first: *const V,
    pub last: *const V,
}

/// Each register's tweaks advance on their own. A group is a multiple of eight blocks, so that
/// takes byte shifts and one carry-less multiplication.
pub(super) struct RegisterTweaks<V> {
    tweaks: [V; REGISTERS],
    closing: [V; REGISTERS],
    keys: OuterKeys<V>,
}

impl<V: Vector> RegisterTweaks<V> {
    /// Only AVX-512 has the registers to hold a first tweak and those that follow it beside a group.
    const RESTARTS_BETWEEN_ROUNDS: bool = V::LANES == 4;

    /// Those of the registers before this one must have been made.
    #[inline(always)]
    unsafe fn tweaks_from(&self, first: V, register: usize) -> V {
        match register.checked_sub(8 / V::LANES) {
            None if V::LANES == 1 && register == 0 => first,
            None => first.times_rising_powers(register * V::LANES),
            Some(eight_blocks_back) => self.tweaks[eight_blocks_back].times_x8(),
        }
    }
}

impl<V: Vector> Tweaks<V> for RegisterTweaks<V> {
    const RESTARTS_EACH_UNIT: bool = false;

    #[inline(always)]
    fn place(group: usize, register: usize) -> usize {
        (group * REGISTERS + register) * V::LANES * BLOCK_SIZE
    }

    #[inline(always)]
    unsafe fn new(first: V, keys: OuterKeys<V>, _: *mut Scratch) -> Self {
        let mut this = Self { tweaks: [first; REGISTERS], closing: [first; REGISTERS], keys };
        each_register!(register => this.tweaks[register] = this.tweaks_from(first, register));
        this
    }

    #[inline(always)]
    unsafe fn opening(&self, register: usize) -> V {
        self.tweaks[register].xor(V::load(self.keys.first.cast()))
    }

    #[inline(always)]
    unsafe fn prepare(&mut self, register: usize, restart: Option<V>) {
        self.closing[register] = self.tweaks[register].xor(V::load(self.keys.last.cast()));
        match restart {
            Some(first) if Self::RESTARTS_BETWEEN_ROUNDS => {
                self.tweaks[register] = self.tweaks_from(first, register).pinned();
            }
            Some(_) => {}
            None => {
                // The old tweak is now dead, so the new one can take its register.
                self.closing[register] = self.closing[register].pinned();
                self.tweaks[register] = self.tweaks[register].next_group().pinned();
            }
        }
    }

    #[inline(always)]
    unsafe fn closing(&self, register: usize) -> V {
        self.closing[register]
    }

    #[inline(always)]
    unsafe fn advance(&mut self, restart: Option<V>) {
        if let Some(first) = restart.filter(|_| !Self::RESTARTS_BETWEEN_ROUNDS) {
            each_register!(register => self.tweaks[register] = self.tweaks_from(first, register));
        }
    }
}

/// For AES-NI with AVX2, which has too few registers for eight blocks and their tweaks, but can
/// double two tweaks at once. So the two halves of a unit are ciphered side by side. Their
/// tweaks are made in pairs, with the last round key added, and wait in memory.
pub(super) struct MemoryTweaks {
    pair: __m256i,
    /// For [`double`]. They also undo its effect on the key that is mixed into the pair.
    carries: [__m256i; 2],
    both_keys: __m128i,
    last_key: *const __m256i,
    this_group: *mut __m256i,
    next_group: *mut __m256i,
}

/// Shifts each 64-bit half up, and adds the one of `carries` that the bit leaving the other half
/// picks. With zero and the field's own carries, that multiplies both lanes by `x`.
#[inline(always)]
unsafe fn double(pair: __m256i, carries: [__m256i; 2]) -> __m256i {
    let swapped = _mm256_shuffle_epi32::<0b01_00_11_10>(pair);
    let [clear, set, chooser] =
        [carries[0], carries[1], swapped].map(|bits| _mm256_castsi256_pd(bits));
    _mm256_add_epi64(pair, pair).xor(_mm256_castpd_si256(_mm256_blendv_pd(clear, set, chooser)))
}

impl Tweaks<__m128i> for MemoryTweaks {
    const RESTARTS_EACH_UNIT: bool = true;

    #[inline(always)]
    fn place(group: usize, register: usize) -> usize {
        register / PAIRS * (UNIT / 2) + (group * PAIRS + register % PAIRS) * BLOCK_SIZE
    }

    #[inline(always)]
    unsafe fn new(first: __m128i, keys: OuterKeys<__m128i>, scratch: *mut Scratch) -> Self {
        let carry = __m256i::splat(_mm_set_epi64x(1, POLYNOMIAL as i64));
        let last_key = keys.last.cast::<__m256i>();
        let drift = double(*last_key, [_mm256_setzero_si256(), carry]).xor(*last_key);
        let mut this = Self {
            pair: carry,
            carries: [drift.pinned(), drift.xor(carry).pinned()],
            both_keys: (*keys.first).xor(*keys.last),
            last_key,
            this_group: (&raw mut (*scratch)[0]).cast(),
            next_group: (&raw mut (*scratch)[1]).cast(),
        };
        each_register!(register => this.prepare(register, Some(first)));
        this.advance(None);
        this
    }

    #[inline(always)]
    unsafe fn opening(&self, register: usize) -> __m128i {
        self.closing(register).xor(self.both_keys).pinned()
    }

    #[inline(always)]
    unsafe fn prepare(&mut self, register: usize, restart: Option<__m128i>) {
        self.pair = match restart {
            _ if register % 2 == 1 => return,
            Some(first) if register == 0 => {
                _mm256_setr_m128i(first, first.next_group().next_group()).xor(*self.last_key)
            }
            _ => double(self.pair, self.carries),
        }
        .pinned();
        self.next_group.add(register / 2).write(self.pair);
    }

    #[inline(always)]
    unsafe fn closing(&self, register: usize) -> __m128i {
        *self.this_group.add(register % PAIRS).cast::<__m128i>().add(register / PAIRS)
    }

    #[inline(always)]
    unsafe fn advance(&mut self, _: Option<__m128i>) {
        std::mem::swap(&mut self.this_group, &mut self.next_group);
        // Otherwise the compiler tries to keep them in registers after all, and spills.
        std::arch::asm!("/* {} */", inout(reg) self.next_group, options(nostack, preserves_flags));
    }
}
