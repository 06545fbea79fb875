//! A key, and how it reaches another program.

use std::io::{self, PipeReader, Read, Write};

use nix::fcntl::{FcntlArg, fcntl};

use super::error::{Error, Result};
use crate::error::IoContext;
use crate::luks::KEY_FILE_LIMIT;
use crate::secret::Secret;

/// What opens a keyslot. Every byte counts, a final newline too.
pub struct Key(Secret);

impl Key {
    pub fn new(bytes: Secret) -> Result<Self> {
        match bytes.len() {
            0 => Err(Error::EmptyKey),
            1..=KEY_FILE_LIMIT => Ok(Self(bytes)),
            _ => Err(Error::LongKey),
        }
    }

    /// Reads an unbuffered source to its end.
    pub fn read(source: impl Read) -> Result<Self> {
        Self::new(Secret::read(source, KEY_FILE_LIMIT + 1, None)?.0)
    }

    pub(super) fn bytes(&self) -> &[u8] {
        &self.0
    }

    /// A pipe that holds the whole key already. If it were filled while a child reads it, our
    /// death would give that child part of the key, which cryptsetup might make a keyslot for.
    pub(super) fn pipe(&self) -> io::Result<PipeReader> {
        let (reader, mut writer) = io::pipe()?;
        fcntl(&writer, FcntlArg::F_SETPIPE_SZ(self.0.len() as i32))
            .doing("cannot make a pipe that holds the key")?;
        writer.write_all(&self.0)?;
        Ok(reader)
    }
}
