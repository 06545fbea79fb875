//! Learning that a file has been emptied, even if it has been filled again since, as `cp` does.
//!
//! Truncating a file also discards the private copies that processes have made of its pages, and
//! nothing else does. So this makes such a copy of the first page, and changes it.

use std::fs::File;
use std::io::{self, IoSlice, IoSliceMut};

use memmap2::{MmapOptions, MmapRaw};
use nix::errno::Errno;
use nix::sys::uio::{RemoteIoVec, process_vm_readv, process_vm_writev};
use nix::unistd::getpid;

const MARK: &[u8; 16] = b"not yet emptied.";

/// The page is reached only through system calls, because touching it is fatal while the file is empty.
pub struct TruncationWatch(MmapRaw);

impl TruncationWatch {
    pub fn new(file: &File) -> io::Result<Self> {
        // SAFETY: no reference to the mapping's memory is ever made.
        let watch = Self(unsafe { MmapOptions::new().len(MARK.len()).map_copy(file) }?.into());
        process_vm_writev(getpid(), &[IoSlice::new(MARK)], &watch.place())?;
        Ok(watch)
    }

    fn place(&self) -> [RemoteIoVec; 1] {
        [RemoteIoVec { base: self.0.as_ptr().addr(), len: MARK.len() }]
    }

    pub fn has_fired(&self) -> bool {
        let mut found = [0; MARK.len()];
        match process_vm_readv(getpid(), &mut [IoSliceMut::new(&mut found)], &self.place()) {
            Ok(_) => found != *MARK,
            Err(error) => error == Errno::EFAULT,
        }
    }
}
