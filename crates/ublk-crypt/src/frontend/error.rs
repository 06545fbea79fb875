use std::io;
use std::path::PathBuf;

use crate::error::{Categorized, Category};
use crate::queue;

pub(super) type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("ublk devices need root; use sudo, or --vhost-user")]
    NeedsRoot,
    #[error(
        "the ublk driver is not available; run `sudo modprobe ublk_drv` (Linux 6.6 or later), or use --vhost-user"
    )]
    NoDriver,
    #[error("that ublk device number is taken; choose another")]
    NumberTaken,
    #[error("a ublk device has at most {0} queues; lower --queues")]
    TooManyQueues(usize),
    #[error("{} exists already; choose another", .0.display())]
    PathTaken(PathBuf),
    #[error("CPU {0} is not online; change --cpus")]
    CpuOffline(usize),
    #[error(
        "{option} cannot change from {value} while the disk is attached; close the volume and open it again"
    )]
    Fixed { option: &'static str, value: u16 },
    #[error(
        "ublk-crypt 0.1.0 made this disk, and only that version can serve it; to upgrade, close the \
         volume and open it again"
    )]
    EarlierDisk,
    #[error("the volume is in use: {0}")]
    InUse(String),
    #[error(
        "the volume has no server, and may hold unwritten data; resume it or run its `open` command again, or use --force"
    )]
    NoServer,
    #[error(
        "this kernel cannot resize a live ublk device; the new size will show after `close` and `open`"
    )]
    CannotResize,
    #[error(
        "the input is larger than the volume, and only its first {0} bytes were written; grow the volume by the rest, which `wc -c` can count, and import it again"
    )]
    InputTooLarge(u64),
    #[error(transparent)]
    Engine(#[from] xts_engine::Error),
    #[error(transparent)]
    Queue(#[from] queue::Error),
    #[error(transparent)]
    Io(#[from] io::Error),
}

impl Error {
    pub(super) fn unless_same(option: &'static str, wanted: Option<u16>, value: u16) -> Result<()> {
        match wanted {
            Some(wanted) if wanted != value => Err(Self::Fixed { option, value }),
            _ => Ok(()),
        }
    }
}

impl Categorized for Error {
    fn category(&self) -> Category {
        match self {
            Self::NeedsRoot => Category::Denied,
            Self::NumberTaken | Self::PathTaken(_) | Self::InUse(_) | Self::NoServer => {
                Category::Busy
            }
            Self::CannotResize => Category::Unsupported,
            Self::Queue(error) => error.category(),
            Self::Io(error) => error.category(),
            _ => Category::Invalid,
        }
    }
}
