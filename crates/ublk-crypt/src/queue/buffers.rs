//! A queue's I/O buffers: a reserve that is enough to make progress, and room for loans.
//!
//! Both come in chunks. The lowest free buffer is always the next one used, so it is likely to be in
//! the cache, and the chunks that throughput does not need fall out of use.

use std::io;
use std::ops::Range;

use memmap2::{Advice, MmapMut, MmapRaw};

use super::scatter::Span;
use crate::secret::lock_on_fault;

/// A huge page, which a disk takes in one segment.
const LOAN: usize = 2 << 20;
/// Keeps the starts of buffers from sharing cache sets.
const GAP: usize = 4096;
/// No page is larger.
const RESERVE_ALIGNMENT: usize = 64 << 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Size {
    /// So that a deep queue of short requests needs little memory.
    Small,
    /// Stays in the second-level cache between the cipher and the copy.
    Large,
}

impl Size {
    pub const fn bytes(self) -> usize {
        [16 << 10, 128 << 10][self as usize]
    }

    const fn reserve(self) -> usize {
        [3 * (Self::Small.bytes() + GAP), Self::Large.bytes()][self as usize]
    }

    const fn count_in(self, len: usize) -> usize {
        (len + GAP) / (self.bytes() + GAP)
    }
}

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Buffer {
    pub start: *mut u8,
    pub size: u32,
    /// Below [`Buffers::count`].
    pub index: u16,
    pub chunk: u8,
    slot: u8,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum State {
    Reserve,
    Absent,
    Requested,
    OnLoan,
    /// Not asked for again until the next review.
    Refused,
}

struct Chunk {
    memory: Span,
    size: Size,
    first_index: u16,
    state: State,
    /// A bit for each buffer.
    free: u128,
    recently_used: bool,
}

impl Chunk {
    fn all(&self) -> u128 {
        (1 << self.size.count_in(self.memory.len)) - 1
    }

    /// A buffer can hold plaintext.
    fn wipe(&mut self) {
        // SAFETY: the chunk lies in the mapping, and its owner knows that none of it is in use.
        unsafe { libc::explicit_bzero(self.memory.start.cast(), self.memory.len) };
    }
}

pub(super) struct Buffers {
    mapping: MmapRaw,
    chunks: Vec<Chunk>,
    /// Each size's chunks, of which the first is its reserve.
    by_size: [Range<usize>; 2],
    count: usize,
}

impl Buffers {
    /// Makes room for loans of about `budget` bytes, and has none yet.
    pub fn new(budget: usize, depth: usize, locked: bool) -> io::Result<Self> {
        let loans = (budget / LOAN).max(2);
        let small_loans = depth.div_ceil(Size::Small.count_in(LOAN)).min(loans / 2);
        let mapping = MmapRaw::from(MmapMut::map_anon((loans + 2) * LOAN)?);
        mapping.advise(Advice::DontDump)?;
        if locked {
            lock_on_fault(mapping.as_ptr(), mapping.len())?;
        }
        let mut next_loan = mapping.as_ptr().align_offset(LOAN) + LOAN;
        let mut next_reserve = next_loan - LOAN;
        // Not every kernel has huge pages.
        let _ = mapping.advise_range(Advice::NoHugePage, next_reserve, LOAN);
        let _ = mapping.advise_range(Advice::HugePage, next_loan, loans * LOAN);
        let by_size = [0..1 + small_loans, 1 + small_loans..2 + loans];
        let mut buffers = Self { mapping, chunks: Vec::new(), by_size, count: 0 };
        for (size, loans) in [(Size::Small, small_loans), (Size::Large, loans - small_loans)] {
            buffers.add_chunk(size, next_reserve, size.reserve(), State::Reserve);
            next_reserve += size.reserve().next_multiple_of(RESERVE_ALIGNMENT);
            for _ in 0..loans {
                buffers.add_chunk(size, next_loan, LOAN, State::Absent);
                next_loan += LOAN;
            }
        }
        Ok(buffers)
    }

    fn add_chunk(&mut self, size: Size, offset: usize, len: usize, state: State) {
        let memory = Span { start: self.mapping.as_mut_ptr().wrapping_add(offset), len };
        let first_index = self.count as u16;
        let mut chunk = Chunk { memory, size, first_index, state, free: 0, recently_used: false };
        if state == State::Reserve {
            chunk.free = chunk.all();
            // This also faults it in.
            chunk.wipe();
        }
        self.count += size.count_in(len);
        self.chunks.push(chunk);
    }

    pub fn count(&self) -> usize {
        self.count
    }

    pub fn chunk_count(&self) -> usize {
        self.chunks.len()
    }

    pub fn memory(&self, chunk: u8) -> Span {
        self.chunks[usize::from(chunk)].memory
    }

    pub fn reserves(&self) -> [u8; 2] {
        self.by_size.each_ref().map(|chunks| chunks.start as u8)
    }

    #[inline(always)]
    pub fn take(&mut self, size: Size) -> Option<Buffer> {
        let number = self.by_size[size as usize].clone().find(|&at| self.chunks[at].free != 0)?;
        let chunk = &mut self.chunks[number];
        let slot = chunk.free.trailing_zeros() as usize;
        chunk.free &= chunk.free - 1;
        chunk.recently_used = true;
        Some(Buffer {
            start: chunk.memory.start.wrapping_add(slot * (size.bytes() + GAP)),
            size: size.bytes() as u32,
            index: chunk.first_index + slot as u16,
            chunk: number as u8,
            slot: slot as u8,
        })
    }

    #[inline(always)]
    pub fn give_back(&mut self, buffer: Buffer) {
        self.chunks[usize::from(buffer.chunk)].free |= 1 << buffer.slot;
    }

    /// The chunk to ask for next, unless one is on its way or the budget is spent.
    pub fn request_loan(&mut self, size: Size) -> Option<u8> {
        let mut numbers = self.by_size[size as usize].clone();
        let is_pending = |chunk: &Chunk| matches!(chunk.state, State::Requested | State::Refused);
        if self.chunks[numbers.clone()].iter().any(is_pending) {
            return None;
        }
        let number = numbers.find(|&at| self.chunks[at].state == State::Absent)?;
        self.chunks[number].state = State::Requested;
        Some(number as u8)
    }

    pub fn loan_arrived(&mut self, chunk: u8, usable: bool) {
        let chunk = &mut self.chunks[usize::from(chunk)];
        (chunk.state, chunk.free) =
            if usable { (State::OnLoan, chunk.all()) } else { (State::Refused, 0) };
    }

    /// Frees each loan that has not been used since the last review, after `release` has seen it.
    /// Returns whether any is left.
    pub fn review_loans(&mut self, mut release: impl FnMut(u8)) -> bool {
        for (number, chunk) in self.chunks.iter_mut().enumerate() {
            let unused = !std::mem::take(&mut chunk.recently_used) && chunk.free == chunk.all();
            match chunk.state {
                State::OnLoan if unused => chunk.wipe(),
                State::Refused => {}
                _ => continue,
            }
            release(number as u8);
            (chunk.state, chunk.free) = (State::Absent, 0);
            let Span { start, len } = chunk.memory;
            // SAFETY: the chunk lies in the mapping, and none of it is in use.
            unsafe { libc::madvise(start.cast(), len, libc::MADV_DONTNEED_LOCKED) };
        }
        self.chunks.iter().any(|chunk| chunk.state == State::OnLoan)
    }
}

impl Drop for Buffers {
    fn drop(&mut self) {
        let holds_data = |chunk: &&mut Chunk| matches!(chunk.state, State::Reserve | State::OnLoan);
        self.chunks.iter_mut().filter(holds_data).for_each(Chunk::wipe);
    }
}
