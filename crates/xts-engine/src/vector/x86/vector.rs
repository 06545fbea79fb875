//! [`Vector`], for 128-, 256- and 512-bit registers.

#![allow(unsafe_op_in_unsafe_fn, reason = "each body is intrinsics under the trait's one contract")]

use std::arch::x86_64::*;

use crate::vector::group::POLYNOMIAL;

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

/// The methods that differ between widths only in the names of their intrinsics.
macro_rules! lanewise {
    (
        $load:ident, $store:ident, $xor:ident,
        $encrypt:ident, $encrypt_last:ident, $decrypt:ident, $decrypt_last:ident,
        $bytes_up:ident, $bytes_down:ident, $bits_up:ident, $bits_down:ident, $multiply:ident
    ) => {
        #[inline(always)]
        unsafe fn load(source: *const u8) -> Self {
            $load(source.cast())
        }

        #[inline(always)]
        unsafe fn store(self, target: *mut u8) {
            $store(target.cast(), self)
        }

        #[inline(always)]
        unsafe fn xor(self, other: Self) -> Self {
            $xor(self, other)
        }

        #[inline(always)]
        unsafe fn round<const ENCRYPT: bool>(self, key: Self) -> Self {
            if ENCRYPT { $encrypt(self, key) } else { $decrypt(self, key) }
        }

        #[inline(always)]
        unsafe fn last_round<const ENCRYPT: bool>(self, key: Self) -> Self {
            if ENCRYPT { $encrypt_last(self, key) } else { $decrypt_last(self, key) }
        }

        #[inline(always)]
        unsafe fn times_rising_powers(self, power: usize) -> Self {
            let carries = $bits_down(self, Self::shifts(64 - power as i64, -1));
            let wrapped =
                $multiply::<0x01>(carries, Self::splat(_mm_set_epi64x(0, POLYNOMIAL as i64)));
            $bits_up(self, Self::shifts(power as i64, 1)).xor($bytes_up::<8>(carries)).xor(wrapped)
        }

        #[inline(always)]
        unsafe fn times_x8(self) -> Self {
            let polynomial = Self::splat(_mm_set_epi64x(0, POLYNOMIAL as i64));
            $bytes_up::<1>(self).xor($multiply::<0>($bytes_down::<15>(self), polynomial))
        }

        #[inline(always)]
        unsafe fn next_group(self) -> Self {
            let polynomial = Self::splat(_mm_set_epi64x(0, POLYNOMIAL as i64));
            let carries = $bytes_down::<{ 16 - Self::LANES as i32 }>(self);
            $bytes_up::<{ Self::LANES as i32 }>(self).xor($multiply::<0>(carries, polynomial))
        }
    };
}

macro_rules! pinned {
    ($feature:literal, $class:ident) => {
        #[inline]
        #[target_feature(enable = $feature)]
        unsafe fn pinned(mut self) -> Self {
            std::arch::asm!("/* {} */", inout($class) self, options(nomem, nostack, preserves_flags));
            self
        }
    };
}

/// Shift counts of `first + i * step` for both halves of lane `i`.
trait Shifts {
    unsafe fn shifts(first: i64, step: i64) -> Self;
}

impl Shifts for __m128i {
    #[inline(always)]
    unsafe fn shifts(first: i64, _: i64) -> Self {
        _mm_set1_epi64x(first)
    }
}

impl Shifts for __m256i {
    #[inline(always)]
    unsafe fn shifts(first: i64, step: i64) -> Self {
        _mm256_setr_epi64x(first, first, first + step, first + step)
    }
}

impl Shifts for __m512i {
    #[inline(always)]
    unsafe fn shifts(first: i64, step: i64) -> Self {
        let [a, b, c, d] = [first, first + step, first + 2 * step, first + 3 * step];
        _mm512_setr_epi64(a, a, b, b, c, c, d, d)
    }
}

impl Vector for __m128i {
    const LANES: usize = 1;

    pinned!("sse2", xmm_reg);

    lanewise! {
        _mm_loadu_si128, _mm_storeu_si128, _mm_xor_si128,
        _mm_aesenc_si128, _mm_aesenclast_si128, _mm_aesdec_si128, _mm_aesdeclast_si128,
        _mm_bslli_si128, _mm_bsrli_si128, _mm_sll_epi64, _mm_srl_epi64, _mm_clmulepi64_si128
    }

    #[inline(always)]
    unsafe fn splat(block: __m128i) -> Self {
        block
    }

    #[inline(always)]
    unsafe fn count(first: u64, _: u64) -> Self {
        _mm_set_epi64x(0, first as i64)
    }
}

impl Vector for __m256i {
    const LANES: usize = 2;

    pinned!("avx", ymm_reg);

    lanewise! {
        _mm256_loadu_si256, _mm256_storeu_si256, _mm256_xor_si256,
        _mm256_aesenc_epi128, _mm256_aesenclast_epi128, _mm256_aesdec_epi128, _mm256_aesdeclast_epi128,
        _mm256_bslli_epi128, _mm256_bsrli_epi128, _mm256_sllv_epi64, _mm256_srlv_epi64,
        _mm256_clmulepi64_epi128
    }

    #[inline(always)]
    unsafe fn splat(block: __m128i) -> Self {
        _mm256_broadcastsi128_si256(block)
    }

    #[inline(always)]
    unsafe fn count(first: u64, step: u64) -> Self {
        _mm256_setr_epi64x(first as i64, 0, (first + step) as i64, 0)
    }
}

impl Vector for __m512i {
    const LANES: usize = 4;

    pinned!("avx512f", zmm_reg);

    lanewise! {
        _mm512_loadu_si512, _mm512_storeu_si512, _mm512_xor_si512,
        _mm512_aesenc_epi128, _mm512_aesenclast_epi128, _mm512_aesdec_epi128, _mm512_aesdeclast_epi128,
        _mm512_bslli_epi128, _mm512_bsrli_epi128, _mm512_sllv_epi64, _mm512_srlv_epi64,
        _mm512_clmulepi64_epi128
    }

    #[inline(always)]
    unsafe fn splat(block: __m128i) -> Self {
        _mm512_broadcast_i32x4(block)
    }

    #[inline(always)]
    unsafe fn count(first: u64, step: u64) -> Self {
        let lanes = _mm512_setr_epi64(0, 0, 1, 0, 2, 0, 3, 0);
        let steps = _mm512_mul_epu32(lanes, _mm512_set1_epi64(step as i64));
        _mm512_maskz_add_epi64(0b0101_0101, _mm512_set1_epi64(first as i64), steps)
    }
}
