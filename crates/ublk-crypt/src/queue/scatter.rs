//! Ciphering between a buffer of ours and a client's scattered memory, in one pass.

use std::ptr;

use xts_engine::{BLOCK_SIZE, Xts};

/// A run of a client's memory, which the client may change at any moment.
#[derive(Clone, Copy, Debug)]
pub struct Span {
    pub start: *mut u8,
    pub len: usize,
}

/// A position in a list of spans.
#[derive(Clone, Copy, Debug, Default)]
pub struct Cursor {
    index: usize,
    used: usize,
}

impl Cursor {
    /// The next run of at most `limit` bytes. Panics past the end.
    #[inline]
    fn next(&mut self, spans: &[Span], limit: usize) -> Span {
        let run = self.peek(spans);
        let len = run.len.min(limit);
        self.used += len;
        Span { len, ..run }
    }

    #[inline]
    fn peek(&mut self, spans: &[Span]) -> Span {
        while self.used == spans[self.index].len {
            *self = Self { index: self.index + 1, used: 0 };
        }
        let span = spans[self.index];
        Span { start: span.start.wrapping_add(self.used), len: span.len - self.used }
    }

    #[inline]
    pub fn skip(&mut self, spans: &[Span], mut len: usize) {
        while len > 0 {
            len -= self.next(spans, len).len;
        }
    }

    /// # Safety
    ///
    /// The spans must be readable.
    #[inline]
    pub unsafe fn gather(&mut self, spans: &[Span], mut target: &mut [u8]) {
        while !target.is_empty() {
            let run = self.next(spans, target.len());
            // SAFETY: the caller vouches for the span, and `target` is at least as long.
            unsafe { ptr::copy_nonoverlapping(run.start, target.as_mut_ptr(), run.len) };
            target = &mut target[run.len..];
        }
    }

    /// # Safety
    ///
    /// The spans must be writable.
    pub unsafe fn scatter(&mut self, spans: &[Span], mut source: &[u8]) {
        while !source.is_empty() {
            let run = self.next(spans, source.len());
            // SAFETY: the caller vouches for the span, and `source` is at least as long.
            unsafe { ptr::copy_nonoverlapping(source.as_ptr(), run.start, run.len) };
            source = &source[run.len..];
        }
    }

    /// Encrypts from the spans into `buffer`, or decrypts from `buffer` into the spans.
    ///
    /// # Safety
    ///
    /// The spans must be mapped, and apart from `buffer`.
    #[inline]
    pub(super) unsafe fn cipher<const ENCRYPT: bool>(
        mut self,
        spans: &[Span],
        xts: &Xts,
        mut offset: u64,
        mut buffer: &mut [u8],
    ) {
        while !buffer.is_empty() {
            let whole_blocks = self.peek(spans).len.min(buffer.len()) / BLOCK_SIZE * BLOCK_SIZE;
            let (part, rest) = buffer.split_at_mut(whole_blocks.max(BLOCK_SIZE));
            // SAFETY: the caller vouches for the spans, and each run is as long as `part`.
            unsafe {
                match (whole_blocks, ENCRYPT) {
                    // This block straddles spans, so it is put together in our own buffer.
                    (0, true) => {
                        self.gather(spans, part);
                        xts.encrypt(offset, part);
                    }
                    (0, false) => {
                        xts.decrypt(offset, part);
                        self.scatter(spans, part);
                        part.fill(0);
                    }
                    (len, true) => {
                        xts.encrypt_raw(offset, self.next(spans, len).start, part.as_mut_ptr(), len)
                    }
                    (len, false) => {
                        xts.decrypt_raw(offset, part.as_ptr(), self.next(spans, len).start, len)
                    }
                }
            }
            offset += part.len() as u64;
            buffer = rest;
        }
    }
}
