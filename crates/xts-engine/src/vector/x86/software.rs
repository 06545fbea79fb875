//! A four-lane vector in plain integers, so that any CPU checks the loop that VAES-512 runs.

use std::arch::x86_64::__m128i;
use std::{array, mem};

use aes::hazmat;

use super::kernels::{InRegisters, sse_kernels};
use super::vector::Vector;
use crate::backend::Backend;
use crate::pass::Pass;
use crate::portable;
use crate::vector::keys::Keys;
use crate::vector::sectors::{Kernel, cipher};

#[derive(Clone, Copy)]
struct Software([u128; 4]);

fn times_x(value: u128, power: usize) -> u128 {
    (0..power).fold(value, |value, _| (value << 1) ^ ((value >> 127) * 0x87))
}

impl Software {
    fn map_blocks(self, change: impl Fn(&mut aes::Block)) -> Self {
        Self(self.0.map(|lane| {
            let mut block = lane.to_le_bytes().into();
            change(&mut block);
            u128::from_le_bytes(block.into())
        }))
    }

    fn keyless_round<const ENCRYPT: bool>(self) -> Self {
        let round = if ENCRYPT { hazmat::cipher_round } else { hazmat::equiv_inv_cipher_round };
        self.map_blocks(|block| round(block, &Default::default()))
    }

    fn add(self, other: Self) -> Self {
        Self(array::from_fn(|lane| self.0[lane] ^ other.0[lane]))
    }
}

impl Vector for Software {
    const LANES: usize = 4;

    unsafe fn load(source: *const u8) -> Self {
        // SAFETY: the trait's caller vouches for one register of memory.
        Self(unsafe { source.cast::<[u128; 4]>().read_unaligned() })
    }

    unsafe fn store(self, target: *mut u8) {
        // SAFETY: the trait's caller vouches for one register of memory.
        unsafe { target.cast::<[u128; 4]>().write_unaligned(self.0) }
    }

    unsafe fn splat(block: __m128i) -> Self {
        // SAFETY: both types are 16 plain bytes.
        Self([unsafe { mem::transmute::<__m128i, u128>(block) }; 4])
    }

    unsafe fn count(first: u64, step: u64) -> Self {
        Self(array::from_fn(|lane| (first + lane as u64 * step).into()))
    }

    unsafe fn xor(self, other: Self) -> Self {
        self.add(other)
    }

    unsafe fn round<const ENCRYPT: bool>(self, key: Self) -> Self {
        self.keyless_round::<ENCRYPT>().add(key)
    }

    unsafe fn last_round<const ENCRYPT: bool>(self, key: Self) -> Self {
        let unmix = if ENCRYPT { hazmat::inv_mix_columns } else { hazmat::mix_columns };
        self.keyless_round::<ENCRYPT>().map_blocks(unmix).add(key)
    }

    unsafe fn times_rising_powers(self, power: usize) -> Self {
        Self(array::from_fn(|lane| times_x(self.0[lane], power + lane)))
    }

    unsafe fn pinned(self) -> Self {
        self
    }

    unsafe fn times_x8(self) -> Self {
        Self(self.0.map(|lane| times_x(lane, 8)))
    }

    unsafe fn next_group(self) -> Self {
        Self(self.0.map(|lane| times_x(lane, 32)))
    }
}

/// These are the loops that a test machine may never choose for itself.
#[test]
fn four_lanes_and_plain_sse_agree_with_the_portable_back_end() {
    check([cipher::<InRegisters<Software, 14, true>>, cipher::<InRegisters<Software, 14, false>>]);
    check(sse_kernels::<14>());
}

fn check(kernels: [Kernel; 2]) {
    let key: Vec<u8> = (0..64).collect();
    for sector_size in [512, 1024, 2048, 4096] {
        let (data_key, tweak_key) = key.split_at(32);
        let reference = portable::Keys::new(data_key, tweak_key);
        let keys = Keys::new(data_key, tweak_key, sector_size, Backend::AesNi);
        let checked = keys.expect("the key schedule needs AES-NI").with_kernels(kernels);
        for offset in [0, 16, 3584, (1 << 41) - 1024, u64::MAX - 65535] {
            for len in [16, 512, 2064, 4608, 9 * 4096, 13 * 4096 + 48] {
                let plain: Vec<u8> = (0..len).map(|index| (index % 251) as u8).collect();
                let (mut expected, mut actual) = (plain.clone(), plain.clone());
                let in_place = |data: &mut [u8]| {
                    let target = data.as_mut_ptr();
                    Pass { offset, source: target, target, len }
                };
                // SAFETY: each pass covers exactly one live vector.
                unsafe {
                    reference.cipher(true, sector_size, in_place(&mut expected));
                    checked.cipher::<true>(in_place(&mut actual));
                }
                assert!(actual == expected, "{len} bytes at {offset}, sector {sector_size}");
                // SAFETY: the pass covers exactly `actual`.
                unsafe { checked.cipher::<false>(in_place(&mut actual)) };
                assert!(actual == plain, "{len} bytes at {offset}, sector {sector_size}");
            }
        }
    }
}
