//! `inspect`.

use std::path::Path;

use serde_json::{Value, json};

use super::failure::{Exit, Failure, Result};
use super::output::{field_lines, print, print_json};
use crate::luks::{Header, Keyslot, Source};
use crate::volume::{Location, header, open_disk};

pub fn run(device: &Path, header: Option<&Path>, json: bool) -> Result<()> {
    let location = Location::new(device, header)?;
    let header = header::describe(location.header_path())?;
    let store_size = open_disk(&location.device, false, false)?.size()?;
    let size = location.measure(&header, store_size).map(|(_, size)| size).map_err(Failure::from);
    let problem = size.clone().and_then(|_| usable_keyslot(&header)).err();
    let description = json!({
        "device": location.device.to_string_lossy(),
        "type": format!("LUKS{}", header.version),
        "version": header.version,
        "uuid": header.uuid,
        "label": header.label,
        "subsystem": header.subsystem,
        "cipher": header.segment.cipher,
        "key_bits": header.key_size().map(|bytes| 8 * u64::from(bytes)),
        "sector_size": header.segment.sector_size,
        "offset": header.segment.offset,
        "size": size.ok(),
        "flags": header.flags,
        "keyslots": header.keyslots.iter().map(describe_keyslot).collect::<Value>(),
        "tokens": header.tokens.iter().map(|token| json!({
            "id": token.id,
            "type": token.kind,
            "keyslots": token.keyslots,
            "key_description": token.key_description,
        })).collect::<Value>(),
        "warning": header.warning,
        "can_open": problem.is_none(),
        "reason": problem.map(|failure| failure.message),
    });
    if json { print_json(&description) } else { print(field_lines(&description)) }
}

fn usable_keyslot(header: &Header) -> Result<()> {
    let bound = || header.keyslots.iter().filter(|slot| slot.bound);
    match bound().any(|slot| slot.recipe.is_ok()) {
        true => Ok(()),
        false => Err(Exit::Invalid.because(format_args!(
            "{}; only --volume-key-file can open it as it is",
            bound()
                .find_map(|slot| slot.recipe.as_ref().err())
                .map_or("it has no keyslot", String::as_str)
        ))),
    }
}

fn describe_keyslot(slot: &Keyslot) -> Value {
    json!({
        "id": slot.id,
        "kdf": slot.recipe.as_ref().ok().map(|recipe| recipe.kdf.to_string()),
        "priority": slot.priority,
        "opens_data": slot.bound,
        "problem": slot.recipe.as_ref().err(),
    })
}
