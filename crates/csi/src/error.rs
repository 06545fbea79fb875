//! What can go wrong. Kubernetes shows the message in an event, and decides by the code what to do.

use std::fmt::Display;
use std::io::{self, ErrorKind};
use std::path::PathBuf;

use tonic::Code;
use ublk_crypt::error::{Categorized, Category, printable};
use ublk_crypt::volumes::{self, Label};
use ublk_crypt::{daemon, frontend};

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("the request has no {0}")]
    Missing(&'static str),
    /// The value is not repeated: it could be a key that was put in the wrong place.
    #[error("invalid {name}: {expected}")]
    Invalid { name: String, expected: &'static str },
    #[error("{0} was made with another volume mode or filesystem")]
    OtherKind(Label),
    #[error("the size must be {0}")]
    Size(String),
    #[error("the starting token is not one of ours")]
    Token,
    #[error(
        "no key was given; the storage class must name a node-stage Secret that has the entry `key`"
    )]
    NoKey,
    #[error(
        "cannot unlock {name} with the entry `key` of its Secret, which for a clone must be its \
         source's: {source}"
    )]
    WrongKey { name: Label, source: Box<volumes::Error> },
    #[error(
        "this node's kernel has no ublk; it needs Linux 6.6 or later, with the module ublk_drv"
    )]
    NoUblk,
    #[error("this node cannot serve volumes: {0}")]
    Kernel(frontend::Error),
    #[error("the volume is wanted on another node")]
    OtherNode,
    #[error(
        "no space left on this node: {} MiB are needed, and {} MiB are free for volumes",
        .needed >> 20,
        .available >> 20
    )]
    Full { needed: u64, available: u64 },
    #[error("the source {0} is not on this node; run the pod on the node that has it")]
    NoSource(Label),
    #[error("an earlier call for {0} is still running")]
    Pending(Label),
    #[error("{0} is not staged")]
    NotStaged(Label),
    #[error("nothing is published at {}", .0.display())]
    NotPublished(PathBuf),
    #[error("{} has another volume, or this one in another mode", .0.display())]
    TargetTaken(PathBuf),
    #[error(
        "the driver cannot see kubelet's folder for {}; set the chart's kubeletDir to kubelet's \
         real folder, with no link in its path",
        .0.display()
    )]
    KubeletFolderUnseen(PathBuf),
    #[error("the raw volume {0} cannot be read-only for one pod and writable for another")]
    MixedModes(Label),
    #[error("{0} grows when its pod is restarted; only Linux 6.16 or later can grow it in use")]
    GrowsLater(Label),
    #[error(transparent)]
    Volumes(volumes::Error),
    #[error(transparent)]
    Io(#[from] io::Error),
}

impl From<volumes::Error> for Error {
    fn from(error: volumes::Error) -> Self {
        match error {
            volumes::Error::Unlock { name, source, .. }
                if source.category() == Category::Denied =>
            {
                Self::WrongKey { name, source }
            }
            volumes::Error::Io(error) => Self::Io(error),
            error => Self::Volumes(error),
        }
    }
}

impl From<daemon::Error> for Error {
    fn from(error: daemon::Error) -> Self {
        Self::Volumes(error.into())
    }
}

impl Error {
    pub fn invalid(name: &str) -> impl FnOnce(&'static str) -> Self {
        move |expected| Self::Invalid { name: name.to_owned(), expected }
    }

    pub fn code(&self) -> Code {
        use volumes::Error as Volume;
        match self {
            Self::Missing(_) | Self::Invalid { .. } | Self::OtherKind(_) | Self::NoKey => {
                Code::InvalidArgument
            }
            Self::WrongKey { .. } => Code::PermissionDenied,
            Self::Size(_) => Code::OutOfRange,
            Self::Token | Self::Pending(_) => Code::Aborted,
            // For these, the scheduler tries another node.
            Self::NoUblk | Self::Kernel(_) | Self::OtherNode | Self::Full { .. } => {
                Code::ResourceExhausted
            }
            Self::NoSource(_) | Self::NotPublished(_) => Code::NotFound,
            Self::TargetTaken(_) => Code::AlreadyExists,
            Self::NotStaged(_)
            | Self::KubeletFolderUnseen(_)
            | Self::MixedModes(_)
            | Self::GrowsLater(_) => Code::FailedPrecondition,
            Self::Volumes(error) => match error {
                Volume::NotFound(_) => Code::NotFound,
                Volume::Exists(_) => Code::AlreadyExists,
                Volume::InvalidSettings(_) | Volume::EmptyKey | Volume::LongKey => {
                    Code::InvalidArgument
                }
                Volume::NoSpace { .. } => Code::ResourceExhausted,
                // Kubelet then takes the volume to be half staged, and later unstages it.
                Volume::Unavailable { .. } => Code::Unavailable,
                _ if error.category() == Category::Busy => Code::FailedPrecondition,
                _ => Code::Internal,
            },
            Self::Io(error) if error.kind() == ErrorKind::StorageFull => Code::ResourceExhausted,
            Self::Io(_) => Code::Internal,
        }
    }
}

pub fn log(message: impl Display) {
    use io::Write;
    let _ = writeln!(io::stderr(), "{}", printable(&message.to_string()));
}
