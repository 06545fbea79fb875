//! Signs that a disk was put to another use, although a second LUKS2 header survives on it.

use super::source::Source;

const SIGNATURES: &[(&str, u64, &[u8])] = &[
    ("ext filesystem", 0x438, b"\x53\xef"),
    ("XFS", 0, b"XFSB"),
    ("Btrfs", 0x10040, b"_BHRfS_M"),
    ("F2FS", 0x400, b"\x10\x20\xf5\xf2"),
    ("EROFS", 0x400, b"\xe2\xe1\xf5\xe0"),
    ("SquashFS", 0, b"hsqs"),
    ("ISO 9660", 0x8001, b"CD001"),
    ("bcache", 0x1018, b"\xc6\x85\x73\xf6"),
    ("swap", 0xff6, b"SWAPSPACE2"),
    ("LVM", 0x200, b"LABELONE"),
    ("RAID", 0, b"\xfc\x4e\x2b\xa9"),
    ("RAID", 0x1000, b"\xfc\x4e\x2b\xa9"),
    ("Ceph", 0, b"bluestore block device"),
    ("dm-integrity", 0, b"integrt"),
    ("dm-verity", 0, b"verity\0\0"),
    ("qcow2", 0, b"QFI\xfb"),
    ("GPT", 0x200, b"EFI PART"),
    ("partition table, FAT or NTFS", 0x1fe, b"\x55\xaa"),
];

pub(super) fn find(source: &dyn Source) -> Option<&'static str> {
    let present =
        |offset, magic: &[u8]| source.bytes(offset, magic.len()).is_ok_and(|bytes| bytes == magic);
    SIGNATURES.iter().find(|(_, offset, magic)| present(*offset, magic)).map(|(name, ..)| *name)
}
