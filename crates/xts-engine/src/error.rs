//! What a caller can get wrong: a key, a sector size or a back end.

use std::str::FromStr;

use crate::backend::Backend;

/// Why an [`Xts`](crate::Xts) could not be made.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The key has this unsupported length.
    #[error("an AES-XTS key has 32, 48 or 64 bytes, not {0}")]
    KeyLength(usize),
    /// The sector size is unsupported.
    #[error("a sector has 512, 1024, 2048 or 4096 bytes, not {0}")]
    SectorSize(usize),
    /// This CPU or build lacks the back end.
    #[error("the {0} engine does not run on this CPU")]
    Unavailable(Backend),
    /// No back end has this name.
    #[error("no engine is called {0:?}; choose one of {names}", names = Backend::ALL.map(Backend::name).join(", "))]
    UnknownBackend(String),
}

impl FromStr for Backend {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self, Error> {
        let known = Self::ALL.into_iter().find(|backend| backend.name() == name);
        known.ok_or_else(|| Error::UnknownBackend(name.to_owned()))
    }
}
