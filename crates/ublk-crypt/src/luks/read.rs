//! Reading a header of either version.

use super::error::Error;
use super::header::Header;
use super::source::{MAGIC, Source};
use super::{signatures, v1, v2};

impl Header {
    /// Reads the description, but not the keyslots' contents.
    pub fn describe(source: &dyn Source) -> Result<Self, Error> {
        let mut header = match source.bytes(0, 8) {
            Ok(start) if start[..6] == *MAGIC && start[6..] == [0, 1] => v1::read(source)?,
            Ok(_) => v2::read(source).map_err(|error| match error {
                Error::NotLuks => signatures::find(source).map_or(error, Error::OtherFormat),
                _ => error,
            })?,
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
}
