//! The hashes that a header may name, and the two things that LUKS does with one.

use blake2::digest::consts::{U16, U20, U28, U32, U48};
use blake2::{Blake2b, Blake2b512, Blake2s, Blake2s256};
use hmac::digest::{Digest, FixedOutput, KeyInit, Update};
use hmac::{Hmac, SimpleHmac};

#[derive(Clone, Copy, Debug)]
pub struct Hash {
    pub name: &'static str,
    /// Fills the last argument from a password, a salt and an iteration count.
    pub(super) pbkdf2: fn(&[u8], &[u8], u32, &mut [u8]),
    /// The anti-forensic splitter's mixing step, in place.
    pub(super) diffuse: fn(&mut [u8]),
}

/// `Hmac` hashes the key once rather than in every iteration, but not every hash can use it.
macro_rules! hashes {
    ($($name:literal $mac:ident $hash:ty,)*) => {
        &[$(Hash { name: $name, pbkdf2: pbkdf2::<$mac<$hash>>, diffuse: diffuse::<$hash> }),*]
    };
}

const HASHES: &[Hash] = hashes! {
    "sha1" Hmac sha1::Sha1,
    "sha224" Hmac sha2::Sha224,
    "sha256" Hmac sha2::Sha256,
    "sha384" Hmac sha2::Sha384,
    "sha512" Hmac sha2::Sha512,
    "sha512-224" Hmac sha2::Sha512_224,
    "sha512-256" Hmac sha2::Sha512_256,
    "sha3-224" SimpleHmac sha3::Sha3_224,
    "sha3-256" SimpleHmac sha3::Sha3_256,
    "sha3-384" SimpleHmac sha3::Sha3_384,
    "sha3-512" SimpleHmac sha3::Sha3_512,
    "ripemd160" Hmac ripemd::Ripemd160,
    "whirlpool" Hmac whirlpool::Whirlpool,
    "sm3" Hmac sm3::Sm3,
    "blake2b-160" SimpleHmac Blake2b<U20>,
    "blake2b-256" SimpleHmac Blake2b<U32>,
    "blake2b-384" SimpleHmac Blake2b<U48>,
    "blake2b-512" SimpleHmac Blake2b512,
    "blake2s-128" SimpleHmac Blake2s<U16>,
    "blake2s-160" SimpleHmac Blake2s<U20>,
    "blake2s-224" SimpleHmac Blake2s<U28>,
    "blake2s-256" SimpleHmac Blake2s256,
};

impl Hash {
    /// cryptsetup stores a name as it was typed, so `SHA-256` and `blake2b512` occur too.
    pub(super) fn named(name: &str) -> Result<Self, String> {
        let plain = |name: &str| name.to_ascii_lowercase().replace('-', "");
        let wanted =
            plain(&name.to_ascii_lowercase().replace("sha2-", "sha").replace("rmd", "ripemd"));
        let known = HASHES.iter().find(|hash| plain(hash.name) == wanted);
        known.copied().ok_or_else(|| format!("the hash {name} is not supported"))
    }
}

fn pbkdf2<M>(password: &[u8], salt: &[u8], iterations: u32, output: &mut [u8])
where
    M: KeyInit + Update + FixedOutput + Clone + Sync,
{
    pbkdf2::pbkdf2::<M>(password, salt, iterations, output).expect("HMAC takes keys of any length");
}

fn diffuse<H: Digest>(data: &mut [u8]) {
    for (index, piece) in (0u32..).zip(data.chunks_mut(<H as Digest>::output_size())) {
        let mixed = H::new().chain_update(index.to_be_bytes()).chain_update(&piece).finalize();
        piece.copy_from_slice(&mixed[..piece.len()]);
    }
}
