//! Every back end that this CPU has, against the standard and against `xts-mode`.

use aes::cipher::{BlockCipherEncrypt, BlockSizeUser, KeyInit, consts::U16};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use xts_engine::{Backend, Error, Xts};

#[test]
fn ieee_1619_vectors() {
    let vectors = include_str!("ieee1619.txt").lines().filter(|line| !line.starts_with('#'));
    assert_eq!(vectors.clone().count(), 8);
    for line in vectors {
        let [number, key, unit, pattern, expected] = line.split(' ').collect::<Vec<_>>()[..] else {
            panic!("malformed vector: {line}");
        };
        let expected = hex::decode(expected).unwrap();
        let fill = u8::from_str_radix(pattern, 16).ok();
        let plain: Vec<u8> = (0..expected.len()).map(|at| fill.unwrap_or(at as u8)).collect();
        let offset = u64::from_str_radix(unit, 16).unwrap() * 512;
        for backend in Backend::available() {
            let xts = Xts::with_backend(&hex::decode(key).unwrap(), 512, backend).unwrap();
            let mut data = plain.clone();
            xts.encrypt(offset, &mut data);
            assert_eq!(data, expected, "vector {number} on {backend}");
            xts.decrypt(offset, &mut data);
            assert_eq!(data, plain, "vector {number} on {backend}");
        }
    }
}

fn reference<C>(key: &[u8], sector: usize, offset: u64, plain: &[u8]) -> Vec<u8>
where
    C: KeyInit + BlockCipherEncrypt + BlockSizeUser<BlockSize = U16>,
{
    let (data_key, tweak_key) = key.split_at(key.len() / 2);
    let [data, tweak] = [data_key, tweak_key].map(|key| C::new_from_slice(key).unwrap());
    let xts = xts_mode::Xts128::new(data, tweak);
    let skip = offset as usize % sector;
    let mut whole = vec![0; (skip + plain.len()).next_multiple_of(sector)];
    whole[skip..][..plain.len()].copy_from_slice(plain);
    for (index, unit) in whole.chunks_mut(sector).enumerate() {
        let start = offset - skip as u64 + (index * sector) as u64;
        xts.encrypt_sector(unit, xts_mode::get_tweak_default((start / 512).into()));
    }
    whole[skip..][..plain.len()].to_vec()
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 1500,
        rng_seed: RngSeed::Fixed(1619),
        failure_persistence: None,
        ..Default::default()
    })]

    #[test]
    fn any_range_matches_xts_mode(
        key in any::<[u8; 64]>(),
        key_len in prop::sample::select(&[32usize, 48, 64]),
        sector in prop::sample::select(&[512usize, 1024, 2048, 4096]),
        // The second range straddles sector 2^32, where a 32-bit counter would wrap.
        offset in prop_oneof![0..1u64 << 16, (1u64 << 41) - 20_000..1 << 41, 0..u64::MAX - 99_999],
        len in prop_oneof![0..1200usize, 0..70_000usize],
        grain in prop::sample::select(&[16usize, 512, 4096]),
        misalignment in 0..64usize,
    ) {
        let (key, offset, len) = (&key[..key_len], offset & !(grain as u64 - 1), len & !(grain - 1));
        let padded: Vec<u8> = (0..misalignment + len).map(|at| (at % 253) as u8 ^ key[0]).collect();
        let plain = &padded[misalignment..];
        let expected = match key_len {
            32 => reference::<aes::Aes128>(key, sector, offset, plain),
            48 => reference::<aes::Aes192>(key, sector, offset, plain),
            _ => reference::<aes::Aes256>(key, sector, offset, plain),
        };
        for backend in Backend::available() {
            let xts = Xts::with_backend(key, sector, backend).unwrap();
            let mut fenced = vec![0xee; len + 128];
            let data = &mut fenced[64 - misalignment..][..len];
            xts.encrypt_to(offset, plain, data);
            prop_assert!(data == expected, "{backend} encrypts out of place");
            xts.decrypt(offset, data);
            prop_assert!(data == plain, "{backend} decrypts in place");
            xts.encrypt(offset, data);
            prop_assert!(data == expected, "{backend} encrypts in place");
            xts.decrypt_to(offset, &expected, data);
            prop_assert!(data == plain, "{backend} decrypts out of place");
            data.fill(0xee);
            prop_assert!(fenced.iter().all(|&byte| byte == 0xee), "{backend} stays in its range");
        }
    }
}

#[test]
#[cfg(all(feature = "arm", target_arch = "aarch64"))]
fn an_arm_cpu_with_aes_gets_the_vector_back_end() {
    let has_aes = std::arch::is_aarch64_feature_detected!("aes");
    let expected = if has_aes { Backend::Armv8 } else { Backend::Portable };
    assert_eq!(Xts::new(&[1; 64], 512).unwrap().backend(), expected);
}

#[test]
fn every_back_end_has_a_name_and_runs_or_is_refused() {
    let message = "neon".parse::<Backend>().unwrap_err().to_string();
    for backend in Backend::ALL {
        assert_eq!(backend.name().parse(), Ok(backend));
        assert!(message.contains(backend.name()), "{message}");
        let refusal = (!backend.is_available()).then_some(Error::Unavailable(backend));
        assert_eq!(Xts::with_backend(&[1; 64], 512, backend).err(), refusal);
    }
}

#[test]
fn bad_parameters_are_errors() {
    assert_eq!(Xts::new(&[1; 16], 512).unwrap_err(), Error::KeyLength(16));
    for size in [0, 256, 1536, 8192] {
        assert_eq!(Xts::new(&[1; 64], size).unwrap_err(), Error::SectorSize(size));
    }
}

#[test]
fn bad_ranges_panic() {
    let xts = Xts::new(&[1; 64], 512).unwrap();
    for (offset, len) in [(8, 16), (0, 24), (u64::MAX - 15, 32)] {
        let outcome = std::panic::catch_unwind(|| xts.encrypt(offset, &mut vec![0; len]));
        assert!(outcome.is_err(), "{len} bytes at {offset}");
    }
    assert!(std::panic::catch_unwind(|| xts.encrypt_to(0, &[0; 32], &mut [0; 16])).is_err());
}

#[test]
fn round_keys_are_wiped_on_drop() {
    let key: Vec<u8> = (100..164).collect();
    for backend in Backend::available() {
        let mut slot = std::mem::MaybeUninit::<Xts>::zeroed();
        let holds_key = |slot: &std::mem::MaybeUninit<Xts>| {
            let byte = |at| {
                // SAFETY: the byte is inside `slot`, and a volatile read takes it as it is.
                unsafe { slot.as_ptr().cast::<u8>().add(at).read_volatile() }
            };
            let bytes: Vec<u8> = (0..size_of::<Xts>()).map(byte).collect();
            bytes.windows(16).any(|window| key.chunks(16).any(|part| part == window))
        };
        slot.write(Xts::with_backend(&key, 512, backend).unwrap());
        assert!(backend == Backend::Portable || holds_key(&slot), "{backend}");
        // SAFETY: the slot was just filled, and is dropped once.
        unsafe { slot.assume_init_drop() };
        assert!(!holds_key(&slot), "{backend}");
    }
}
