//! What a header says, whichever version it has.

use super::error::Error;
use super::keyslot::{Digest, Keyslot, Priority};
use super::volume_key::VolumeKey;
use crate::secret::Secret;

pub const DATA_CIPHER: &str = "aes-xts-plain64";
/// The same for the first 2 TiB.
pub const SHORT_TWEAK_CIPHER: &str = "aes-xts-plain";

pub const REENCRYPTION_PENDING: &str = "cryptsetup has marked the header for re-encryption, but has moved no data; \
    finish it with `cryptsetup reencrypt --resume-only` while the volume is closed";

/// How far `cryptsetup reencrypt` has got.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reencryption {
    /// The header is marked, and all data is still where and as it was.
    Pending,
    Moving,
}

/// Where the data lies and how it is encrypted.
#[derive(Clone, Debug, Default)]
pub struct Segment {
    pub offset: u64,
    /// `None` means up to the end of the device.
    pub size: Option<u64>,
    pub sector_size: u32,
    pub cipher: String,
}

#[derive(Debug)]
pub struct Token {
    pub id: u32,
    pub kind: String,
    pub keyslots: Vec<u32>,
    /// For `luks2-keyring`: the kernel key that holds the passphrase.
    pub key_description: Option<String>,
}

#[derive(Debug, Default)]
pub struct Header {
    pub version: u16,
    pub uuid: String,
    pub label: String,
    pub subsystem: String,
    /// Where the header and its keyslots end.
    pub end: u64,
    pub segment: Segment,
    pub keyslots: Vec<Keyslot>,
    pub tokens: Vec<Token>,
    pub flags: Vec<String>,
    /// Checks the volume key of the data segment.
    pub digest: Option<Digest>,
    /// The values of all digests. Each is salted, so it stands for one key of one volume.
    pub fingerprints: Vec<Vec<u8>>,
    /// Why this program cannot serve the volume, if it cannot.
    pub refusal: Option<String>,
    pub reencryption: Option<Reencryption>,
    pub warning: Option<String>,
}

impl Header {
    pub(super) fn unsupported_encryption(&self) -> Option<String> {
        let cipher = &self.segment.cipher;
        if ![DATA_CIPHER, SHORT_TWEAK_CIPHER].contains(&cipher.as_str()) {
            return Some(format!(
                "the cipher {cipher} is not supported; use dm-crypt, or convert with \
                 `cryptsetup reencrypt --cipher {DATA_CIPHER}`"
            ));
        }
        let size = self.key_size().filter(|size| ![32, 48, 64].contains(size))?;
        Some(format!("a {}-bit key is not valid for {DATA_CIPHER}", size as u64 * 8))
    }

    /// The volume key's length in bytes, which only keyslots record.
    pub fn key_size(&self) -> Option<u32> {
        self.keyslots.iter().find(|slot| slot.bound).map(|slot| slot.key_size)
    }

    /// Whether any passphrase or token can open the data.
    pub fn has_keyslot(&self) -> bool {
        self.keyslots.iter().any(|slot| slot.bound)
    }

    pub fn check_supported(&self) -> Result<&Digest, Error> {
        match (&self.refusal, &self.digest) {
            (Some(reason), _) => Err(Error::Unsupported(reason.clone())),
            (None, None) => Err(Error::Invalid("no digest covers the data segment".into())),
            (None, Some(digest)) => Ok(digest),
        }
    }

    pub fn check_volume_key(&self, key: Secret) -> Result<VolumeKey, Error> {
        // HMAC pads short keys with zeros, so the digest alone does not fix the length.
        let right_size = self.key_size().is_none_or(|size| size as usize == key.len());
        self.check_supported()?.check(key)?.filter(|_| right_size).ok_or(Error::WrongVolumeKey)
    }

    /// The keyslots that can open the data, in the order to try them. `only` names one.
    pub fn candidates(&self, only: Option<u32>) -> Result<Vec<&Keyslot>, Error> {
        self.check_supported()?;
        let wanted =
            |slot: &&Keyslot| only.map_or(slot.priority != Priority::Ignore, |id| slot.id == id);
        let mut slots: Vec<_> =
            self.keyslots.iter().filter(wanted).filter(|slot| slot.bound).collect();
        slots.sort_by_key(|slot| (slot.priority != Priority::Prefer, slot.id));
        match slots.is_empty() {
            true => Err(Error::NoKeyslot(only)),
            false => Ok(slots),
        }
    }
}
