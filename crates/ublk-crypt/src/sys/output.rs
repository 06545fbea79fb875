//! Writing a large file from front to back.

use std::fs::File;
use std::io;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::Path;

use atomic_write_file::AtomicWriteFile;
use atomic_write_file::unix::OpenOptionsExt as _;

use super::file::start_writeback;

const HOLE: [u8; 4096] = [0; 4096];
const WRITEBACK_STEP: u64 = 8 << 20;

/// A file for its owner alone, which takes its name only when it is committed.
pub fn create_unnamed(path: &Path) -> io::Result<AtomicWriteFile> {
    AtomicWriteFile::options().read(true).mode(0o600).preserve_mode(false).open(path)
}

/// Leaves out blocks of zeros, so the range must be a hole so far.
pub fn write_sparsely(file: &File, data: &[u8], offset: u64) -> io::Result<()> {
    let holes: Vec<_> = data.chunks(HOLE.len()).map(|block| HOLE.starts_with(block)).collect();
    let mut start = 0;
    for run in holes.chunk_by(bool::eq) {
        let end = data.len().min(start + run.len() * HOLE.len());
        if !run[0] {
            file.write_all_at(&data[start..end], offset + start as u64)?;
        }
        start = end;
    }
    Ok(())
}

/// Keeps the disk working while the rest of a file is produced.
#[derive(Default)]
pub struct Writeback {
    started_up_to: u64,
}

impl Writeback {
    pub fn advance(&mut self, file: &File, written_up_to: u64) {
        if written_up_to >= self.started_up_to + WRITEBACK_STEP {
            // A pipe refuses, and any real error comes up again with the flush.
            let _ = start_writeback(file, self.started_up_to, written_up_to - self.started_up_to);
            self.started_up_to = written_up_to;
        }
    }
}
