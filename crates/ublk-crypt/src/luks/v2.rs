//! The two checksummed copies of a LUKS2 header, and the choice between them.

use sha2::{Digest, Sha256};

use super::error::Error;
use super::header::Header;
use super::source::{MAGIC, Source, number, text};
use super::{signatures, v2_metadata};

const SECOND_MAGIC: &[u8] = b"SKUL\xba\xbe";
const BINARY_SIZE: usize = 4096;
const CHECKSUM: std::ops::Range<usize> = 448..512;

/// The sizes that a copy may have, and so the places where the second may start.
fn copy_sizes() -> impl Iterator<Item = u64> {
    (14..=22).map(|shift| 1 << shift)
}

struct Copy {
    sequence: u64,
    size: u64,
    header: Header,
}

pub(super) fn read(source: &dyn Source) -> Result<Header, Error> {
    let first = read_copy(source, 0);
    let second = match &first {
        Ok(first) => read_copy(source, first.size).ok(),
        Err(_) => copy_sizes().find_map(|offset| read_copy(source, offset).ok()),
    };
    let (mut header, problem) = match (first, second) {
        (Ok(first), Some(second)) if first.sequence == second.sequence => return Ok(first.header),
        (Ok(first), Some(second)) if first.sequence < second.sequence => {
            (second.header, "first copy is out of date")
        }
        (Ok(first), Some(_)) => (first.header, "second copy is out of date"),
        (Ok(first), None) => (first.header, "second copy is damaged"),
        (Err(error), None) => return Err(error),
        (Err(_), Some(second)) => match signatures::find(source) {
            Some(format) => return Err(Error::Reused(format)),
            None => (second.header, "first copy is damaged"),
        },
    };
    let damage =
        format!("the LUKS header's {problem}; using the other. `cryptsetup repair` mends it");
    header.warning = Some(damage + &header.warning.map(|it| format!("; {it}")).unwrap_or_default());
    Ok(header)
}

fn read_copy(source: &dyn Source, offset: u64) -> Result<Copy, Error> {
    if source.bytes(offset, MAGIC.len())? != if offset == 0 { MAGIC } else { SECOND_MAGIC } {
        return Err(Error::NotLuks);
    }
    let binary = source.bytes(offset, BINARY_SIZE)?;
    let (version, size) = (number(&binary[6..8]), number(&binary[8..16]));
    if version != 2 {
        return Err(Error::Unsupported(format!("LUKS version {version} is not supported")));
    }
    let placed = number(&binary[256..264]) == offset && (offset == 0 || offset == size);
    if !placed || !copy_sizes().any(|allowed| allowed == size) {
        return Err(Error::Invalid(format!("its size ({size}) or position is not allowed")));
    }
    let algorithm = text(&binary[72..104]);
    if algorithm != "sha256" {
        return Err(Error::Unsupported(format!(
            "the header checksum {algorithm} is not supported"
        )));
    }

    let mut whole = source.bytes(offset, size as usize)?;
    whole[CHECKSUM].fill(0);
    if !binary[CHECKSUM].starts_with(&Sha256::digest(&whole)) {
        return Err(Error::Invalid("its checksum is wrong".into()));
    }
    let header = Header {
        version: 2,
        label: text(&binary[24..72]),
        uuid: text(&binary[168..208]),
        subsystem: text(&binary[208..256]),
        ..v2_metadata::parse(&text(&whole[BINARY_SIZE..]), size)?
    };
    Ok(Copy { sequence: number(&binary[16..24]), size, header })
}
