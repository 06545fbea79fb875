use std::io;
use std::path::PathBuf;

use super::label::Label;
use crate::daemon::{self, Name, State};
use crate::error::{Categorized, Category};
use crate::{luks, volume};

pub(super) type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("no such volume: {0}")]
    NotFound(Label),
    #[error("{0} exists already, with other options or contents")]
    Exists(Label),
    #[error("cannot read {}: {source}; the volume was left as it is", .path.display())]
    Damaged { path: PathBuf, source: io::Error },
    #[error("{0}")]
    InvalidSettings(&'static str),
    #[error("{} is in the volumes' own folder, so it cannot be adopted", .0.display())]
    OwnFile(PathBuf),
    #[error("{0} is in use; stop the containers that use it")]
    InUse(Label),
    #[error("{0} is locked")]
    Locked(Label),
    #[error("{name} cannot be unlocked while an unrelated volume is open as {device}")]
    NameTaken { name: Label, device: Name },
    #[error("{name} is {state}; see `ublk-crypt status {device}`")]
    Unavailable { name: Label, device: Name, state: State },
    #[error(
        "no space left: {} MiB are needed and {} MiB are free; free some, or choose a smaller size",
        .needed >> 20,
        .free >> 20
    )]
    NoSpace { needed: u64, free: u64 },
    #[error("{name} has {} MiB already, and cannot shrink", .size >> 20)]
    CannotShrink { name: Label, size: u64 },
    #[error(
        "{0} was not formatted by ublk-crypt; grow its file and filesystem with their own tools"
    )]
    Adopted(Label),
    #[error("{0} is a raw volume, with no filesystem to mount")]
    Raw(Label),
    #[error("the key is empty")]
    EmptyKey,
    #[error("the key is over the limit of 8 MiB")]
    LongKey,
    #[error("the key {0} is not available or does not open the volume, so no other can be added")]
    KeyNeeded(Label),
    #[error("cannot unlock {name} with the key {key}: {source}")]
    Unlock { name: Label, key: Label, source: Box<Error> },
    #[error("the new key does not open the volume, so the old one was kept")]
    NewKeyRejected,
    #[error(
        "cryptsetup cannot match the old keyslot ({0}) on this machine, so the old key was kept"
    )]
    WeakerKeyslot(String),
    #[error("{name} has a new key, and the old key {key} may still open it: {source}")]
    OldKeyRemains { name: Label, key: Label, source: Box<Error> },
    #[error("{program} failed: {said}")]
    Program { program: String, said: String },
    /// From the processes that serve the volume.
    #[error("{message}")]
    Device { category: Category, message: String },
    #[error(transparent)]
    Store(#[from] volume::Error),
    #[error(transparent)]
    Header(#[from] luks::Error),
    #[error(transparent)]
    Io(#[from] io::Error),
}

impl From<daemon::Error> for Error {
    fn from(error: daemon::Error) -> Self {
        Self::Device { category: error.category(), message: error.to_string() }
    }
}

impl Categorized for Error {
    fn category(&self) -> Category {
        match self {
            Self::NotFound(_) => Category::NotFound,
            Self::Exists(_)
            | Self::InUse(_)
            | Self::NameTaken { .. }
            | Self::Unavailable { .. } => Category::Busy,
            Self::OwnFile(_) | Self::Locked(_) | Self::KeyNeeded(_) => Category::Denied,
            Self::Unlock { source, .. } | Self::OldKeyRemains { source, .. } => source.category(),
            Self::Device { category, .. } => *category,
            Self::Store(error) => error.category(),
            Self::Header(error) => error.category(),
            Self::Io(error) => error.category(),
            _ => Category::Invalid,
        }
    }
}
