//! The back end for any CPU.

use aes::cipher::{BlockCipherDecrypt, BlockCipherEncrypt, BlockSizeUser, KeyInit, consts::U16};
use aes::{Aes128, Aes192, Aes256};
use xts_mode::{Xts128, get_tweak_default};

use crate::pass::{MIN_SECTOR, Pass};

#[allow(clippy::large_enum_variant, reason = "a box would escape locked memory")]
pub(crate) enum Keys {
    Aes128(Xts128<Aes128>),
    Aes192(Xts128<Aes192>),
    Aes256(Xts128<Aes256>),
}

impl Keys {
    pub(crate) fn new(data_key: &[u8], tweak_key: &[u8]) -> Self {
        match data_key.len() {
            16 => Self::Aes128(expand(data_key, tweak_key)),
            24 => Self::Aes192(expand(data_key, tweak_key)),
            _ => Self::Aes256(expand(data_key, tweak_key)),
        }
    }

    /// # Safety
    ///
    /// The pointers of `pass` must be valid.
    pub(crate) unsafe fn cipher(&self, encrypt: bool, sector_size: usize, pass: Pass) {
        // `xts-mode` stores intermediate values in its buffer, so it never gets the caller's.
        // SAFETY: the caller's promise is the same.
        unsafe {
            pass.through_scratch(sector_size, |offset, sector| match self {
                Self::Aes128(xts) => cipher_sector(xts, encrypt, offset, sector),
                Self::Aes192(xts) => cipher_sector(xts, encrypt, offset, sector),
                Self::Aes256(xts) => cipher_sector(xts, encrypt, offset, sector),
            });
        }
    }
}

fn expand<C: KeyInit + BlockSizeUser<BlockSize = U16>>(data: &[u8], tweak: &[u8]) -> Xts128<C> {
    let cipher = |key| C::new_from_slice(key).expect("the length chose the cipher");
    Xts128::new(cipher(data), cipher(tweak))
}

fn cipher_sector<C>(xts: &Xts128<C>, encrypt: bool, offset: u64, sector: &mut [u8])
where
    C: BlockSizeUser<BlockSize = U16> + BlockCipherEncrypt + BlockCipherDecrypt,
{
    let tweak = get_tweak_default((offset / MIN_SECTOR as u64).into());
    if encrypt {
        xts.encrypt_sector(sector, tweak);
    } else {
        xts.decrypt_sector(sector, tweak);
    }
}
