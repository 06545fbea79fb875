use std::io;
use std::path::PathBuf;

use crate::daemon::Name;
use crate::error::{Categorized, Category};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{} does not list {name}", .table.display())]
    NotListed { table: PathBuf, name: Name },
    #[error("{}: line {number}: {fault}", .table.display())]
    Line { table: PathBuf, number: usize, fault: Fault },
    #[error(
        "{} is not the volume that fixate-volume-key= names, and may have been swapped; its key has \
         the hash {found}",
        .device.display()
    )]
    OtherVolumeKey { device: PathBuf, found: String },
    #[error(transparent)]
    Io(#[from] io::Error),
}

/// Why a line of the crypttab is refused.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Fault {
    #[error("the file is not plain text; save it as UTF-8")]
    NotText,
    #[error("it has a no-break space; use a plain one")]
    NoBreakSpace,
    #[error("it names no device")]
    NoDevice,
    #[error("{name:?} is not a name: {rule}")]
    BadName { name: String, rule: &'static str },
    #[error("the name {name} is used on line {first} already")]
    NameRepeated { name: Name, first: usize },
    #[error("{} is not an absolute path; a line is NAME DEVICE KEY-FILE OPTIONS", .0.display())]
    RelativePath(PathBuf),
    #[error("{} cannot be named in a mount unit; name the device by its UUID=", .0.display())]
    UnmountableDevice(PathBuf),
    #[error("the option {option} is not supported; {remedy}")]
    Unsupported { option: String, remedy: &'static str },
    #[error("{0} is a safeguard, and its value is not valid")]
    BadSafeguard(String),
    #[error("/etc/crypttab lists the same device as {0}; remove one")]
    ListedBySystemd(Name),
}

impl Categorized for Error {
    fn category(&self) -> Category {
        match self {
            Self::NotListed { .. } => Category::NotFound,
            Self::Line { fault: Fault::ListedBySystemd(_), .. } => Category::Busy,
            Self::Line { .. } => Category::Invalid,
            Self::OtherVolumeKey { .. } => Category::Denied,
            Self::Io(error) => error.category(),
        }
    }
}
