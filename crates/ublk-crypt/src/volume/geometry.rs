//! Where a volume's data lies in its backing store.

use serde::{Deserialize, Serialize};

use super::error::{Error, Result};
use crate::luks::{DATA_CIPHER, Header, SHORT_TWEAK_CIPHER};

/// Up to here, 32-bit and 64-bit sector numbers are the same.
const SHORT_TWEAK_LIMIT: u64 = 512 << 32;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Geometry {
    pub data_offset: u64,
    /// Set if the header fixes the size. Otherwise the data runs to the end of the store.
    pub fixed_size: Option<u64>,
    pub sector_size: u32,
    /// The cipher is `aes-xts-plain`, whose tweaks have 32 bits.
    #[serde(default)]
    pub short_tweaks: bool,
}

impl Geometry {
    /// `detached` says that the header came from somewhere other than the store.
    pub fn new(header: &Header, detached: bool) -> Result<Self> {
        header.check_supported()?;
        let segment = &header.segment;
        if !detached && segment.offset < header.end {
            return Err(if segment.offset == 0 { Error::DetachedHeader } else { Error::Overlap });
        }
        Ok(Self {
            data_offset: segment.offset,
            fixed_size: segment.size,
            sector_size: segment.sector_size,
            short_tweaks: segment.cipher == SHORT_TWEAK_CIPHER,
        })
    }

    pub fn cipher(&self) -> &'static str {
        if self.short_tweaks { SHORT_TWEAK_CIPHER } else { DATA_CIPHER }
    }

    /// The size of the data in a store of `store_size` bytes.
    pub fn size_in(&self, store_size: u64) -> Result<u64> {
        let room = store_size.saturating_sub(self.data_offset);
        let size = self.fixed_size.unwrap_or(room);
        if size == 0 || size > room {
            let needed = self.data_offset.saturating_add(size.max(self.sector_size.into()));
            return Err(Error::TooSmall { size: store_size, needed });
        }
        match size % u64::from(self.sector_size) {
            0 if self.short_tweaks && size > SHORT_TWEAK_LIMIT => Err(Error::BeyondPlainTweaks),
            0 => Ok(size),
            stray => Err(Error::StrayBytes { stray, sector_size: self.sector_size.into() }),
        }
    }
}
