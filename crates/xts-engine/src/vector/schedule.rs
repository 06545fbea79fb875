//! The AES key expansion of FIPS 197, with the S-box taken from AES-NI rather than a table.

use std::arch::x86_64::*;

use zeroize::Zeroizing;

/// Room for the 15 round keys of AES-256. Each is stored once for every lane of the widest
/// register, because a plain load is free and a broadcast costs a tenth of the throughput.
pub(super) type RoundKeys = [[__m128i; 4]; 15];

#[repr(C, align(64))]
pub(super) struct Schedule {
    pub encrypt: RoundKeys,
    /// For the equivalent inverse cipher, in order of use.
    pub decrypt: RoundKeys,
    pub tweak: RoundKeys,
    pub sector_size: usize,
}

impl Schedule {
    #[target_feature(enable = "aes")]
    pub fn new(data_key: &[u8], tweak_key: &[u8], sector_size: usize) -> Self {
        let empty = [[_mm_setzero_si128(); 4]; 15];
        let mut schedule = Self { encrypt: empty, decrypt: empty, tweak: empty, sector_size };
        expand(data_key, &mut schedule.encrypt);
        expand(tweak_key, &mut schedule.tweak);
        let rounds = data_key.len() / 4 + 6;
        for round in 0..=rounds {
            let [key, ..] = schedule.encrypt[rounds - round];
            let outermost = round == 0 || round == rounds;
            schedule.decrypt[round] = [if outermost { key } else { _mm_aesimc_si128(key) }; 4];
        }
        schedule
    }
}

#[target_feature(enable = "aes")]
fn expand(key: &[u8], round_keys: &mut RoundKeys) {
    let mut words = Zeroizing::new([0u32; 60]);
    let key_words = key.len() / 4;
    for (word, bytes) in words.iter_mut().zip(key.as_chunks().0) {
        *word = u32::from_le_bytes(*bytes);
    }
    let mut round_constant = 1;
    for index in key_words..4 * (key_words + 7) {
        let mut word = words[index - 1];
        if index % key_words == 0 {
            word = substitute(word).rotate_right(8) ^ round_constant;
            round_constant = (round_constant << 1) ^ ((round_constant >> 7) * 0x11b);
        } else if key_words == 8 && index % 8 == 4 {
            word = substitute(word);
        }
        words[index] = words[index - key_words] ^ word;
    }
    for (round_key, &[a, b, c, d]) in round_keys.iter_mut().zip(words.as_chunks().0) {
        *round_key = [_mm_setr_epi32(a as i32, b as i32, c as i32, d as i32); 4];
    }
}

/// With four equal columns, ShiftRows changes nothing and a last round is only the S-box.
#[target_feature(enable = "aes")]
fn substitute(word: u32) -> u32 {
    let state = _mm_aesenclast_si128(_mm_set1_epi32(word as i32), _mm_setzero_si128());
    _mm_cvtsi128_si32(state) as u32
}
