//! The client's memory, mapped. It is reached only through raw pointers, since it can change at
//! any moment.

use std::io;
use std::sync::Arc;

use memmap2::{Advice, MmapOptions, MmapRaw};

use super::region::Region;
use crate::queue::Span;
use crate::sys::file::FileId;

struct Mapped {
    guest_address: u64,
    size: u64,
    file: FileId,
    file_offset: usize,
    /// From the start of the file, because a hugetlbfs file cannot be mapped from just anywhere.
    mapping: Arc<MmapRaw>,
}

/// Regions in order of guest address.
#[derive(Default)]
pub struct GuestMemory(Vec<Mapped>);

impl GuestMemory {
    pub fn remapped(&self, regions: &[Region]) -> io::Result<Self> {
        let mut all = Vec::new();
        for region in regions {
            region.check()?;
            let (file, len) =
                (FileId::of(&region.file)?, (region.file_offset + region.size) as usize);
            let mapping =
                match self.0.iter().find(|old| old.file == file && old.mapping.len() == len) {
                    Some(old) => old.mapping.clone(),
                    None => {
                        // Huge pages that the guest has not been given must not be reserved for us.
                        let mapping =
                            MmapOptions::new().len(len).no_reserve_swap().map_raw(&*region.file)?;
                        mapping.advise(Advice::DontDump)?;
                        Arc::new(mapping)
                    }
                };
            let Region { guest_address, size, .. } = *region;
            all.push(Mapped {
                guest_address,
                size,
                file,
                file_offset: region.file_offset as usize,
                mapping,
            });
        }
        all.sort_by_key(|region| region.guest_address);
        Ok(Self(all))
    }

    /// The memory from `address` on, up to `len` bytes or the end of its region.
    #[inline]
    pub(super) fn run_at(&self, address: u64, len: u64) -> Option<Span> {
        let region = &self.0
            [self.0.partition_point(|region| region.guest_address <= address).checked_sub(1)?];
        let offset = Some(address - region.guest_address).filter(|&offset| offset < region.size)?;
        let start = region.mapping.as_mut_ptr().wrapping_add(region.file_offset + offset as usize);
        Some(Span { start, len: len.min(region.size - offset) as usize })
    }

    /// The guest addresses of a span that came from here. Regions can be aliases of each other.
    pub(super) fn addresses_of(&self, span: Span) -> impl Iterator<Item = u64> {
        self.0.iter().filter_map(move |region| {
            let start = region.mapping.as_ptr().addr() + region.file_offset;
            let offset = span.start.addr().checked_sub(start)? as u64;
            (offset < region.size).then_some(region.guest_address + offset)
        })
    }

    /// Passes each run of the range to `visit`. Returns `None` at the first byte that is not mapped.
    #[inline]
    pub(super) fn visit(
        &self,
        mut address: u64,
        mut len: u64,
        mut visit: impl FnMut(Span),
    ) -> Option<()> {
        while len > 0 {
            let run = self.run_at(address, len)?;
            visit(run);
            (address, len) = (address + run.len as u64, len - run.len as u64);
        }
        Some(())
    }

    /// Copies one descriptor out of a table, and notes where it was.
    #[inline]
    pub(super) fn read_descriptor(&self, address: u64, place: &mut usize) -> Option<u128> {
        let first = self.run_at(address, 16)?;
        *place = first.start.addr();
        if first.len == 16 {
            // SAFETY: the run is mapped for as long as `self`.
            return Some(unsafe { read_once(&[first]) });
        }
        let mut runs = Vec::new();
        self.visit(address, 16, |run| runs.push(run))?;
        // SAFETY: the runs are mapped for as long as `self`.
        Some(unsafe { read_once(&runs) })
    }
}

/// The first 16 bytes of `spans`, as a little-endian number. The reads are volatile, so that what
/// has been checked is never read from the client's memory again.
///
/// # Safety
///
/// The spans must be mapped.
#[inline(always)]
pub(super) unsafe fn read_once(spans: &[Span]) -> u128 {
    if let [Span { start, len: 16.. }, ..] = *spans
        && start.cast::<u64>().is_aligned()
    {
        // SAFETY: both words are aligned, and inside the first span.
        let word = |index| u64::from_le(unsafe { start.cast::<u64>().add(index).read_volatile() });
        return u128::from(word(0)) | u128::from(word(1)) << 64;
    }
    let places = spans.iter().flat_map(|span| (0..span.len).map(|at| span.start.wrapping_add(at)));
    let mut bytes = [0; 16];
    for (byte, place) in bytes.iter_mut().zip(places) {
        // SAFETY: the place is inside a span.
        *byte = unsafe { place.read_volatile() };
    }
    u128::from_le_bytes(bytes)
}

/// Only a hint, so the address need not be mapped any more.
#[inline]
pub(super) fn prefetch(#[allow(unused_variables)] address: usize) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch never faults, whatever the address.
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T0 }>(address as *const i8);
    }
}
