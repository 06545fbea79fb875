//! A descriptor chain, copied once and checked, to a request. Descriptors may split anywhere.

use virtio_bindings::virtio_blk::*;
use virtio_bindings::virtio_ring::{VRING_DESC_F_INDIRECT, VRING_DESC_F_NEXT, VRING_DESC_F_WRITE};

use super::device::MAX_ZEROES_SECTORS;
use super::memory::{GuestMemory, read_once};
use super::vring::Broken;
use crate::queue::{Op, Request, SECTOR, Span};

/// A header, 1024 data segments and a status.
const MAX_DESCRIPTORS: usize = 1026;
const DESCRIPTOR_SIZE: u64 = 16;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Action {
    /// For the queue. Any data is in [`Chain::data`].
    Submit(Request),
    /// Write the disk's serial number to [`Chain::data`].
    Identify,
    /// Answer with this status.
    Refuse(u8),
}

const MALFORMED: Action = Action::Refuse(VIRTIO_BLK_S_IOERR as u8);
const UNSUPPORTED: Action = Action::Refuse(VIRTIO_BLK_S_UNSUPP as u8);

#[derive(Default)]
struct Spans {
    list: Vec<Span>,
    len: u64,
}

impl Spans {
    /// Copies out and removes the first 16 bytes.
    #[inline]
    fn take_front(&mut self) -> Option<u128> {
        self.len = self.len.checked_sub(16)?;
        // SAFETY: the spans came from guest memory that the caller of `parse` is still borrowing.
        let front = unsafe { read_once(&self.list) };
        let mut left = 16;
        for span in &mut self.list {
            let cut = span.len.min(left);
            (span.start, span.len, left) =
                (span.start.wrapping_add(cut), span.len - cut, left - cut);
            if left == 0 {
                break;
            }
        }
        Some(front)
    }
}

/// Working space that is reused for every request.
#[derive(Default)]
pub struct Chain {
    readable: Spans,
    writable: Spans,
    /// The addresses of the last request's first descriptors, header and status.
    touched: [usize; 5],
}

impl Chain {
    /// The data of the request last parsed.
    #[inline]
    pub fn data(&self) -> &[Span] {
        if self.writable.len > 0 { &self.writable.list } else { &self.readable.list }
    }

    /// A client with one request at a time reuses the same places. Asking for them together
    /// overlaps cache misses that would otherwise each wait for the one before.
    #[inline]
    pub fn prefetch_likely_places(&self) {
        self.touched.into_iter().for_each(super::memory::prefetch);
    }

    /// Returns what to do and where the status goes. A chain with no status byte is [`Broken`].
    #[inline]
    pub fn parse(
        &mut self,
        memory: &GuestMemory,
        table: u64,
        size: u16,
        head: u16,
    ) -> Result<(Action, *mut u8), Broken> {
        let (sound, status) = self.walk(memory, table, size.into(), head)?;
        self.touched[3] = self.readable.list.first().map_or(0, |header| header.start as usize);
        self.touched[4] = status as usize;
        let action = if sound { self.interpret().unwrap_or(MALFORMED) } else { MALFORMED };
        Ok((action, status))
    }

    #[inline]
    fn walk(
        &mut self,
        memory: &GuestMemory,
        mut table: u64,
        mut size: u64,
        head: u16,
    ) -> Result<(bool, *mut u8), Broken> {
        for spans in [&mut self.readable, &mut self.writable] {
            spans.list.clear();
            spans.len = 0;
        }
        let (mut index, mut indirect, mut sound) = (u64::from(head), false, true);
        let mut last_writable = None;
        // The extra turn is for the descriptor that points to an indirect table.
        for count in 0..MAX_DESCRIPTORS + 1 {
            let place = table
                .checked_add(index * DESCRIPTOR_SIZE)
                .filter(|_| index < size)
                .ok_or(Broken)?;
            let descriptor =
                memory.read_descriptor(place, &mut self.touched[count.min(2)]).ok_or(Broken)?;
            let (address, len) = (descriptor as u64, u64::from((descriptor >> 64) as u32));
            let flags = u32::from((descriptor >> 96) as u16);
            if flags & VRING_DESC_F_INDIRECT != 0 {
                if indirect {
                    return Err(Broken);
                }
                (table, size, index, indirect) = (address, len / DESCRIPTOR_SIZE, 0, true);
                continue;
            }
            if len > 0 {
                let writable = flags & VRING_DESC_F_WRITE != 0;
                sound &= writable || last_writable.is_none();
                if writable {
                    last_writable = Some(address.saturating_add(len - 1));
                }
                let spans = if writable { &mut self.writable } else { &mut self.readable };
                spans.len += len;
                // Crossing regions adds spans, and memory use must not be the client's to choose.
                sound = sound
                    && spans.list.len() < MAX_DESCRIPTORS
                    && memory.visit(address, len, |run| spans.list.push(run)).is_some();
            }
            if flags & VRING_DESC_F_NEXT == 0 {
                let status =
                    last_writable.and_then(|address| memory.run_at(address, 1)).ok_or(Broken)?;
                return Ok((sound, status.start));
            }
            index = (descriptor >> 112) as u64;
        }
        Err(Broken)
    }

    #[inline]
    fn interpret(&mut self) -> Option<Action> {
        self.writable.list.last_mut()?.len -= 1;
        self.writable.len -= 1;
        let header = self.readable.take_front()?;
        let transfer = |op, len| {
            Action::Submit(Request { op, sector: (header >> 64) as u64, len, durable: false })
        };
        Some(match (header as u32, self.readable.len, self.writable.len) {
            // The used ring reports the length in 32 bits.
            (VIRTIO_BLK_T_IN, 0, len) if len < u32::MAX.into() => transfer(Op::Read, len),
            (VIRTIO_BLK_T_OUT, len, 0) if len < u32::MAX.into() => transfer(Op::Write, len),
            (VIRTIO_BLK_T_FLUSH, 0, 0) => Action::Submit(Request::FLUSH),
            (VIRTIO_BLK_T_GET_ID, 0, _) => Action::Identify,
            (kind @ (VIRTIO_BLK_T_DISCARD | VIRTIO_BLK_T_WRITE_ZEROES), 16, 0) => {
                range_request(kind, self.readable.take_front()?)
            }
            (VIRTIO_BLK_T_IN | VIRTIO_BLK_T_OUT | VIRTIO_BLK_T_FLUSH | VIRTIO_BLK_T_GET_ID, ..) => {
                MALFORMED
            }
            _ => UNSUPPORTED,
        })
    }
}

fn range_request(kind: u32, range: u128) -> Action {
    let (sector, sectors, flags) = (range as u64, (range >> 64) as u32, (range >> 96) as u32);
    let op = match (kind, flags) {
        (VIRTIO_BLK_T_DISCARD, 0) => Op::Discard,
        (VIRTIO_BLK_T_WRITE_ZEROES, _) if sectors > MAX_ZEROES_SECTORS => return MALFORMED,
        // Unmapping is only allowed, not asked for, and a hole would not decrypt to zeros.
        (VIRTIO_BLK_T_WRITE_ZEROES, 0 | VIRTIO_BLK_WRITE_ZEROES_FLAG_UNMAP) => Op::WriteZeroes,
        _ => return UNSUPPORTED,
    };
    Action::Submit(Request { op, sector, len: u64::from(sectors) * SECTOR, durable: false })
}
