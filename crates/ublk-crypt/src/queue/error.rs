use std::io;

use crate::error::{Categorized, Category};

/// Why a queue could not be made. A request's own error is an [`Outcome`](crate::queue::Outcome).
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(
        "io_uring is blocked here; set the sysctl kernel.io_uring_disabled to 0, or in a \
         container allow the io_uring system calls in its seccomp profile"
    )]
    RingBlocked,
    #[error("no memory for io_uring; raise the locked-memory limit (ulimit -l)")]
    NoMemoryForRing,
    #[error("cannot set up io_uring: {0}; Linux 6.6 or later is needed")]
    RingUnsupported(io::Error),
    #[error(transparent)]
    Io(#[from] io::Error),
}

impl Error {
    pub fn from_setup(error: io::Error) -> Self {
        match error.raw_os_error() {
            Some(libc::EPERM | libc::EACCES | libc::ENOSYS) => Self::RingBlocked,
            Some(libc::ENOMEM) => Self::NoMemoryForRing,
            Some(libc::EINVAL) => Self::RingUnsupported(error),
            _ => Self::Io(error),
        }
    }
}

impl Categorized for Error {
    fn category(&self) -> Category {
        match self {
            Self::RingBlocked => Category::Denied,
            Self::NoMemoryForRing => Category::NoMemory,
            Self::RingUnsupported(_) => Category::Unsupported,
            Self::Io(error) => error.category(),
        }
    }
}
