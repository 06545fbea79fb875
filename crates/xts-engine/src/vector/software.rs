//! A four-lane vector in plain integers, so that any CPU checks the loop that VAES-512 runs.

use std::arch::x86_64::__m128i;
use std::{array, mem};

use aes::hazmat;

use super::masks::Abreast;
use super::x86::sse_kernels;
use super::xts::{Vector, cipher};
use super::{Kernel, Keys, Schedule};
use crate::{Backend, Xts};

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
    assert!(Backend::AesNi.is_available(), "the key schedule needs AES-NI");
    check([cipher::<Software, Abreast<_>, 14, true>, cipher::<Software, Abreast<_>, 14, false>]);
    check(sse_kernels::<14>());
}

fn check([encrypt, decrypt]: [Kernel; 2]) {
    let key: Vec<u8> = (0..64).collect();
    for sector_size in [512, 1024, 2048, 4096] {
        let reference = Xts::with_backend(&key, sector_size, Backend::Portable).unwrap();
        // SAFETY: the caller checked for AES-NI.
        let schedule = unsafe { Schedule::new(&key[..32], &key[32..], sector_size) };
        let checked = Xts(mem::MaybeUninit::new(crate::State {
            keys: crate::Keys::Vector(Keys { schedule, encrypt, decrypt }),
            backend: Backend::AesNi,
            sector_size,
        }));
        for offset in [0, 16, 3584, (1 << 41) - 1024, u64::MAX - 65535] {
            for len in [16, 512, 2064, 4608, 9 * 4096, 13 * 4096 + 48] {
                let plain: Vec<u8> = (0..len).map(|index| (index % 251) as u8).collect();
                let (mut expected, mut actual) = (plain.clone(), plain.clone());
                reference.encrypt(offset, &mut expected);
                checked.encrypt(offset, &mut actual);
                assert!(actual == expected, "{len} bytes at {offset}, sector {sector_size}");
                checked.decrypt(offset, &mut actual);
                assert!(actual == plain, "{len} bytes at {offset}, sector {sector_size}");
            }
        }
    }
}
