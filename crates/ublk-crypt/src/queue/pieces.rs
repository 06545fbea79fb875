//! Reads and writes, a buffer at a time.

use std::slice;
use std::sync::Mutex;
use std::sync::atomic::Ordering::Relaxed;

use nix::errno::Errno;
use rustix::io::{pread, pwrite};

use super::backlog::LONG;
use super::buffers::Buffer;
use super::job::Job;
use super::request::{DataOffset, Op, Outcome, Tag, is_out_of_space};
use super::ring::{Operation, RETRY_DELAY, RETRY_TIMER, Ring, Transfer, was_not_tried};
use super::scatter::Span;
use super::state::{PIECE, PIECE_RETRY, Piece, Queue};
use crate::volume::{Access, Change, LastWrite, Volume};

impl<R: Ring> Queue<'_, R> {
    #[inline(always)]
    pub(super) fn start_piece(&mut self, tag: Tag, buffer: Buffer) {
        let job = &mut self.jobs[usize::from(tag)];
        let (op, len) = (job.request.op, job.uncut.min(buffer.size.into()) as usize);
        let (offset, in_plaintext) = (job.next, job.next_in_plaintext);
        self.pieces[usize::from(buffer.index)] =
            Piece { tag, buffer, offset, in_plaintext, len: len as u32, ..Piece::default() };
        job.next = offset.after(len as u64);
        job.uncut -= len as u64;
        job.pieces_in_flight += 1;
        if job.uncut > 0 {
            if op != Op::WriteZeroes {
                job.plaintext.advance(&mut job.next_in_plaintext, len);
            }
            self.backlog.continue_later(tag, job.request.len - job.uncut);
        }

        // SAFETY: the buffer is this piece's alone, and no I/O on it has started.
        let data = unsafe { slice::from_raw_parts_mut(buffer.start, len) };
        if op != Op::Read {
            let (Job { timing, plaintext, .. }, xts) = (&mut *job, &*self.volume.cipher);
            let encrypted = timing.in_cipher(|| {
                if op == Op::WriteZeroes {
                    data.fill(0);
                    xts.encrypt(offset.for_cipher(), data);
                    return Ok(());
                }
                // SAFETY: the submitter promised that the plaintext stays valid.
                unsafe { plaintext.cipher::<true>(in_plaintext, xts, offset.for_cipher(), data) }
            });
            if encrypted.is_err() {
                return self.end_piece(tag, buffer, encrypted);
            }
        }

        job.timing.sent_to_store();
        let is_full = op != Op::Read && self.volume.shared.waiting_for_space.load(Relaxed) != 0;
        if self.config.access == Access::Inline || is_full {
            let outcome = match self.config.access {
                Access::Inline => self.transfer_inline(op, offset, data),
                _ => self.write_alone(offset, data),
            };
            self.jobs[usize::from(tag)].timing.back_from_store();
            self.retire_piece(buffer.index, outcome);
        } else {
            self.backlog.sent_to_store(len);
            self.queue_transfer(buffer.index);
        }
    }

    #[inline(always)]
    fn transfer_inline(&self, op: Op, offset: DataOffset, mut data: &mut [u8]) -> Outcome {
        let mut position = offset.in_store(self.volume);
        while !data.is_empty() {
            let result = match op {
                Op::Read => pread(&self.store, &mut *data, position),
                _ => pwrite(&self.store, data, position),
            };
            let result = result.map_err(|error| Errno::from_raw(error.raw_os_error()));
            match progress(result.map(|count| count as u32)) {
                Err(error) if was_not_tried(error) => std::thread::sleep(RETRY_DELAY),
                Err(error) => return Err(error),
                Ok(count) => {
                    (data, position) = (&mut data[count as usize..], position + u64::from(count))
                }
            }
        }
        Ok(())
    }

    /// For a store that is full. Space that ext4 has just freed cannot be used until its journal
    /// commits. Until then Linux 7.3 can end one direct write by zeroing those in flight beside it.
    #[cold]
    fn write_alone(&self, offset: DataOffset, data: &mut [u8]) -> Outcome {
        static ONE_AT_A_TIME: Mutex<()> = Mutex::new(());
        let _turn = ONE_AT_A_TIME.lock();
        self.transfer_inline(Op::Write, offset, data)?;
        let committed = nix::unistd::fdatasync(&self.store);
        self.volume.shared.flush_failed.fetch_or(committed.is_err(), Relaxed);
        committed
    }

    /// Queues whatever part of the piece has not been transferred.
    #[inline(always)]
    pub(super) fn queue_transfer(&mut self, index: u16) {
        let piece = &self.pieces[usize::from(index)];
        let request = &self.jobs[usize::from(piece.tag)].request;
        let transfer = Transfer {
            is_write: request.op != Op::Read,
            memory: Span {
                start: piece.buffer.start.wrapping_add(piece.transferred as usize),
                len: (piece.len - piece.transferred) as usize,
            },
            chunk: piece.buffer.chunk,
            position: piece.offset.after(piece.transferred.into()).in_store(self.volume),
            durable: request.durable && self.config.access == Access::Direct,
            may_block: piece.was_refused,
        };
        // SAFETY: the piece keeps its buffer until this completes, and dropping the queue waits.
        unsafe { self.ring.start(PIECE | u64::from(index), Operation::Transfer(transfer)) };
    }

    #[inline(always)]
    pub(super) fn piece_completed(&mut self, index: u16, result: Result<u32, Errno>) {
        let piece = &mut self.pieces[usize::from(index)];
        let outcome = progress(result).map(|count| piece.transferred += count);
        if outcome.map_or_else(was_not_tried, |()| piece.transferred < piece.len) {
            return self.resume_piece(index, outcome.is_err());
        }
        let job = &mut self.jobs[usize::from(piece.tag)];
        job.timing.back_from_store();
        self.backlog.back_from_store(piece.len as usize);
        if outcome.is_ok() && u64::from(piece.len) >= LONG && job.request.op == Op::Read {
            return self.backlog.decrypt_later(index);
        }
        self.retire_piece(index, outcome);
    }

    /// Multipath devices refuse what would block, and do not always let the ring try again.
    #[cold]
    fn resume_piece(&mut self, index: u16, refused: bool) {
        let piece = &mut self.pieces[usize::from(index)];
        match refused && std::mem::replace(&mut piece.was_refused, true) {
            true => self.ring.start_timer(PIECE_RETRY | u64::from(index), &RETRY_TIMER),
            false => self.queue_transfer(index),
        }
    }

    /// The store is done with a piece.
    #[inline(always)]
    pub(super) fn retire_piece(&mut self, index: u16, mut outcome: Outcome) {
        let Piece { tag, buffer, offset, in_plaintext, len, .. } = self.pieces[usize::from(index)];
        let Job { request, timing, plaintext, .. } = &mut self.jobs[usize::from(tag)];
        let Volume { write_log, shared, cipher, .. } = self.volume;
        // SAFETY: the buffer is this piece's alone, and its I/O has ended.
        let data = unsafe { slice::from_raw_parts_mut(buffer.start, len as usize) };
        match outcome {
            Ok(()) if request.op == Op::Read => {
                // SAFETY: the submitter promised that the plaintext stays valid.
                outcome = timing.in_cipher(|| unsafe {
                    plaintext.cipher::<false>(in_plaintext, cipher, offset.for_cipher(), data)
                });
            }
            Ok(()) => {
                let position = offset.in_store(self.volume);
                let first_bytes = *data.first_chunk().expect("a piece has a sector");
                self.counters.set_last_write(LastWrite::Landed { position, first_bytes });
                write_log.record(shared, position, Change::Written(data));
            }
            Err(error) => {
                if request.op != Op::Read {
                    self.counters.set_last_write(LastWrite::Undefined);
                }
                shared.note_store_error(request.op.kind(), error);
                // A synchronous write includes a flush, which may be what failed.
                let flushes = request.op != Op::Read && self.config.access == Access::Direct;
                if request.durable && flushes && !is_out_of_space(error) {
                    shared.flush_failed.store(true, Relaxed);
                }
            }
        }
        self.end_piece(tag, buffer, outcome);
    }

    #[inline(always)]
    fn end_piece(&mut self, tag: Tag, buffer: Buffer, outcome: Outcome) {
        self.buffers.give_back(buffer);
        let job = &mut self.jobs[usize::from(tag)];
        if let Err(error) = outcome {
            (job.error, job.uncut) = (Some(error), 0);
            self.backlog.abandon(tag);
        }
        job.pieces_in_flight -= 1;
        if job.pieces_in_flight > 0 || job.uncut > 0 {
            return;
        }
        let needs_flush = job.request.durable
            && job.request.op != Op::Read
            && self.config.access != Access::Direct;
        match job.error {
            None if needs_flush => self.start_flush(tag),
            error => self.finish(tag, error.map_or(Ok(()), Err)),
        }
    }
}

/// How far one system call got. A store that ends early is an error, not a hole.
#[inline(always)]
fn progress(result: Result<u32, Errno>) -> Result<u32, Errno> {
    match result {
        Ok(0) => Err(Errno::EIO),
        Err(Errno::EINTR) => Ok(0),
        other => other,
    }
}
