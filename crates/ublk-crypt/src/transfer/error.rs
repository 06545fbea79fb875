use std::io;
use std::path::PathBuf;

use crate::error::{Categorized, Category};
use crate::{daemon, frontend, volume};

pub(super) type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("standard output is a terminal; name a file, or redirect it")]
    OutputIsTerminal,
    #[error("the output is the volume itself, its header or its key; name another file")]
    OutputIsSource,
    #[error("{} is a LUKS volume or header; remove it first, if it should go", .0.display())]
    OutputIsLuks(PathBuf),
    #[error("{} is smaller than the volume", .0.display())]
    OutputTooSmall(PathBuf),
    #[error("the volume is read-only; nothing was written")]
    ReadOnly,
    #[error(
        "the data would overwrite the device's own LUKS header; leave out --header, or erase that \
         header first; nothing was written"
    )]
    OverwritesHeader,
    #[error("the input is a folder; nothing was written")]
    InputIsFolder,
    #[error("the input is the volume itself; nothing was written")]
    InputIsVolume,
    #[error(
        "the input has {len} bytes and the volume holds {room}, so nothing was written; {remedy}"
    )]
    InputTooLarge { len: u64, room: u64, remedy: String },
    #[error(
        "the input is {format}, not a raw disk, so nothing was written; {remedy}, or add --raw to \
         take its bytes as they are"
    )]
    InputNotRaw { format: &'static str, remedy: String },
    #[error(transparent)]
    Daemon(#[from] daemon::Error),
    #[error(transparent)]
    Frontend(#[from] frontend::Error),
    #[error(transparent)]
    Volume(#[from] volume::Error),
    #[error(transparent)]
    Io(#[from] io::Error),
}

impl Categorized for Error {
    fn category(&self) -> Category {
        match self {
            Self::Daemon(error) => error.category(),
            Self::Frontend(error) => error.category(),
            Self::Volume(error) => error.category(),
            Self::Io(error) => error.category(),
            _ => Category::Invalid,
        }
    }
}
