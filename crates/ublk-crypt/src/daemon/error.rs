use std::io;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use super::name::Name;
use crate::error::{Categorized, Category};
use crate::sys::file::FileId;
use crate::{frontend, luks, queue, volume};

pub(super) type Result<T, E = Error> = std::result::Result<T, E>;

pub(super) const NO_KEYSLOT: &str = "its header has no keyslot left";

/// Success may come with something that the user should know.
pub type Reply = Result<Option<String>>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("there is no runtime directory; set XDG_RUNTIME_DIR or UBLK_CRYPT_RUNTIME_DIR")]
    NoRuntimeDirectory,
    #[error("{} is not your folder; choose another name", .0.display())]
    ForeignFolder(PathBuf),
    #[error("cannot read the record in {}, of format {version}: {source}; use the program that opened the volume", .folder.display())]
    UnreadableRecord {
        folder: PathBuf,
        version: u32,
        store: Option<FileId>,
        source: serde_json::Error,
    },
    #[error("{0} is not open; `ublk-crypt status` lists what is")]
    NotOpen(String),
    #[error("{0} is open already; close it or choose another name")]
    NameTaken(Name),
    #[error("{0} has lost its keeper; run its `open` command again")]
    NoKeeper(Name),
    #[error(
        "the device is in use by {0}, whose keeper died; open it under that name, or `close --force {0}`"
    )]
    StoreAbandoned(Name),
    #[error("{name} lost its keeper, and {why}; `close --force {name}` removes it")]
    CannotReopen { name: Name, why: String },
    #[error(
        "the volume's server is in a PID namespace that cannot be seen from here; run this on the host"
    )]
    ServerOutOfReach,
    #[error("the volume is not a whole number of blocks; change --logical-block-size")]
    PartialBlock,
    #[error(
        "the limit on file sizes, {0} bytes, would fail writes to the backing file; raise it (ulimit -f)"
    )]
    FileSizeLimit(u64),
    #[error(
        "a disk would outlive its server when this container stops, and hang the host; {0}, or accept losing cached writes then with --no-recovery"
    )]
    TiedToContainer(&'static str),
    #[error("{} exists only in this container, and the volume would belong to the host; mount it from the host", .0.display())]
    NotOnHost(PathBuf),
    #[error("{} is not the header of {name}; give that with --header", .path.display())]
    WrongHeader { path: PathBuf, name: Name },
    #[error("the name belongs to another volume now; try again")]
    OtherVolume,
    #[error("the keeper is being replaced; try again")]
    TryAgain,
    #[error("the volume has failed: {0}; close it")]
    Failed(String),
    #[error("the volume is suspended already")]
    AlreadySuspended,
    #[error("{NO_KEYSLOT}, so nothing could resume the volume; it was not suspended")]
    NoKeyslot,
    #[error("the volume holds swap, and suspending it would hang the machine; run `swapoff` first")]
    HoldsSwap,
    #[error("the volume is not suspended")]
    NotSuspended,
    #[error("the keeper has no key that it could check; give it one with `resume`")]
    NoKey,
    #[error(
        "the volume was opened without recovery, so its server cannot be stopped; close it and open it again"
    )]
    NoRecovery,
    #[error("{}", frontend::Error::NoServer)]
    NoServer,
    #[error("the backing store is stalled, so nothing was changed; check that disk, and try again")]
    Stalled,
    #[error(
        "the volume's users are cut off, but the backing store is stalled; it is flushed and freed once it answers"
    )]
    StalledClosing,
    #[error(
        "the backing file has been deleted or replaced, so closing would destroy the data; `ublk-crypt status` says how to save it, or use --force"
    )]
    StoreDeleted,
    #[error("the backing store has shrunk, and a volume can only grow; close it")]
    Shrunk,
    #[error(
        "the volume is closed, but its last writes did not reach the backing store; check that disk, then the filesystem"
    )]
    Unflushed,
    #[error(
        "the volume is closed, but its last writes could not be flushed, because {0}; run `sync`"
    )]
    FlushImpossible(String),
    #[error(
        "the {0} was killed while it started, probably for lack of memory; free some, or raise the limit"
    )]
    KilledStarting(&'static str),
    #[error("the {process} {how} while it started")]
    DiedStarting { process: &'static str, how: String },
    #[error("a ublk device could deadlock memory reclaim without CAP_SYS_RESOURCE; grant it")]
    NotAnIoFlusher,
    #[error("cannot lock memory ({0}); free some, or grant CAP_IPC_LOCK")]
    CannotLockMemory(nix::Error),
    #[error("{} exists already; remove it, or name another file", .0.display())]
    TargetExists(PathBuf),
    #[error(
        "{} is a block device, and a snapshot goes to a new file; take one, and `cp` it there",
        .0.display()
    )]
    TargetIsDevice(PathBuf),
    #[error("no snapshot can be taken, because {0}")]
    SnapshotUnsafe(&'static str),
    #[error(
        "the volume's header is not detached, so it is part of the snapshot; leave out --header"
    )]
    HeaderNotDetached,
    #[error("another snapshot of this volume is under way; wait until it is done")]
    SnapshotUnderWay,
    #[error("no snapshot can be taken while the volume is {0}")]
    CannotSnapshot(String),
    #[error("the snapshot was given up, because {0}; the volume is unharmed, so try again")]
    SnapshotBroken(&'static str),
    #[error(transparent)]
    Remote(#[from] RemoteError),
    #[error(transparent)]
    Frontend(#[from] frontend::Error),
    #[error(transparent)]
    Queue(#[from] queue::Error),
    #[error(transparent)]
    Volume(#[from] volume::Error),
    #[error(transparent)]
    Luks(#[from] luks::Error),
    #[error(transparent)]
    Io(#[from] io::Error),
}

impl From<nix::Error> for Error {
    fn from(error: nix::Error) -> Self {
        Self::Io(error.into())
    }
}

impl Categorized for Error {
    fn category(&self) -> Category {
        use Error::*;
        match self {
            ForeignFolder(_) | NotAnIoFlusher | TiedToContainer(_) => Category::Denied,
            KilledStarting(_) | CannotLockMemory(_) => Category::NoMemory,
            NotOpen(_) | WrongHeader { .. } | OtherVolume | NotOnHost(_) => Category::NotFound,
            NameTaken(_) | StoreAbandoned(_) | CannotReopen { .. } | ServerOutOfReach => {
                Category::Busy
            }
            TryAgain | NoServer | Stalled | StalledClosing | StoreDeleted => Category::Busy,
            TargetExists(_) | TargetIsDevice(_) | SnapshotUnderWay | CannotSnapshot(_) => {
                Category::Busy
            }
            SnapshotUnsafe(_) | NoKeyslot | HoldsSwap => Category::Busy,
            Remote(error) => error.category,
            Frontend(error) => error.category(),
            Queue(error) => error.category(),
            Volume(error) => error.category(),
            Luks(error) => error.category(),
            Io(error) => error.category(),
            _ => Category::Invalid,
        }
    }
}

/// An error from another of our processes, which may be of another version.
#[derive(Clone, Debug, Serialize, Deserialize, thiserror::Error)]
#[error("{message}")]
pub struct RemoteError {
    #[serde(rename = "exit")]
    pub(super) category: Category,
    message: String,
    /// The command was not carried out, and should be sent again.
    #[serde(default)]
    pub(super) try_again: bool,
}

impl From<&Error> for RemoteError {
    fn from(error: &Error) -> Self {
        let try_again = matches!(error, Error::TryAgain);
        Self { category: error.category(), message: error.to_string(), try_again }
    }
}
