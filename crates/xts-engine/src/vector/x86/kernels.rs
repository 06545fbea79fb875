//! The choice among the widths, and AES-NI's part in the key schedule.

use std::arch::x86_64::*;
use std::mem::transmute;

use super::rounds::Rounds;
use super::tweaks::{MemoryTweaks, RegisterTweaks};
use crate::backend::Backend;
use crate::vector::schedule::{Block, KeyInstructions};
use crate::vector::sectors::{Kernel, compile};

pub(super) type InRegisters<V, const ROUNDS: usize, const ENCRYPT: bool> =
    Rounds<V, RegisterTweaks<V>, ROUNDS, ENCRYPT>;

/// `None` if the CPU lacks `backend`.
pub(in crate::vector) fn kernels<const ROUNDS: usize>(backend: Backend) -> Option<[Kernel; 2]> {
    Some(match backend {
        _ if !backend.is_available() => return None,
        Backend::Vaes512 => {
            compile!(InRegisters<__m512i, ROUNDS, ENCRYPT>, "avx512f,avx512bw,vaes,vpclmulqdq")
        }
        Backend::Vaes256 => compile!(InRegisters<__m256i, ROUNDS, ENCRYPT>, "avx2,vaes,vpclmulqdq"),
        Backend::AesNi if is_x86_feature_detected!("avx2") => {
            compile!(Rounds<__m128i, MemoryTweaks, ROUNDS, ENCRYPT>, "avx2,aes,pclmulqdq")
        }
        Backend::AesNi => sse_kernels::<ROUNDS>(),
        Backend::Armv8 | Backend::Portable => return None,
    })
}

pub(super) fn sse_kernels<const ROUNDS: usize>() -> [Kernel; 2] {
    compile!(InRegisters<__m128i, ROUNDS, ENCRYPT>, "aes,pclmulqdq")
}

pub(in crate::vector) struct Instructions;

impl KeyInstructions for Instructions {
    /// With four equal columns, ShiftRows changes nothing and a last round is only the S-box.
    #[inline]
    #[target_feature(enable = "aes")]
    unsafe fn substitute(word: u32) -> u32 {
        let state = _mm_aesenclast_si128(_mm_set1_epi32(word as i32), _mm_setzero_si128());
        _mm_cvtsi128_si32(state) as u32
    }

    #[inline]
    #[target_feature(enable = "aes")]
    unsafe fn inverse_mix_columns(block: Block) -> Block {
        // SAFETY: both types are 16 plain bytes.
        unsafe { transmute::<__m128i, Block>(_mm_aesimc_si128(transmute::<Block, __m128i>(block))) }
    }
}
