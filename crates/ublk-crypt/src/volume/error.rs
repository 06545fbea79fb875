use std::io;
use std::path::{Path, PathBuf};

use crate::error::{Categorized, Category};
use crate::luks;

pub(super) type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{} does not exist; check the path", .0.display())]
    Missing(PathBuf),
    #[error("{} is not a file or block device; check the path", .0.display())]
    NotADisk(PathBuf),
    #[error("cannot write to {}: {source}; --readonly opens it for reading", .path.display())]
    NotWritable { path: PathBuf, source: io::Error },
    #[error("{} is in use: it {how}; close that first", .path.display())]
    InUse { path: PathBuf, how: String },
    #[error(
        "{} is mounted with {option}, so the source of a migration would not see our locks; mount it \
         without that",
        .path.display()
    )]
    LocalLocks { path: PathBuf, option: &'static str },
    #[error("another program has locked the header; try again when it is done")]
    HeaderLocked,
    #[error("cryptsetup is re-encrypting this volume; wait until it is done")]
    Reencrypting,
    #[error(
        "re-encryption has been begun, and only root can keep it from going on under an open \
         volume; finish it with `cryptsetup reencrypt --resume-only`"
    )]
    UnguardedReencryption,
    #[error(
        "aes-xts-plain repeats its tweaks after 2 TiB, and is supported only up to there; use \
         dm-crypt, or convert with `cryptsetup reencrypt --cipher aes-xts-plain64`"
    )]
    BeyondPlainTweaks,
    #[error("this is a detached header; name the data device, and give the header with --header")]
    DetachedHeader,
    #[error("the data overlaps the LUKS header; restore it with `cryptsetup luksHeaderRestore`")]
    Overlap,
    #[error(
        "too small: it has {size} bytes and the header needs at least {needed}; \
         if it is a header backup, give it with --header"
    )]
    TooSmall { size: u64, needed: u64 },
    #[error(
        "the data ends with {stray} stray bytes that do not fill a {sector_size}-byte sector; \
         grow the file or partition by {} bytes",
        .sector_size - .stray
    )]
    StrayBytes { stray: u64, sector_size: u64 },
    #[error("{}: {source}", .path.display())]
    At { path: PathBuf, source: Box<Error> },
    #[error(transparent)]
    Header(#[from] luks::Error),
    #[error(transparent)]
    Cipher(#[from] xts_engine::Error),
    #[error(transparent)]
    Io(#[from] io::Error),
}

impl Error {
    /// For `map_err`: names the file that an error is about.
    pub fn at<E: Into<Self>>(path: &Path) -> impl FnOnce(E) -> Self {
        move |error| Self::At { path: path.to_owned(), source: Box::new(error.into()) }
    }
}

impl Categorized for Error {
    fn category(&self) -> Category {
        match self {
            Self::Missing(_) | Self::NotADisk(_) => Category::NotFound,
            Self::NotWritable { .. } => Category::Denied,
            Self::InUse { .. } | Self::HeaderLocked | Self::Reencrypting => Category::Busy,
            Self::At { source, .. } => source.category(),
            Self::Header(error) => error.category(),
            Self::Io(error) => error.category(),
            _ => Category::Invalid,
        }
    }
}
