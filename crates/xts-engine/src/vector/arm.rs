//! The back end for 64-bit Arm.
//!
//! On Arm's cores AES shares its pipelines with all other vector work, while the integer pipelines
//! idle. So tweaks are doubled in integer registers, a group ahead, and reach the vector registers
//! through memory. Round keys stay in registers, and prefetching is left to the CPU.
//!
//! AESE adds its key *before* the S-box, and the CPU fuses it with an AESMC that follows directly.

#![allow(unsafe_op_in_unsafe_fn, reason = "each body is intrinsics under the trait's one contract")]

use std::arch::aarch64::*;
use std::arch::{asm, is_aarch64_feature_detected};
use std::mem::transmute;
use std::ptr;

use super::group::{GroupCipher, MAX_BATCH, POLYNOMIAL, REGISTERS, Unit, each_register};
use super::schedule::{Block, KeyInstructions, RoundKeys};
use super::sectors::{Kernel, compile};
use crate::backend::Backend;

/// `None` if the CPU lacks `backend`.
pub(super) fn kernels<const ROUNDS: usize>(backend: Backend) -> Option<[Kernel; 2]> {
    (backend == Backend::Armv8 && backend.is_available()).then(|| {
        if is_aarch64_feature_detected!("sha3") {
            compile!(Rounds<true, ROUNDS, ENCRYPT>, "aes,sha3")
        } else {
            compile!(Rounds<false, ROUNDS, ENCRYPT>, "aes")
        }
    })
}

type Group = [uint8x16_t; REGISTERS];

/// A tweak in two integer registers.
#[derive(Clone, Copy)]
#[repr(C)]
struct Tweak {
    low: u64,
    high: u64,
}

impl Tweak {
    #[inline(always)]
    fn xor(self, other: Self) -> Self {
        Self { low: self.low ^ other.low, high: self.high ^ other.high }
    }

    /// Multiplies by `x`.
    #[inline(always)]
    fn double(self) -> Self {
        let Self { mut low, mut high } = self;
        // SAFETY: this is arithmetic on registers. As assembly, it cannot become a branch.
        unsafe {
            asm!(
                "and {carry}, {polynomial}, {high}, asr #63",
                "extr {high}, {high}, {low}, #63",
                "eor {low}, {carry}, {low}, lsl #1",
                low = inout(reg) low,
                high = inout(reg) high,
                polynomial = in(reg) POLYNOMIAL,
                carry = out(reg) _,
                options(pure, nomem, nostack, preserves_flags),
            );
        }
        Self { low, high }
    }
}

/// With `KEYED`, tweaks are kept with the first round key added, so that the first AESE adds both
/// at once and one EOR3 finishes a block. That trades a vector instruction for two integer ones.
/// It pays on the wide cores, which are those that have EOR3.
struct Rounds<const KEYED: bool, const ROUNDS: usize, const ENCRYPT: bool> {
    keys: [uint8x16_t; 15],
    /// What is added beside the tweak after the last round.
    closing_key: uint8x16_t,
    first_key: Tweak,
    /// Undoes what doubling a keyed tweak does to its key.
    drift: Tweak,
    /// The last of the tweaks in `ready`.
    latest: Tweak,
    /// The tweaks of the next group.
    ready: *mut [Tweak; REGISTERS],
    /// Where the unit's next group is. Loads and stores move these on for free.
    source: *const u8,
    target: *mut u8,
}

impl<const KEYED: bool, const ROUNDS: usize, const ENCRYPT: bool> Rounds<KEYED, ROUNDS, ENCRYPT> {
    /// Makes one register's tweak for the next group.
    #[inline(always)]
    unsafe fn prepare(&mut self, register: usize, restart: Option<Tweak>) {
        let (tweak, key) = match restart {
            Some(tweak) if register == 0 => (tweak, self.first_key),
            _ => (self.latest.double(), self.drift),
        };
        self.latest = if KEYED { tweak.xor(key) } else { tweak };
        (*self.ready)[register] = self.latest;
    }
}

impl<const KEYED: bool, const ROUNDS: usize, const ENCRYPT: bool> GroupCipher
    for Rounds<KEYED, ROUNDS, ENCRYPT>
{
    const ENCRYPT: bool = ENCRYPT;
    const LANES: usize = 1;
    /// One number alone is a chain of rounds that holds up the instructions behind it.
    const BATCH: usize = MAX_BATCH;

    type Tweak = Tweak;
    type Scratch = Scratch;

    #[inline(always)]
    unsafe fn encrypt_numbers(keys: *const RoundKeys, first: u64, step: u64, target: *mut Block) {
        let mut states = [vdupq_n_u8(0); MAX_BATCH];
        each_register!(sector => {
            states[sector] = transmute::<Block, uint8x16_t>((first + sector as u64 * step).into())
        }; 0 1 2 3);
        for index in 0..ROUNDS - 1 {
            let key = round_key(keys, index);
            each_register!(sector => states[sector] = round::<true>(states[sector], key); 0 1 2 3);
        }
        let (key, closing_key) = (round_key(keys, ROUNDS - 1), round_key(keys, ROUNDS));
        each_register!(sector => {
            let state = last_round::<true>(states[sector], key);
            vst1q_u8(target.add(sector).cast(), veorq_u8(state, closing_key))
        }; 0 1 2 3);
    }

    #[inline(always)]
    unsafe fn load_tweak(source: *const Block) -> Tweak {
        *source.cast()
    }

    #[inline]
    #[target_feature(enable = "aes")]
    unsafe fn skip_group(Tweak { low, high }: Tweak) -> Tweak {
        let carries = vmull_p64(high >> (64 - REGISTERS), POLYNOMIAL) as u64;
        Tweak { low: low << REGISTERS ^ carries, high: high << REGISTERS | low >> (64 - REGISTERS) }
    }

    #[inline(always)]
    unsafe fn new(keys: *const RoundKeys, tweak: Tweak, scratch: *mut Scratch) -> Self {
        let first_key = Self::load_tweak(keys.cast());
        let keys = *keys.cast::<[uint8x16_t; 15]>();
        let mut this = Self {
            keys,
            closing_key: if KEYED { veorq_u8(keys[0], keys[ROUNDS]) } else { keys[ROUNDS] },
            first_key,
            drift: first_key.double().xor(first_key),
            latest: tweak,
            ready: &raw mut (*scratch).0,
            source: ptr::null(),
            target: ptr::null_mut(),
        };
        each_register!(register => this.prepare(register, Some(tweak)));
        this
    }

    #[inline(always)]
    unsafe fn cipher_group(&mut self, unit: Unit, group: usize, restart: Option<Tweak>) {
        if group == 0 {
            (self.source, self.target) = (unit.source, unit.target);
        }
        let (mut states, tweaks) = load_group(&mut self.source, self.ready);
        each_register!(register => {
            let (block, tweak) = (states[register], tweaks[register]);
            states[register] = match KEYED {
                true => round::<ENCRYPT>(block, tweak),
                false => round::<ENCRYPT>(veorq_u8(block, tweak), self.keys[0]),
            }
        });
        each_register!(step => {
            let key = self.keys[1 + step];
            each_register!(register => states[register] = round::<ENCRYPT>(states[register], key));
            self.prepare(step, restart);
        });
        for index in 1 + REGISTERS..ROUNDS - 1 {
            let key = self.keys[index];
            each_register!(register => states[register] = round::<ENCRYPT>(states[register], key));
        }
        each_register!(register => {
            let state = last_round::<ENCRYPT>(states[register], self.keys[ROUNDS - 1]);
            states[register] = veorq_u8(veorq_u8(state, self.closing_key), tweaks[register]);
        });
        store_group(&mut self.target, states);
    }
}

/// The tweaks of a group, on whole cache lines.
#[repr(C, align(64))]
struct Scratch([Tweak; REGISTERS]);

/// Loads a group and its tweaks, and moves `source` past it. One LD1 fills four registers, but only
/// consecutive ones, and the compiler splits it up unless they are named.
#[inline(always)]
unsafe fn load_group(source: &mut *const u8, ready: *const [Tweak; REGISTERS]) -> (Group, Group) {
    let [mut blocks, mut tweaks] = [[vdupq_n_u8(0); REGISTERS]; 2];
    asm!(
        "ld1 {{v0.16b-v3.16b}}, [{source}], #64",
        "ld1 {{v16.16b-v19.16b}}, [{ready}]",
        "ld1 {{v4.16b-v7.16b}}, [{source}], #64",
        "ld1 {{v20.16b-v23.16b}}, [{second_half}]",
        source = inout(reg) *source,
        ready = in(reg) ready,
        second_half = in(reg) ready.cast::<Tweak>().add(REGISTERS / 2),
        out("v0") blocks[0],
        out("v1") blocks[1],
        out("v2") blocks[2],
        out("v3") blocks[3],
        out("v4") blocks[4],
        out("v5") blocks[5],
        out("v6") blocks[6],
        out("v7") blocks[7],
        out("v16") tweaks[0],
        out("v17") tweaks[1],
        out("v18") tweaks[2],
        out("v19") tweaks[3],
        out("v20") tweaks[4],
        out("v21") tweaks[5],
        out("v22") tweaks[6],
        out("v23") tweaks[7],
        options(readonly, nostack, preserves_flags),
    );
    (blocks, tweaks)
}

/// Stores a group from the registers that it was loaded into, and moves `target` past it.
#[inline(always)]
unsafe fn store_group(target: &mut *mut u8, blocks: Group) {
    asm!(
        "st1 {{v0.16b-v3.16b}}, [{target}], #64",
        "st1 {{v4.16b-v7.16b}}, [{target}], #64",
        target = inout(reg) *target,
        in("v0") blocks[0],
        in("v1") blocks[1],
        in("v2") blocks[2],
        in("v3") blocks[3],
        in("v4") blocks[4],
        in("v5") blocks[5],
        in("v6") blocks[6],
        in("v7") blocks[7],
        options(nostack, preserves_flags),
    );
}

#[inline(always)]
unsafe fn round_key(keys: *const RoundKeys, index: usize) -> uint8x16_t {
    vld1q_u8((&raw const (*keys)[index]).cast())
}

#[inline]
#[target_feature(enable = "aes")]
fn round<const ENCRYPT: bool>(state: uint8x16_t, key: uint8x16_t) -> uint8x16_t {
    if ENCRYPT { vaesmcq_u8(vaeseq_u8(state, key)) } else { vaesimcq_u8(vaesdq_u8(state, key)) }
}

#[inline]
#[target_feature(enable = "aes")]
fn last_round<const ENCRYPT: bool>(state: uint8x16_t, key: uint8x16_t) -> uint8x16_t {
    if ENCRYPT { vaeseq_u8(state, key) } else { vaesdq_u8(state, key) }
}

pub(super) struct Instructions;

impl KeyInstructions for Instructions {
    /// With four equal columns, ShiftRows changes nothing and AESE is only the S-box.
    #[inline]
    #[target_feature(enable = "aes")]
    unsafe fn substitute(word: u32) -> u32 {
        let state = vaeseq_u8(vreinterpretq_u8_u32(vdupq_n_u32(word)), vdupq_n_u8(0));
        vgetq_lane_u32::<0>(vreinterpretq_u32_u8(state))
    }

    #[inline]
    #[target_feature(enable = "aes")]
    unsafe fn inverse_mix_columns(block: Block) -> Block {
        transmute::<uint8x16_t, Block>(vaesimcq_u8(transmute::<Block, uint8x16_t>(block)))
    }
}
