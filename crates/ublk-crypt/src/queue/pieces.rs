//! Reads and writes, a buffer at a time.

use std::slice;
use std::sync::Mutex;
use std::sync::atomic::Ordering::Relaxed;

use io_uring::opcode;
use nix::errno::Errno;
use nix::sys::uio::{pread, pwrite};

use super::backlog::LONG;
use super::buffers::Layout;
use super::request::{DataOffset, Op, Outcome, Tag, is_out_of_space};
use super::ring::STORE_FILE;
use super::state::{PIECE, Piece, Queue};
use crate::volume::{Access, Change, Volume};

impl Queue<'_> {
    #[inline(always)]
    pub(super) fn start_piece(&mut self, tag: Tag, buffer: u16) {
        let (start, size) = self.buffers.get(buffer);
        let job = &mut self.jobs[usize::from(tag)];
        let len = job.uncut.min(size as u64) as usize;
        let piece = Piece { tag, offset: job.next, len, transferred: 0, cursor: job.cursor };
        self.pieces[usize::from(buffer)] = piece;
        job.next = job.next.after(len as u64);
        job.uncut -= len as u64;
        job.pieces_in_flight += 1;
        if job.uncut > 0 {
            if job.request.op != Op::WriteZeroes {
                job.cursor.skip(&job.spans, len);
            }
            self.backlog.continue_later(tag, job.request.len - job.uncut);
        }

        // SAFETY: the buffer is this piece's alone, and no I/O on it has started.
        let data = unsafe { slice::from_raw_parts_mut(start, len) };
        let (xts, offset) = (&*self.volume.cipher, piece.offset.for_cipher());
        let op = job.request.op;
        match (op, self.config.layout) {
            (Op::Write, Layout::PerTag { .. }) => xts.encrypt(offset, data),
            // SAFETY: the submitter promised that the spans stay mapped.
            (Op::Write, Layout::Pool { .. }) => unsafe {
                piece.cursor.cipher::<true>(&job.spans, xts, offset, data)
            },
            (Op::WriteZeroes, _) => {
                data.fill(0);
                xts.encrypt(offset, data);
            }
            _ => {}
        }

        if self.config.access == Access::Inline {
            let outcome = self.transfer_inline(op, piece.offset, data);
            self.retire_piece(buffer, outcome);
        } else if op != Op::Read && self.volume.shared.waiting_for_space.load(Relaxed) != 0 {
            let outcome = self.write_alone(piece.offset, data);
            self.retire_piece(buffer, outcome);
        } else {
            self.backlog.sent_to_store(len);
            self.queue_transfer(buffer);
        }
    }

    #[inline(always)]
    fn transfer_inline(&self, op: Op, offset: DataOffset, mut data: &mut [u8]) -> Outcome {
        let mut position = offset.in_store(self.volume) as i64;
        while !data.is_empty() {
            let result = match op {
                Op::Read => pread(&self.store, data, position),
                _ => pwrite(&self.store, data, position),
            };
            let count = progress(result)?;
            (data, position) = (&mut data[count..], position + count as i64);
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
    fn queue_transfer(&mut self, buffer: u16) {
        let piece = &self.pieces[usize::from(buffer)];
        let request = &self.jobs[usize::from(piece.tag)].request;
        let start = self.buffers.get(buffer).0.wrapping_add(piece.transferred);
        let len = (piece.len - piece.transferred) as u32;
        let position = piece.offset.after(piece.transferred as u64).in_store(self.volume);
        let flags = if request.durable && self.config.access == Access::Direct {
            libc::RWF_DSYNC
        } else {
            0
        };
        let registered = matches!(self.config.layout, Layout::PerTag { registered: true, .. });
        let entry = match (request.op, registered) {
            (Op::Read, true) => {
                opcode::ReadFixed::new(STORE_FILE, start, len, 0).offset(position).build()
            }
            (Op::Read, false) => opcode::Read::new(STORE_FILE, start, len).offset(position).build(),
            (_, true) => opcode::WriteFixed::new(STORE_FILE, start, len, 0)
                .offset(position)
                .rw_flags(flags)
                .build(),
            (_, false) => {
                opcode::Write::new(STORE_FILE, start, len).offset(position).rw_flags(flags).build()
            }
        };
        // SAFETY: the piece keeps its buffer until this completes, and dropping the queue waits.
        unsafe { self.ring.push(&entry.user_data(PIECE | u64::from(buffer))) };
    }

    #[inline(always)]
    pub(super) fn piece_completed(&mut self, buffer: u16, result: Result<usize, Errno>) {
        let piece = &mut self.pieces[usize::from(buffer)];
        let outcome = progress(result).map(|count| piece.transferred += count);
        if outcome.is_ok() && piece.transferred < piece.len {
            return self.queue_transfer(buffer);
        }
        self.backlog.back_from_store(piece.len);
        if outcome.is_ok()
            && piece.len as u64 >= LONG
            && self.jobs[usize::from(piece.tag)].request.op == Op::Read
        {
            return self.backlog.decrypt_later(buffer);
        }
        self.retire_piece(buffer, outcome);
    }

    #[inline(always)]
    pub(super) fn retire_piece(&mut self, buffer: u16, outcome: Outcome) {
        let Piece { tag, offset, len, cursor, .. } = self.pieces[usize::from(buffer)];
        let job = &mut self.jobs[usize::from(tag)];
        let pooled = matches!(self.config.layout, Layout::Pool { .. });
        match outcome {
            Ok(()) if job.request.op == Op::Read => {
                // SAFETY: the buffer is this piece's alone, and its I/O has ended.
                let data = unsafe { slice::from_raw_parts_mut(self.buffers.get(buffer).0, len) };
                let (xts, offset) = (&*self.volume.cipher, offset.for_cipher());
                match pooled {
                    // SAFETY: the submitter promised that the spans stay mapped.
                    true => unsafe { cursor.cipher::<false>(&job.spans, xts, offset, data) },
                    false => xts.decrypt(offset, data),
                }
            }
            Ok(()) => {
                // SAFETY: the buffer is this piece's alone, and its I/O has ended.
                let ciphertext = unsafe { slice::from_raw_parts(self.buffers.get(buffer).0, len) };
                let Volume { write_log, shared, .. } = self.volume;
                write_log.record(shared, offset.in_store(self.volume), Change::Written(ciphertext));
            }
            Err(error) => {
                self.volume.shared.note_store_error(job.request.op.kind(), error);
                (job.error, job.uncut) = (Some(error), 0);
                self.backlog.abandon(tag);
            }
        }
        if pooled {
            self.buffers.give_back(buffer);
        }
        job.pieces_in_flight -= 1;
        if job.pieces_in_flight > 0 || job.uncut > 0 {
            return;
        }
        let durable = job.request.durable && job.request.op != Op::Read;
        match (job.error, durable, self.config.access) {
            (None, false, _) | (None, true, Access::Direct) => self.finish(tag, Ok(())),
            (None, true, _) => self.start_flush(tag),
            (Some(error), ..) => {
                // A synchronous write includes a flush, which may be what failed.
                if durable && self.config.access == Access::Direct && !is_out_of_space(error) {
                    self.volume.shared.flush_failed.store(true, Relaxed);
                }
                self.finish(tag, Err(error));
            }
        }
    }
}

/// How far one system call got. A store that ends early is an error, not a hole.
#[inline(always)]
fn progress(result: Result<usize, Errno>) -> Result<usize, Errno> {
    match result {
        Ok(0) => Err(Errno::EIO),
        Err(Errno::EINTR) => Ok(0),
        other => other,
    }
}
