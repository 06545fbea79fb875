//! Where a request's plaintext is, and ciphering between there and a buffer of ours.

use std::os::fd::{AsRawFd, BorrowedFd, RawFd};

use nix::errno::Errno;
use xts_engine::Xts;

use super::request::Outcome;
use super::scatter::{Cursor, Span};

#[derive(Clone, Copy)]
pub enum Plaintext<'a> {
    /// Ciphered where it is, so that the cipher's pass is also the copy.
    Memory(&'a [Span]),
    /// From this position on. It is copied through our buffer.
    File(BorrowedFd<'a>, u64),
}

/// A [`Plaintext`], kept while its request is in flight.
#[derive(Default)]
pub(super) struct HeldPlaintext {
    spans: Vec<Span>,
    file: Option<RawFd>,
}

/// A position in a [`HeldPlaintext`].
#[derive(Clone, Copy, Default)]
pub(super) struct Position {
    in_spans: Cursor,
    in_file: u64,
}

impl HeldPlaintext {
    /// Returns its start.
    #[inline(always)]
    pub fn hold(&mut self, plaintext: Plaintext<'_>) -> Position {
        match plaintext {
            Plaintext::Memory(spans) => {
                self.file = None;
                self.spans.clear();
                self.spans.extend_from_slice(spans);
                Position::default()
            }
            Plaintext::File(file, in_file) => {
                self.file = Some(file.as_raw_fd());
                Position { in_file, ..Position::default() }
            }
        }
    }

    pub fn advance(&self, position: &mut Position, len: usize) {
        match self.file {
            Some(_) => position.in_file += len as u64,
            None => position.in_spans.skip(&self.spans, len),
        }
    }

    /// Encrypts into `buffer`, or decrypts out of it. `offset` is its place in the volume.
    ///
    /// # Safety
    ///
    /// What was held must still be mapped, or open.
    #[inline(always)]
    pub unsafe fn cipher<const ENCRYPT: bool>(
        &self,
        position: Position,
        xts: &Xts,
        offset: u64,
        buffer: &mut [u8],
    ) -> Outcome {
        let Some(file) = self.file else {
            // SAFETY: the caller vouches for the spans.
            unsafe { position.in_spans.cipher::<ENCRYPT>(&self.spans, xts, offset, buffer) };
            return Ok(());
        };
        // SAFETY: the caller vouches for the descriptor.
        let file = unsafe { BorrowedFd::borrow_raw(file) };
        let copied = if ENCRYPT {
            rustix::io::pread(file, &mut *buffer, position.in_file)
                .inspect(|_| xts.encrypt(offset, buffer))
        } else {
            xts.decrypt(offset, buffer);
            rustix::io::pwrite(file, buffer, position.in_file)
        };
        if copied == Ok(buffer.len()) { Ok(()) } else { Err(Errno::EIO) }
    }
}
