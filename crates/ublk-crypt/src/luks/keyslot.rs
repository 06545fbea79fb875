//! Opening one keyslot: derive a key, decrypt the area, merge its stripes, check the digest.

use serde::Serialize;
use subtle::ConstantTimeEq;

use super::area::{AreaCipher, SECTOR};
use super::error::Error;
use super::hash::Hash;
use super::kdf::Kdf;
use super::source::Source;
use super::volume_key::VolumeKey;
use crate::secret::{Secret, on_locked_stack};

/// The most of a key file that cryptsetup reads unless it is told a size.
pub const KEY_FILE_LIMIT: usize = 8 << 20;

/// cryptsetup writes 4000 stripes of the key, which is 250 KiB for the largest volume key.
const MAX_MATERIAL: u64 = 1 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Priority {
    /// Tried only when named.
    Ignore,
    Normal,
    Prefer,
}

#[derive(Debug)]
pub struct Keyslot {
    pub id: u32,
    pub priority: Priority,
    pub key_size: u32,
    /// Whether the key that it holds is the data segment's.
    pub bound: bool,
    /// How to open it, or why this program cannot.
    pub recipe: Result<Recipe, String>,
}

#[derive(Debug)]
pub struct Recipe {
    pub kdf: Kdf,
    pub(super) cipher: AreaCipher,
    pub(super) area_key_size: u32,
    pub(super) area_offset: u64,
    pub(super) stripes: Stripes,
    pub digest: Digest,
    /// The encrypted stripes, once loaded.
    pub(super) material: Vec<u8>,
}

/// The anti-forensic split of a key.
#[derive(Debug)]
pub(super) struct Stripes {
    hash: Hash,
    key_size: usize,
    count: usize,
}

impl Stripes {
    pub(super) fn new(hash: &str, key_size: u32, count: u32) -> Result<Self, String> {
        if !(1..=MAX_MATERIAL).contains(&(u64::from(key_size) * u64::from(count))) {
            return Err(format!(
                "{count} stripes of {key_size} bytes are outside the limit of 1 MiB"
            ));
        }
        Ok(Self { hash: Hash::named(hash)?, key_size: key_size as usize, count: count as usize })
    }

    pub(super) fn stored_size(&self) -> usize {
        (self.key_size * self.count).next_multiple_of(SECTOR)
    }

    fn merge(&self, material: &[u8]) -> Result<Secret, Error> {
        let mut key = Secret::zeroed(self.key_size)?;
        for (index, stripe) in material.chunks(self.key_size).take(self.count).enumerate() {
            if index > 0 {
                (self.hash.diffuse)(&mut key);
            }
            key.iter_mut().zip(stripe).for_each(|(byte, mask)| *byte ^= mask);
        }
        Ok(key)
    }
}

#[derive(Clone, Debug)]
pub struct Digest {
    pub kdf: Kdf,
    pub value: Vec<u8>,
}

impl Digest {
    pub(super) fn new(kdf: Kdf, value: Vec<u8>) -> Result<Self, String> {
        // A short digest would accept wrong keys, and an empty one any key.
        match value.len() {
            16..=64 => Ok(Self { kdf, value }),
            len => Err(format!("a key digest of {len} bytes is outside the limit of 16 to 64")),
        }
    }

    pub(super) fn check(&self, key: Secret) -> Result<Option<VolumeKey>, Error> {
        let computed = on_locked_stack(|| self.kdf.derive(&key, self.value.len()))??;
        let matches = bool::from(computed.ct_eq(&self.value));
        matches.then(|| VolumeKey::matching(key, &self.value)).transpose()
    }
}

impl Recipe {
    pub(super) fn load(&mut self, source: &dyn Source) -> Result<(), Error> {
        self.material = source.bytes(self.area_offset, self.stripes.stored_size())?;
        Ok(())
    }

    /// The stripes are ciphertext, in which a sector has about 221 different bytes. By chance it
    /// never has fewer than half of the 256, as zeros, text and most metadata do.
    fn looks_overwritten(&self) -> bool {
        self.material.chunks_exact(SECTOR).any(|sector| {
            let mut seen = [false; 256];
            sector.iter().for_each(|&byte| seen[usize::from(byte)] = true);
            seen.iter().filter(|&&seen| seen).count() < 128
        })
    }
}

impl Keyslot {
    /// The key that this slot holds, or `None` if the passphrase is not this slot's.
    pub fn open(&self, passphrase: &[u8]) -> Result<Option<VolumeKey>, Error> {
        let recipe = self.recipe.as_ref().map_err(|reason| Error::Unsupported(reason.clone()))?;
        let key = on_locked_stack(|| {
            let area_key = recipe.kdf.derive(passphrase, recipe.area_key_size as usize)?;
            let mut material = Secret::copy_of(&recipe.material)?;
            recipe.cipher.decrypt(&area_key, &mut material);
            recipe.stripes.merge(&material)
        })??;
        recipe.digest.check(key)
    }
}

/// Tries `slots` in order, telling `trying` of each, and returns the key of the first that opens.
pub fn unlock(
    slots: &[&Keyslot],
    passphrase: &[u8],
    trying: impl Fn(&Keyslot),
) -> Result<VolumeKey, Error> {
    let (mut tried, mut skipped, mut starved) = (false, None, None);
    for slot in slots {
        trying(slot);
        match slot.open(passphrase) {
            Ok(Some(key)) => return Ok(key),
            Ok(None) => tried = true,
            Err(Error::Unsupported(reason)) => {
                skipped = Some(format!("keyslot {}: {reason}", slot.id))
            }
            Err(error @ Error::Memory { .. }) => starved = Some(error),
            Err(error) => return Err(error),
        }
    }
    let damaged =
        slots.iter().find(|slot| slot.recipe.as_ref().is_ok_and(Recipe::looks_overwritten));
    Err(starved.unwrap_or(match skipped {
        Some(reason) if !tried => Error::Unsupported(reason),
        skipped => Error::WrongPassphrase { skipped, damaged: damaged.map(|slot| slot.id) },
    }))
}
