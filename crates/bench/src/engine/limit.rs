//! How fast this CPU would cipher if it did nothing but AES rounds.

#[cfg(target_arch = "x86_64")]
pub fn gigabytes_per_second(rounds: usize) -> Option<f64> {
    use std::arch::x86_64::*;
    use std::hint::black_box;
    use xts_engine::Backend;

    const CHAINS: usize = 12;
    const STEPS: usize = 200_000;
    macro_rules! spin {
        ($features:literal, $zero:ident, $round:ident) => {{
            #[target_feature(enable = $features)]
            fn spin() -> usize {
                let (key, mut states) = black_box(($zero(), [$zero(); CHAINS]));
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
    let bytes_per_step = match Backend::fastest() {
        Backend::Vaes512 => spin!("avx512f,vaes", _mm512_setzero_si512, _mm512_aesenc_epi128),
        Backend::Vaes256 => spin!("avx2,vaes", _mm256_setzero_si256, _mm256_aesenc_epi128),
        Backend::AesNi => spin!("aes", _mm_setzero_si128, _mm_aesenc_si128),
        _ => return None,
    };
    Some((bytes_per_step * STEPS / rounds) as f64 / start.elapsed().as_nanos() as f64)
}

#[cfg(not(target_arch = "x86_64"))]
pub fn gigabytes_per_second(_rounds: usize) -> Option<f64> {
    None
}
