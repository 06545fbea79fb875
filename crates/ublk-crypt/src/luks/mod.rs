//! LUKS1 and LUKS2: header bytes to a checked description, and a passphrase to the volume key.
//!
//! A header is untrusted input, and nothing here writes one.

mod area;
mod error;
mod hash;
mod kdf;
mod keyslot;
mod signatures;
mod v1;
mod v2;
mod v2_metadata;
mod volume_key;

use std::fs::File;
use std::io::{self, Seek, SeekFrom};
use std::os::unix::fs::FileExt;

pub use area::AreaCipher;
pub use error::Error;
pub use hash::Hash;
pub use kdf::Kdf;
pub use keyslot::{Digest, Keyslot, Priority, Recipe};
pub use volume_key::{KeyChecksum, VolumeKey};

use crate::secret::Secret;

/// The most of a key file that cryptsetup reads unless it is told a size.
pub const KEY_FILE_LIMIT: usize = 8 << 20;

const MAGIC: &[u8] = b"LUKS\xba\xbe";
const DATA_CIPHER: &str = "aes-xts-plain64";

/// Where header bytes come from.
pub trait Source {
    fn size(&self) -> io::Result<u64>;
    fn fill(&self, offset: u64, buffer: &mut [u8]) -> io::Result<()>;

    fn bytes(&self, offset: u64, len: usize) -> Result<Vec<u8>, Error> {
        if offset.checked_add(len as u64).is_none_or(|end| end > i64::MAX as u64) {
            return Err(Error::Truncated);
        }
        let mut bytes = vec![0; len];
        self.fill(offset, &mut bytes).map_err(|error| match error.kind() {
            io::ErrorKind::UnexpectedEof => Error::Truncated,
            _ => Error::Io(error),
        })?;
        Ok(bytes)
    }
}

impl Source for File {
    fn size(&self) -> io::Result<u64> {
        // Unlike metadata, this also works for block devices.
        (&mut &*self).seek(SeekFrom::End(0))
    }

    fn fill(&self, offset: u64, buffer: &mut [u8]) -> io::Result<()> {
        self.read_exact_at(buffer, offset)
    }
}

impl Source for Vec<u8> {
    fn size(&self) -> io::Result<u64> {
        Ok(self.len() as u64)
    }

    fn fill(&self, offset: u64, buffer: &mut [u8]) -> io::Result<()> {
        io::Read::read_exact(&mut self.get(offset as usize..).unwrap_or_default(), buffer)
    }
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
    pub warning: Option<String>,
}

impl Header {
    /// Reads the description, but not the keyslots' contents.
    pub fn describe(source: &dyn Source) -> Result<Self, Error> {
        let mut header = match source.bytes(0, 8) {
            Ok(start) if start[..6] == *MAGIC && start[6..] == [0, 1] => v1::read(source)?,
            Ok(_) => v2::read(source)?,
            Err(Error::Truncated) => return Err(Error::NotLuks),
            Err(error) => return Err(error),
        };
        if header.refusal.is_none() {
            header.refusal = header.unsupported_encryption();
        }
        Ok(header)
    }

    /// Reads all that unlocking needs, so that the source may change or go away afterwards.
    pub fn read(source: &dyn Source) -> Result<Self, Error> {
        let mut header = Self::describe(source)?;
        for recipe in header.keyslots.iter_mut().flat_map(|slot| &mut slot.recipe) {
            recipe.load(source)?;
        }
        Ok(header)
    }

    fn unsupported_encryption(&self) -> Option<String> {
        let cipher = &self.segment.cipher;
        if cipher != DATA_CIPHER {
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
    Err(starved.unwrap_or(match skipped {
        Some(reason) if !tried => Error::Unsupported(reason),
        skipped => Error::WrongPassphrase { skipped },
    }))
}

/// A fixed-size, NUL-padded text field.
fn text(field: &[u8]) -> String {
    String::from_utf8_lossy(field.split(|&byte| byte == 0).next().unwrap_or_default()).into_owned()
}

/// A big-endian field of up to eight bytes.
fn number(field: &[u8]) -> u64 {
    field.iter().fold(0, |value, &byte| value << 8 | u64::from(byte))
}
