//! Files that hold a disk, but not as its plain bytes.

/// A footer, where a format has one, is this long.
pub(super) const FOOTER: usize = 512;

#[derive(Clone, Copy)]
pub(super) enum Unpacking {
    /// With `qemu-img`, which knows the format by this name.
    Convert(&'static str),
    /// With a command that writes the disk to standard output.
    Filter(&'static str),
    Export,
}

#[derive(Clone, Copy)]
pub(super) struct Format {
    pub name: &'static str,
    unpacking: Unpacking,
}

const fn image(name: &'static str, in_qemu: &'static str) -> Format {
    Format { name, unpacking: Unpacking::Convert(in_qemu) }
}

const fn compressed(name: &'static str, command: &'static str) -> Format {
    Format { name, unpacking: Unpacking::Filter(command) }
}

const VHD: Format = image("a VHD image", "vpc");
const VHD_COOKIE: &[u8] = b"conectix";
const VMDK: Format = image("a VMDK image", "vmdk");
const ZSTD: Format = compressed("compressed with zstd", "zstd -dc");
const LZ4: Format = compressed("compressed with lz4", "lz4 -dc");

/// An offset, and the bytes that stand there. The first match counts.
const SIGNATURES: &[(usize, &[u8], Format)] = &[
    (0, b"QFI\xfb\0\0\0\x01", image("a qcow image", "qcow")),
    (0, b"QFI\xfb", image("a qcow2 image", "qcow2")),
    (0, b"QED\0", image("a QED image", "qed")),
    (0, b"KDMV", VMDK),
    (0, b"COWD", VMDK),
    (0, b"# Disk DescriptorFile", VMDK),
    (0, VHD_COOKIE, VHD),
    (0, b"vhdxfile", image("a VHDX image", "vhdx")),
    (64, b"\x7f\x10\xda\xbe", image("a VDI image", "vdi")),
    (0, b"LUKS\xba\xbe", Format { name: "a LUKS volume", unpacking: Unpacking::Export }),
    (0, b"\x1f\x8b\x08", compressed("compressed with gzip", "gzip -dc")),
    (0, b"\xfd7zXZ\0", compressed("compressed with xz", "xz -dc")),
    (0, b"\x28\xb5\x2f\xfd", ZSTD),
    // pzstd starts with a frame that is to be skipped.
    (0, b"\x50\x2a\x4d\x18", ZSTD),
    (4, b"1AY&SY", compressed("compressed with bzip2", "bzip2 -dc")),
    (0, b"\x04\x22\x4d\x18", LZ4),
    (0, b"\x02\x21\x4c\x18", LZ4),
    (0, b"LZIP\x01", compressed("compressed with lzip", "lzip -dc")),
    (0, b"\x89LZO\0", compressed("compressed with lzop", "lzop -dc")),
    (0, b"PK\x03\x04", compressed("a zip archive", "unzip -p")),
    (0, b"7z\xbc\xaf\x27\x1c", compressed("a 7z archive", "7z x -so")),
];

impl Format {
    pub fn of(start: &[u8], footer: &[u8]) -> Option<Self> {
        let found = SIGNATURES.iter().find(|(offset, signature, _)| {
            start.get(*offset..).is_some_and(|bytes| bytes.starts_with(signature))
        });
        // A VHD of fixed size is a raw disk with a footer.
        found.map(|&(.., format)| format).or(footer.starts_with(VHD_COOKIE).then_some(VHD))
    }

    /// The names are quoted for a shell already.
    pub fn remedy(self, file: &str, volume: &str) -> String {
        let import = format!("ublk-crypt import - {volume}");
        match self.unpacking {
            Unpacking::Convert(format) => {
                format!("convert it with `qemu-img convert -f {format} -O raw {file} {file}.raw`")
            }
            Unpacking::Filter(command) => format!("use `{command} {file} | {import}`"),
            Unpacking::Export => format!("use `ublk-crypt export {file} - | {import}`"),
        }
    }
}
