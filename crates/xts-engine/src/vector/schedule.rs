//! The AES key expansion of FIPS 197, with the S-box taken from the CPU rather than a table.

use zeroize::Zeroizing;

/// An AES block, or an element of GF(2^128), with its first byte lowest.
pub(super) type Block = u128;

/// How many blocks the widest register holds.
const MAX_LANES: usize = if cfg!(target_arch = "x86_64") { 4 } else { 1 };

/// Room for the 15 round keys of AES-256. Each is stored once for every lane of the widest
/// register, because a plain load is free and a broadcast costs a tenth of the throughput.
pub(super) type RoundKeys = [[Block; MAX_LANES]; 15];

/// The steps of AES that the key expansion takes from the CPU.
///
/// # Safety
///
/// Every method needs the CPU's AES instructions.
pub(super) trait KeyInstructions {
    /// Applies the S-box to each byte.
    unsafe fn substitute(word: u32) -> u32;
    unsafe fn inverse_mix_columns(block: Block) -> Block;
}

#[repr(C, align(64))]
pub(super) struct Schedule {
    pub encrypt: RoundKeys,
    /// For the equivalent inverse cipher, in order of use.
    pub decrypt: RoundKeys,
    pub tweak: RoundKeys,
    pub sector_size: usize,
}

impl Schedule {
    /// # Safety
    ///
    /// The CPU must have AES instructions.
    #[target_feature(enable = "aes")]
    pub unsafe fn new<I: KeyInstructions>(
        data_key: &[u8],
        tweak_key: &[u8],
        sector_size: usize,
    ) -> Self {
        let empty = [[0; MAX_LANES]; 15];
        let mut schedule = Self { encrypt: empty, decrypt: empty, tweak: empty, sector_size };
        // SAFETY: the caller vouches for the CPU.
        unsafe {
            expand::<I>(data_key, &mut schedule.encrypt);
            expand::<I>(tweak_key, &mut schedule.tweak);
            let rounds = data_key.len() / 4 + 6;
            for round in 0..=rounds {
                let [key, ..] = schedule.encrypt[rounds - round];
                let outermost = round == 0 || round == rounds;
                let key = if outermost { key } else { I::inverse_mix_columns(key) };
                schedule.decrypt[round] = [key; MAX_LANES];
            }
        }
        schedule
    }
}

#[target_feature(enable = "aes")]
unsafe fn expand<I: KeyInstructions>(key: &[u8], round_keys: &mut RoundKeys) {
    // SAFETY: the caller vouches for the CPU.
    let substitute = |word| unsafe { I::substitute(word) };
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
    for (round_key, columns) in round_keys.iter_mut().zip(words.as_chunks::<4>().0) {
        let block = columns.iter().rfold(0, |block, &column| block << 32 | Block::from(column));
        *round_key = [block; MAX_LANES];
    }
}
