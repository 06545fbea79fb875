//! A key that is known to be a volume's. There is no way to make, or change, any other.

use std::io;
use std::ops::Deref;

use hmac::{Hmac, KeyInit, Mac};
use sha2::Sha256;

use super::error::Error;
use crate::secret::{Secret, on_locked_stack};

/// Lets another of our processes confirm that a key has passed the digest, which is slow to repeat.
pub type KeyChecksum = [u8; 32];

pub struct VolumeKey {
    bytes: Secret,
    checksum: KeyChecksum,
}

fn authenticate(key: &[u8], message: &[u8]) -> io::Result<[u8; 32]> {
    on_locked_stack(|| {
        let mac = Hmac::<Sha256>::new_from_slice(key).expect("HMAC takes any length");
        mac.chain_update(message).finalize().into_bytes().into()
    })
}

impl VolumeKey {
    /// For a key that has just matched the digest whose value is `fingerprint`.
    pub(super) fn matching(bytes: Secret, fingerprint: &[u8]) -> Result<Self, Error> {
        let checksum = authenticate(&bytes, &[fingerprint, &[bytes.len() as u8]].concat())?;
        Ok(Self { bytes, checksum })
    }

    /// The HMAC-SHA256 of `message` under this key.
    pub fn authenticate(&self, message: &[u8]) -> io::Result<[u8; 32]> {
        authenticate(&self.bytes, message)
    }

    /// For a key that another of our processes has checked, and has sent with its checksum.
    pub fn received(
        bytes: Secret,
        fingerprint: &[u8],
        checksum: KeyChecksum,
    ) -> Result<Self, Error> {
        Some(Self::matching(bytes, fingerprint)?)
            .filter(|key| key.checksum == checksum)
            .ok_or(Error::WrongVolumeKey)
    }

    pub fn checksum(&self) -> KeyChecksum {
        self.checksum
    }

    /// Gives up the proof, for whoever must change the bytes.
    pub fn into_secret(self) -> Secret {
        self.bytes
    }
}

impl Deref for VolumeKey {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.bytes
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_checked_key_of_the_same_volume_is_received() {
        let secret = |bytes: &[u8]| Secret::copy_of(bytes).unwrap();
        let key = [&[7; 32][..], &[0; 32]].concat();
        let checksum = VolumeKey::matching(secret(&key), b"volume").unwrap().checksum();
        assert_eq!(*VolumeKey::received(secret(&key), b"volume", checksum).unwrap(), key);
        for (bytes, volume) in
            [(&[0; 64][..], b"volume"), (&key[..32], b"volume"), (&key, b"others")]
        {
            assert!(VolumeKey::received(secret(bytes), volume, checksum).is_err());
        }
    }
}
