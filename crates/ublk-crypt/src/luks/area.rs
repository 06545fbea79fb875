//! The ciphers of keyslot areas, which always count 512-byte sectors from the area's own start.

use aes::cipher::{BlockCipherDecrypt, BlockCipherEncrypt, BlockModeDecrypt, BlockSizeUser};
use aes::cipher::{InnerIvInit, KeyInit, consts::U16};
use aes::{Aes128, Aes192, Aes256, Block};
use sha2::{Digest, Sha256};
use xts_engine::Xts;

pub(super) const SECTOR: usize = 512;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AreaCipher {
    Xts,
    CbcPlain,
    CbcEssiv,
}

impl AreaCipher {
    pub(super) fn named(name: &str, key_size: u32) -> Result<Self, String> {
        // An area is far too small for `plain` and `plain64` to differ.
        match (name, key_size) {
            ("aes-xts-plain64" | "aes-xts-plain", 32 | 48 | 64) => Ok(Self::Xts),
            ("aes-cbc-plain64" | "aes-cbc-plain", 16 | 24 | 32) => Ok(Self::CbcPlain),
            ("aes-cbc-essiv:sha256", 16 | 24 | 32) => Ok(Self::CbcEssiv),
            _ => Err(format!(
                "the keyslot cipher {name} with a {}-bit key is not supported; convert the keyslot \
                 with `cryptsetup luksConvertKey`",
                u64::from(key_size) * 8
            )),
        }
    }

    /// `key` has the size given to [`named`](Self::named), and `area` is whole sectors.
    pub(super) fn decrypt(self, key: &[u8], area: &mut [u8]) {
        match (self, key.len()) {
            (Self::Xts, _) => Xts::new(key, SECTOR).expect("the size was checked").decrypt(0, area),
            (_, 16) => self.decrypt_cbc::<Aes128>(key, area),
            (_, 24) => self.decrypt_cbc::<Aes192>(key, area),
            _ => self.decrypt_cbc::<Aes256>(key, area),
        }
    }

    fn decrypt_cbc<C>(self, key: &[u8], area: &mut [u8])
    where
        C: KeyInit + BlockCipherDecrypt + BlockSizeUser<BlockSize = U16> + Clone,
    {
        let cipher = C::new_from_slice(key).expect("the size chose the cipher");
        let essiv = Aes256::new(&Sha256::digest(key));
        for (number, sector) in (0u128..).zip(area.chunks_mut(SECTOR)) {
            let mut iv = Block::from(number.to_le_bytes());
            if self == Self::CbcEssiv {
                essiv.encrypt_block(&mut iv);
            }
            let (blocks, _) = Block::slice_as_chunks_mut(sector);
            cbc::Decryptor::inner_iv_init(cipher.clone(), &iv).decrypt_blocks(blocks);
        }
    }
}
