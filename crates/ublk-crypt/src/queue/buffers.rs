//! A queue's fixed set of I/O buffers.

use std::io;

use memmap2::{Advice, MmapMut, MmapRaw};

use super::request::Tag;
use crate::secret::Secret;

const PAGE: usize = 4096;
/// Pooled buffers come in two sizes, so that a deep queue of small requests needs little memory.
const SMALL: usize = 8 << 10;
/// Stays in the second-level cache between the cipher and the copy.
const LARGE: usize = 128 << 10;

#[derive(Clone, Copy, Debug)]
pub enum Layout {
    /// One buffer for each tag, which the front end fills and empties, ciphered in place.
    PerTag { size: usize, registered: bool },
    /// Requests borrow buffers a piece at a time. Only ciphertext rests in them.
    Pool { bytes: usize },
}

pub(super) struct Buffers {
    _plaintext: Option<Secret>,
    _ciphertext: Option<MmapRaw>,
    per_tag: bool,
    pub region: libc::iovec,
    /// Each buffer's start and size.
    slots: Vec<(*mut u8, usize)>,
    /// Stacks, so that the buffer still in the cache is the next one used.
    free_small: Vec<u16>,
    free_large: Vec<u16>,
}

impl Buffers {
    pub fn new(layout: Layout, depth: usize) -> io::Result<Self> {
        let (small, large, size) = match layout {
            Layout::PerTag { size, .. } => (0, depth, size),
            Layout::Pool { bytes } => {
                let small = depth.min(bytes / 4 / SMALL);
                (small, ((bytes - small * SMALL) / LARGE).max(1), LARGE)
            }
        };
        // The spare page keeps the starts of buffers from sharing cache sets.
        let len = small * SMALL + large * (size + PAGE);
        let (mut plaintext, mut ciphertext) = (None, None);
        let start = match layout {
            Layout::PerTag { .. } => plaintext.insert(Secret::zeroed(len)?).as_mut_ptr(),
            Layout::Pool { .. } => {
                let pool: &MmapRaw = ciphertext.insert(MmapMut::map_anon(len)?.into());
                pool.advise(Advice::DontDump)?;
                // A disk takes a contiguous buffer in one segment. Not every kernel offers this.
                let _ = pool.advise(Advice::HugePage);
                pool.as_mut_ptr()
            }
        };
        let smalls = (0..small).map(|index| (index * SMALL, SMALL));
        let larges = (0..large).map(|index| (small * SMALL + index * (size + PAGE), size));
        Ok(Self {
            _plaintext: plaintext,
            _ciphertext: ciphertext,
            per_tag: matches!(layout, Layout::PerTag { .. }),
            region: libc::iovec { iov_base: start.cast(), iov_len: len },
            slots: smalls
                .chain(larges)
                .map(|(offset, size)| (start.wrapping_add(offset), size))
                .collect(),
            free_small: (0..small as u16).rev().collect(),
            free_large: (small as u16..(small + large) as u16).rev().collect(),
        })
    }

    pub fn count(&self) -> usize {
        self.slots.len()
    }

    #[inline]
    pub fn get(&self, index: u16) -> (*mut u8, usize) {
        self.slots[usize::from(index)]
    }

    /// A buffer for the next piece of a request that has `wanted` bytes to go, unless that would
    /// leave the pool with fewer than `reserve` large ones.
    #[inline]
    pub fn take(&mut self, tag: Tag, wanted: u64, reserve: usize) -> Option<u16> {
        if self.per_tag {
            return Some(tag);
        }
        let small = if wanted <= SMALL as u64 { self.free_small.pop() } else { None };
        small.or_else(|| (self.free_large.len() > reserve).then(|| self.free_large.pop())?)
    }

    #[inline]
    pub fn give_back(&mut self, index: u16) {
        match self.get(index).1 {
            SMALL => self.free_small.push(index),
            _ => self.free_large.push(index),
        }
    }
}
