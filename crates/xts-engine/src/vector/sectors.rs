//! The XTS loop, once for every architecture and vector width.
//!
//! Block `j` of a sector has the tweak `T * x^j` in GF(2^128) added before and after AES, where
//! `T`, the sector's *first tweak*, is its number encrypted under the tweak key.
//!
//! The loop takes a *unit* of 512 bytes at a time, which never straddles a sector, and passes its
//! *groups* of eight registers to a [`GroupCipher`]. To keep the AES circuits busy, first tweaks
//! are encrypted a small batch at a time, at least a sector before they are needed.

use std::mem::MaybeUninit;

use super::group::{GroupCipher, MAX_BATCH, REGISTERS, UNIT, Unit, each_register};
use super::schedule::{Block, Schedule};
use crate::pass::{BLOCK_SIZE, MIN_SECTOR};

/// [`cipher`] for one instruction set, key size and direction.
pub(super) type Kernel = unsafe fn(*const Schedule, u64, *const u8, *mut u8, usize);

/// Compiles the loop with the given CPU features, to encrypt and to decrypt. The [`GroupCipher`]
/// is a type in terms of `ROUNDS` and `ENCRYPT`.
macro_rules! compile {
    ($groups:ty, $features:literal) => {{
        #[target_feature(enable = $features)]
        unsafe fn kernel<const ROUNDS: usize, const ENCRYPT: bool>(
            schedule: *const $crate::vector::schedule::Schedule,
            offset: u64,
            source: *const u8,
            target: *mut u8,
            len: usize,
        ) {
            // SAFETY: a kernel's contract is the loop's.
            unsafe {
                $crate::vector::sectors::cipher::<$groups>(schedule, offset, source, target, len)
            }
        }
        [kernel::<ROUNDS, true> as Kernel, kernel::<ROUNDS, false>]
    }};
}

pub(super) use compile;

/// # Safety
///
/// The CPU must support `G`, the pointers must be valid, and `offset` and `len` must be multiples
/// of 512. `schedule` is a raw pointer so that the compiler does not copy it whole to the stack.
#[inline(always)]
pub(super) unsafe fn cipher<G: GroupCipher>(
    schedule: *const Schedule,
    offset: u64,
    source: *const u8,
    target: *mut u8,
    len: usize,
) {
    if len == 0 {
        return;
    }
    let groups = UNIT / (REGISTERS * G::LANES * BLOCK_SIZE);
    // SAFETY: units tile the range exactly, and `slot` stays inside `first_tweaks`.
    unsafe {
        let keys = if G::ENCRYPT {
            &raw const (*schedule).encrypt
        } else {
            &raw const (*schedule).decrypt
        };
        let tweak_keys = &raw const (*schedule).tweak;
        let sector_size = (*schedule).sector_size;
        let skip = offset as usize & (sector_size - 1);
        let first_number = (offset - skip as u64) / MIN_SECTOR as u64;
        let step = (sector_size / MIN_SECTOR) as u64;

        // A ring of two batches: the first tweaks in use, and the next ones.
        let mut first_tweaks: [Block; 2 * MAX_BATCH] = [0; _];
        let first_tweaks = first_tweaks.as_mut_ptr();
        let slot = |sector: usize| first_tweaks.add(sector % (2 * G::BATCH));
        let reaches = |sector: usize| sector * sector_size < skip + len;

        G::encrypt_numbers(tweak_keys, first_number, step, slot(0));
        // These are free while the first tweak is on its way.
        for start in (0..len.min(G::PREFETCH_DISTANCE)).step_by(UNIT) {
            G::prefetch(source.add(start), target.add(start));
        }

        let mut tweak = skip_groups::<G>(G::load_tweak(slot(0)), skip / UNIT * groups);
        let mut scratch = MaybeUninit::uninit();
        let mut cipher = G::new(keys, tweak, scratch.as_mut_ptr());

        let (mut sector, mut done) = (0, 0);
        loop {
            let ahead = sector + G::BATCH;
            if sector % G::BATCH == 0 && reaches(ahead) {
                let number = first_number + ahead as u64 * step;
                G::encrypt_numbers(tweak_keys, number, step, slot(ahead));
            }
            sector += 1;
            loop {
                let far_from_end = done + UNIT + G::PREFETCH_DISTANCE <= len;
                let unit = Unit {
                    source: source.add(done),
                    target: target.add(done),
                    lead: if far_from_end { G::PREFETCH_DISTANCE } else { 0 },
                };
                done += UNIT;
                each_register!(group => if group + 1 < groups {
                    cipher.cipher_group(unit, group, None)
                }; 0 1 2);
                let sector_ends = (skip + done) & (sector_size - 1) == 0;
                if sector_ends || G::RESTARTS_EACH_UNIT {
                    tweak = if sector_ends {
                        G::load_tweak(slot(sector))
                    } else {
                        skip_groups::<G>(tweak, groups)
                    };
                    cipher.cipher_group(unit, groups - 1, Some(tweak));
                } else {
                    cipher.cipher_group(unit, groups - 1, None);
                }
                if done == len {
                    return;
                }
                if sector_ends {
                    break;
                }
            }
        }
    }
}

#[inline(always)]
unsafe fn skip_groups<G: GroupCipher>(mut tweak: G::Tweak, groups: usize) -> G::Tweak {
    for _ in 0..groups {
        // SAFETY: the caller vouches for the CPU.
        tweak = unsafe { G::skip_group(tweak) };
    }
    tweak
}
