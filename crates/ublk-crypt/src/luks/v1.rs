//! The LUKS1 header: one fixed-size record with eight keyslots.

use super::area::AreaCipher;
use super::error::Error;
use super::header::{Header, Segment};
use super::kdf::Kdf;
use super::keyslot::{Digest, Keyslot, Priority, Recipe, Stripes};
use super::source::{Source, number, text};

const SIZE: usize = 592;
const SLOTS_START: usize = 208;
const SLOT_SIZE: usize = 48;
const ACTIVE: u64 = 0x00ac_71f3;

pub(super) fn read(source: &dyn Source) -> Result<Header, Error> {
    let bytes = source.bytes(0, SIZE)?;
    let cipher = format!("{}-{}", text(&bytes[8..40]), text(&bytes[40..72]));
    let hash = text(&bytes[72..104]);
    let key_size = number(&bytes[108..112]) as u32;
    let fingerprint = bytes[112..132].to_vec();
    let digest = Kdf::pbkdf2(&hash, number(&bytes[164..168]) as u32, bytes[132..164].to_vec())
        .and_then(|kdf| Digest::new(kdf, fingerprint.clone()));

    let mut keyslots = Vec::new();
    let mut end = SIZE as u64;
    for (id, slot) in (0..).zip(bytes[SLOTS_START..].chunks(SLOT_SIZE)) {
        if number(&slot[..4]) != ACTIVE {
            continue;
        }
        let area_offset = number(&slot[40..44]) * 512;
        if area_offset < SIZE as u64 {
            return Err(Error::Invalid(format!("keyslot {id} overlaps the header")));
        }
        let recipe = (|| {
            Ok(Recipe {
                kdf: Kdf::pbkdf2(&hash, number(&slot[4..8]) as u32, slot[8..40].to_vec())?,
                cipher: AreaCipher::named(&cipher, key_size)?,
                area_key_size: key_size,
                area_offset,
                stripes: Stripes::new(&hash, key_size, number(&slot[44..48]) as u32)?,
                digest: digest.clone()?,
                material: Vec::new(),
            })
        })();
        end =
            end.max(area_offset + recipe.as_ref().map_or(0, |it| it.stripes.stored_size() as u64));
        keyslots.push(Keyslot { id, priority: Priority::Normal, key_size, bound: true, recipe });
    }

    Ok(Header {
        version: 1,
        uuid: text(&bytes[168..208]),
        end,
        segment: Segment {
            offset: number(&bytes[104..108]) * 512,
            size: None,
            sector_size: 512,
            cipher,
        },
        keyslots,
        fingerprints: vec![fingerprint],
        refusal: digest.as_ref().err().cloned(),
        digest: digest.ok(),
        ..Header::default()
    })
}
