//! A range of a volume to cipher, and the sizes that it is cut by.

use std::ptr;

/// Offsets and lengths are multiples of this, the AES block size.
pub const BLOCK_SIZE: usize = 16;

pub(crate) const MIN_SECTOR: usize = 512;
pub(crate) const MAX_SECTOR: usize = 4096;

/// One pass over a range. `source` and `target` are equal or do not overlap.
#[derive(Clone, Copy)]
pub(crate) struct Pass {
    pub offset: u64,
    pub source: *const u8,
    pub target: *mut u8,
    pub len: usize,
}

impl Pass {
    /// Cuts off the first `len` bytes and returns them.
    pub fn take(&mut self, len: usize) -> Self {
        let front = Self { len, ..*self };
        self.offset += len as u64;
        self.source = self.source.wrapping_add(len);
        self.target = self.target.wrapping_add(len);
        self.len -= len;
        front
    }

    /// Ciphers a copy of each `unit` that the range touches, and stores only the part asked for.
    ///
    /// # Safety
    ///
    /// The pointers must be valid for `len` bytes.
    pub unsafe fn through_scratch(mut self, unit: usize, cipher: impl Fn(u64, &mut [u8])) {
        let mut scratch = [0; MAX_SECTOR];
        while self.len > 0 {
            let skip = (self.offset % unit as u64) as usize;
            let part = self.take(self.len.min(unit - skip));
            // SAFETY: `part` lies inside the caller's range, and `skip + part.len <= unit`.
            unsafe {
                ptr::copy_nonoverlapping(part.source, scratch[skip..].as_mut_ptr(), part.len);
                cipher(part.offset - skip as u64, &mut scratch[..unit]);
                ptr::copy_nonoverlapping(scratch[skip..].as_ptr(), part.target, part.len);
            }
        }
    }
}
