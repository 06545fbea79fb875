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
        let mut bytes = [0u8; 16];
        let mut filled = 0;
        self.visit(address, 16, |run| {
            // SAFETY: the run is mapped, and the runs add up to 16 bytes.
            unsafe {
                match run.len {
                    16 => bytes = run.start.cast::<[u8; 16]>().read_unaligned(),
                    len => bytes[filled..].as_mut_ptr().copy_from_nonoverlapping(run.start, len),
                }
            }
            filled += run.len;
            *place = run.start as usize;
        })?;
        // The barrier keeps the compiler from reading guest memory again in place of the copy.
        Some(u128::from_le_bytes(std::hint::black_box(bytes)))
    }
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
