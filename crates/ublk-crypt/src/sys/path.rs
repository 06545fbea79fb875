//! Paths, which are bytes.

use std::ffi::OsString;
use std::io;
use std::ops::Deref;
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

/// A path that survives JSON even if it is not UTF-8.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ExactPath(OsString);

impl ExactPath {
    pub fn absolute(path: &Path) -> io::Result<Self> {
        Ok(Self(std::path::absolute(path)?.into()))
    }
}

impl Deref for ExactPath {
    type Target = Path;

    fn deref(&self) -> &Path {
        self.0.as_ref()
    }
}

impl From<PathBuf> for ExactPath {
    fn from(path: PathBuf) -> Self {
        Self(path.into())
    }
}

/// `\040` is a space, as in fstab and mountinfo.
pub fn unescape_octal(mut field: &[u8]) -> OsString {
    let mut plain = Vec::new();
    loop {
        field = match field {
            [b'\\', a @ b'0'..=b'3', b @ b'0'..=b'7', c @ b'0'..=b'7', rest @ ..] => {
                plain.push((a - b'0') << 6 | (b - b'0') << 3 | (c - b'0'));
                rest
            }
            [byte, rest @ ..] => {
                plain.push(*byte);
                rest
            }
            [] => return OsString::from_vec(plain),
        }
    }
}
