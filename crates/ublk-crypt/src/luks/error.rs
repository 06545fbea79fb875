use std::io;

use crate::error::{Categorized, Category};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("not a LUKS volume; check the path, or give its detached header with --header")]
    NotLuks,
    #[error("not a LUKS volume: it has another signature ({0}); {advice}", advice = way_in(.0))]
    OtherFormat(&'static str),
    #[error("the LUKS header is cut short; restore it with `cryptsetup luksHeaderRestore`")]
    Truncated,
    #[error("the LUKS header is damaged: {0}; restore it with `cryptsetup luksHeaderRestore`")]
    Invalid(String),
    #[error(
        "a {0} signature has replaced the first LUKS header, so the disk may have been reused; \
         if it was not, run `cryptsetup repair`"
    )]
    Reused(&'static str),
    #[error("{0}")]
    Unsupported(String),
    #[error("{}", match .0 {
        Some(id) => format!("keyslot {id} is empty or does not open the data; `ublk-crypt inspect` lists the keyslots"),
        None => "no keyslot is usable; name one with --key-slot, or use --volume-key-file".into(),
    })]
    NoKeyslot(Option<u32>),
    #[error("no key available with this passphrase{}{}",
        .skipped.as_ref().map(|reason| format!(" (not tried: {reason})")).unwrap_or_default(),
        .damaged.map(|id| format!(
            ", and keyslot {id} is damaged: part of it has been overwritten. If this is its passphrase, \
             use another, or restore the header with `cryptsetup luksHeaderRestore`"
        )).unwrap_or_default())]
    WrongPassphrase { skipped: Option<String>, damaged: Option<u32> },
    #[error("the volume key does not match the volume")]
    WrongVolumeKey,
    #[error(
        "a keyslot needs {needed_mib} MiB of memory, which is not available; free some, or add a \
         lighter keyslot with `cryptsetup luksAddKey --pbkdf-memory`"
    )]
    Memory { needed_mib: u64 },
    #[error(transparent)]
    Io(#[from] io::Error),
}

fn way_in(format: &str) -> &'static str {
    match format {
        "GPT" => {
            "name the partition that holds the volume, for an image after `losetup --partscan`"
        }
        "qcow2" => "if the volume is inside, convert it with `qemu-img convert -O raw`",
        _ => "check the path",
    }
}

impl Categorized for Error {
    fn category(&self) -> Category {
        match self {
            Self::Io(error) => error.category(),
            Self::WrongPassphrase { .. } | Self::WrongVolumeKey => Category::Denied,
            Self::Memory { .. } => Category::NoMemory,
            _ => Category::Invalid,
        }
    }
}
