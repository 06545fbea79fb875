//! How fast this CPU would cipher if it did nothing but AES rounds.

#![cfg_attr(not(any(target_arch = "x86_64", target_arch = "aarch64")), allow(unused))]

#[cfg(target_arch = "aarch64")]
use std::arch::aarch64::*;
#[cfg(target_arch = "x86_64")]
use std::arch::x86_64::*;
use std::hint::black_box;

use xts_engine::Backend;

/// Enough independent blocks to fill every AES unit, and few enough to stay in registers.
const CHAINS: usize = if cfg!(target_arch = "aarch64") { 24 } else { 12 };
const STEPS: usize = 200_000;

pub fn gigabytes_per_second(rounds: usize) -> Option<f64> {
    macro_rules! spin {
        ($features:literal, $zero:expr, $round:expr) => {{
            #[target_feature(enable = $features)]
            fn spin() -> usize {
                let (key, mut states) = black_box(($zero, [$zero; CHAINS]));
                for _ in 0..STEPS {
                    for state in &mut states {
                        *state = $round(*state, key);
                    }
                }
                size_of_val(&black_box(states))
            }
            // SAFETY: the back end that was matched needs these features too.
            unsafe { spin() }
        }};
    }
    let start = std::time::Instant::now();
    let bytes_per_step: usize = match Backend::fastest() {
        #[cfg(target_arch = "x86_64")]
        Backend::Vaes512 => spin!("avx512f,vaes", _mm512_setzero_si512(), _mm512_aesenc_epi128),
        #[cfg(target_arch = "x86_64")]
        Backend::Vaes256 => spin!("avx2,vaes", _mm256_setzero_si256(), _mm256_aesenc_epi128),
        #[cfg(target_arch = "x86_64")]
        Backend::AesNi => spin!("aes", _mm_setzero_si128(), _mm_aesenc_si128),
        #[cfg(target_arch = "aarch64")]
        Backend::Armv8 => {
            spin!("aes", vdupq_n_u8(0), |state, key| vaesmcq_u8(vaeseq_u8(state, key)))
        }
        _ => return None,
    };
    Some((bytes_per_step * STEPS / rounds) as f64 / start.elapsed().as_nanos() as f64)
}
