use std::io;
use std::path::PathBuf;

use super::engine::Engine;
use crate::error::{Categorized, Category};
use crate::volumes::{self, Label};

pub(super) type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("malformed request: {0}")]
    Malformed(serde_json::Error),
    #[error("unknown method")]
    UnknownMethod,
    #[error("no such volume can exist: {0}")]
    InvalidName(&'static str),
    /// The value is not repeated: it could be a secret that was taken for a key's name.
    #[error("invalid option {name}: {expected}")]
    InvalidOption { name: &'static str, expected: &'static str },
    #[error("unknown option {0}; use size, key, fs, uid, gid, mode, o, sparse, discard or adopt")]
    UnknownOption(String),
    #[error("the option {0} cannot be used with adopt, which takes only key, o and discard")]
    NotWithAdopt(String),
    #[error(
        "no key was named; put one in the key folder and add -o key=NAME, or start the plugin \
         with --default-key"
    )]
    NoKeyNamed,
    #[error(
        "the key {key} is not available; put it in {}, in the systemd credential \
         ublk-crypt.{key}, or in root's keyring as the user key ublk-crypt:{key}",
        .file.display()
    )]
    MissingKey { key: Label, file: PathBuf },
    #[error("cannot read the key {}: {source}", .path.display())]
    UnreadableKey { path: PathBuf, source: volumes::Error },
    #[error(
        "{} does not exist or may not be adopted; start the plugin with --allow-adopt PATH",
        .0.display()
    )]
    NotAdoptable(PathBuf),
    #[error(
        "{name} belongs to {owner}; remove it there, or run `ublk-crypt volume assign {name} {caller}`"
    )]
    NotOwner { name: Label, owner: Engine, caller: Engine },
    #[error(
        "the volume {name} is missing from {}; mount the filesystem that holds it, or remove the \
         volume if it is gone for good",
        .folder.display()
    )]
    Missing { name: Label, folder: PathBuf },
    #[error("the engine stopped waiting for {0}, so it was not mounted")]
    Abandoned(Label),
    #[error(transparent)]
    Volumes(#[from] volumes::Error),
    #[error(transparent)]
    Io(#[from] io::Error),
}

impl Categorized for Error {
    fn category(&self) -> Category {
        match self {
            Self::MissingKey { .. } | Self::NotAdoptable(_) | Self::NotOwner { .. } => {
                Category::Denied
            }
            Self::UnreadableKey { source, .. } | Self::Volumes(source) => source.category(),
            Self::Io(error) => error.category(),
            _ => Category::Invalid,
        }
    }
}
