use std::io;
use std::path::{Path, PathBuf};

use crate::error::{Categorized, Category};
use crate::luks;

pub(super) type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("this is a LUKS{0} volume; change --type")]
    OtherVersion(u16),
    #[error("cannot read the key from {}: {source}", .path.display())]
    Unreadable { path: PathBuf, source: io::Error },
    #[error("{} is shorter than {option}", .path.display())]
    ShortKeyFile { path: PathBuf, option: &'static str },
    #[error("{} is over the limit of 8 MiB; use --keyfile-size", .0.display())]
    LongKeyFile(PathBuf),
    #[error("{} gave no passphrase", .0.display())]
    EmptyInput(PathBuf),
    #[error("{} is shorter than the volume key's {size} bytes", .path.display())]
    ShortVolumeKey { path: PathBuf, size: u32 },
    #[error(
        "cannot read the key {name} from the kernel keyring ({source}); it must be of type user"
    )]
    Keyring { name: String, source: io::Error },
    #[error("cannot decrypt the credential {}", .0.display())]
    Undecryptable(PathBuf),
    #[error("no token opens the volume; `ublk-crypt inspect` lists its tokens")]
    NoToken,
    #[error("there is nobody to ask for a passphrase; use --key-file FILE")]
    NobodyToAsk,
    #[error("no passphrase was entered")]
    NoAnswer,
    #[error("--keyfile-offset cannot be used with a terminal")]
    OffsetAtTerminal,
    #[error("{source}; {hint}")]
    WrongPassphrase { source: luks::Error, hint: &'static str },
    #[error(transparent)]
    Luks(#[from] luks::Error),
    #[error(transparent)]
    Io(#[from] io::Error),
}

impl Error {
    /// For `map_err`.
    pub(super) fn unreadable(path: &Path) -> impl Fn(io::Error) -> Self {
        move |source| Self::Unreadable { path: path.to_owned(), source }
    }
}

impl Categorized for Error {
    fn category(&self) -> Category {
        match self {
            Self::Luks(source) | Self::WrongPassphrase { source, .. } => source.category(),
            Self::Io(source) => source.category(),
            // As with cryptsetup, a key file that we may not read is not a wrong key.
            Self::Unreadable { source, .. } if source.kind() == io::ErrorKind::OutOfMemory => {
                Category::NoMemory
            }
            _ => Category::Invalid,
        }
    }
}
