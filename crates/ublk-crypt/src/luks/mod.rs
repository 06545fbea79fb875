//! LUKS1 and LUKS2: header bytes to a checked description, and a passphrase to the volume key.
//!
//! A header is untrusted input, and nothing here writes one.

mod area;
mod error;
mod hash;
mod header;
mod kdf;
mod keyslot;
mod read;
mod signatures;
mod source;
mod v1;
mod v2;
mod v2_metadata;
mod volume_key;

pub use area::AreaCipher;
pub use error::Error;
pub use hash::Hash;
pub use header::{
    DATA_CIPHER, Header, REENCRYPTION_PENDING, Reencryption, SHORT_TWEAK_CIPHER, Segment, Token,
};
pub use kdf::Kdf;
pub use keyslot::{Digest, KEY_FILE_LIMIT, Keyslot, Priority, Recipe, unlock};
pub use source::Source;
pub use volume_key::{KeyChecksum, VolumeKey};
