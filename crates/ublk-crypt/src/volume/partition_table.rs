//! What the start of a disk tells of the block size that it was laid out with.

use super::unlocked::Volume;
use crate::luks::Source;
use crate::secret::{Secret, on_locked_stack};

const MBR_ENTRIES: std::ops::Range<usize> = 446..510;
const MBR_SIGNATURE: &[u8] = b"\x55\xaa";
/// The type of partition that covers a GPT disk in its MBR.
const PROTECTIVE: u8 = 0xee;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PartitionTable {
    /// Its header is in block 1, which gives the size of a block away.
    Gpt {
        block_size: u32,
    },
    Mbr,
}

impl PartitionTable {
    /// How much of a disk tells.
    pub const SPAN: usize = 8192;

    /// A disk with a GPT for each block size, as some installers are, suits either, and gives `None`.
    pub fn parse(start: &[u8]) -> Option<Self> {
        let has = |offset: usize, bytes: &[u8]| {
            start.get(offset..).is_some_and(|it| it.starts_with(bytes))
        };
        let entries = start.get(MBR_ENTRIES)?.chunks(16);
        // A filesystem's boot sector has the same signature, with code in place of the entries.
        let is_table = entries.clone().all(|entry| entry[0] & 0x7f == 0);
        let types: Vec<_> = entries.map(|entry| entry[4]).filter(|&kind| kind != 0).collect();
        if !has(MBR_ENTRIES.end, MBR_SIGNATURE) || !is_table || types.is_empty() {
            return None;
        }
        match (types.contains(&PROTECTIVE), has(512, b"EFI PART"), has(4096, b"EFI PART")) {
            (false, ..) => Some(Self::Mbr),
            (true, true, false) => Some(Self::Gpt { block_size: 512 }),
            (true, false, true) => Some(Self::Gpt { block_size: 4096 }),
            (true, ..) => None,
        }
    }

    /// A volume whose start cannot be read is still worth opening, and counts as having none.
    pub fn read(volume: &Volume) -> Option<Self> {
        let mut start =
            Secret::zeroed(volume.shared.size().min(Self::SPAN as u64) as usize).ok()?;
        volume.store.file().fill(volume.geometry.data_offset, &mut start).ok()?;
        on_locked_stack(|| volume.cipher.decrypt(0, &mut start)).ok()?;
        Self::parse(&start)
    }
}
