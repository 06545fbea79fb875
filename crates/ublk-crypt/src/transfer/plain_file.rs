//! The end of a transfer that is not the volume.

use std::fs::{File, Metadata};
use std::io;
use std::os::unix::fs::FileTypeExt;
use std::path::Path;

use nix::fcntl::{FcntlArg, fcntl};

use crate::sys::file::LARGEST_PIPE;

pub enum PlainFile<'a> {
    Named(&'a Path),
    /// Standard input or output, used from where it stands.
    Standard(File),
}

impl PlainFile<'_> {
    pub(super) fn path(&self) -> Option<&Path> {
        if let Self::Named(path) = self { Some(path) } else { None }
    }

    pub(super) fn metadata(&self) -> io::Result<Metadata> {
        match self {
            Self::Named(path) => path.metadata(),
            Self::Standard(file) => file.metadata(),
        }
    }
}

pub(super) fn holds_data(metadata: &Metadata) -> bool {
    metadata.is_file() || metadata.file_type().is_block_device()
}

/// Fewer, larger transfers. It fails harmlessly on anything but a pipe.
pub(super) fn widen_pipe(file: &File) {
    let _ = fcntl(file, FcntlArg::F_SETPIPE_SZ(LARGEST_PIPE as i32));
}
