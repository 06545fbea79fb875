use std::io;
use std::path::PathBuf;

use crate::daemon::Name;
use crate::error::{Categorized, Category};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{} does not list {name}", .table.display())]
    NotListed { table: PathBuf, name: Name },
    #[error("/etc/crypttab lists the same device as {0}; remove one")]
    ListedBySystemd(Name),
    #[error("{0}")]
    BadLine(String),
    #[error(transparent)]
    Io(#[from] io::Error),
}

impl Categorized for Error {
    fn category(&self) -> Category {
        match self {
            Self::NotListed { .. } => Category::NotFound,
            Self::ListedBySystemd(_) => Category::Busy,
            Self::Io(error) => error.category(),
            Self::BadLine(_) => Category::Invalid,
        }
    }
}
