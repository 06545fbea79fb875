//! The bytes of a header, and the fields that both versions share.

use std::fs::File;
use std::io::{self, Seek, SeekFrom};
use std::os::unix::fs::FileExt;

use super::error::Error;

pub(super) const MAGIC: &[u8] = b"LUKS\xba\xbe";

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

/// A fixed-size, NUL-padded text field.
pub(super) fn text(field: &[u8]) -> String {
    String::from_utf8_lossy(field.split(|&byte| byte == 0).next().unwrap_or_default()).into_owned()
}

/// A big-endian field of up to eight bytes.
pub(super) fn number(field: &[u8]) -> u64 {
    field.iter().fold(0, |value, &byte| value << 8 | u64::from(byte))
}
