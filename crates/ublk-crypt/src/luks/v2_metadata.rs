//! The JSON of a LUKS2 header. Malformed metadata is an error; what is well formed but not
//! supported is recorded, by name, so that `inspect` can still describe the volume.

use std::collections::BTreeMap;

use argon2::Algorithm;
use base64ct::{Base64, Encoding};
use serde::de::{self, DeserializeOwned};
use serde::{Deserialize, Deserializer};
use serde_json::{Value, json};

use super::area::AreaCipher;
use super::error::Error;
use super::header::{Header, REENCRYPTION_PENDING, Reencryption, Segment, Token};
use super::kdf::Kdf;
use super::keyslot::{Digest, Keyslot, Priority, Recipe, Stripes};

/// cryptsetup allows 32 keyslots, tokens and segments, and 8 digests.
const MAX_OBJECTS: usize = 32;

/// A number in a string, which is how LUKS2 writes 64-bit values and references.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Quoted<T>(T);

impl<'de, T: std::str::FromStr> Deserialize<'de> for Quoted<T> {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        let text = String::deserialize(input)?;
        text.parse()
            .map(Self)
            .map_err(|_| de::Error::custom(format!("{text:.40} is not a valid number")))
    }
}

fn base64<'de, D: Deserializer<'de>>(input: D) -> Result<Vec<u8>, D::Error> {
    match String::deserialize(input)? {
        text if text.len() > 1024 => {
            Err(de::Error::custom("a salt or digest is over the limit of 768 bytes"))
        }
        text => Base64::decode_vec(&text).map_err(de::Error::custom),
    }
}

type Objects = BTreeMap<Quoted<u32>, Value>;

#[derive(Deserialize)]
struct Metadata {
    keyslots: Objects,
    tokens: Objects,
    segments: Objects,
    digests: Objects,
    config: Config,
}

#[derive(Deserialize)]
struct Config {
    json_size: Quoted<u64>,
    keyslots_size: Quoted<u64>,
    #[serde(default)]
    flags: Vec<String>,
    #[serde(default)]
    requirements: Value,
}

#[derive(Deserialize)]
struct RawSegment {
    offset: Quoted<u64>,
    size: Value,
    iv_tweak: Quoted<u64>,
    encryption: String,
    sector_size: u32,
}

#[derive(Deserialize)]
struct Bindings {
    keyslots: Vec<Quoted<u32>>,
    #[serde(default)]
    segments: Vec<Quoted<u32>>,
}

#[derive(Deserialize)]
struct RawPbkdf2 {
    hash: String,
    iterations: u32,
    #[serde(deserialize_with = "base64")]
    salt: Vec<u8>,
}

#[derive(Deserialize)]
struct RawArgon2 {
    time: u32,
    memory: u32,
    cpus: u32,
    #[serde(deserialize_with = "base64")]
    salt: Vec<u8>,
}

#[derive(Deserialize)]
struct RawArea {
    offset: Quoted<u64>,
    size: Quoted<u64>,
    encryption: String,
    key_size: u32,
}

#[derive(Deserialize)]
struct RawStripes {
    stripes: u32,
    hash: String,
}

struct BoundDigest {
    bindings: Bindings,
    digest: Result<Digest, String>,
}

fn typed<T: DeserializeOwned>(what: &str, value: &Value) -> Result<T, String> {
    T::deserialize(value).map_err(|error| format!("{what}: {:.200}", error.to_string()))
}

fn kind(object: &Value) -> &str {
    object["type"].as_str().unwrap_or("(none)")
}

fn expect_kind(what: &str, object: &Value, wanted: &str) -> Result<(), String> {
    match kind(object) {
        found if found == wanted => Ok(()),
        found => Err(format!("the {what} type {found} is not supported")),
    }
}

pub(super) fn parse(json: &str, copy_size: u64) -> Result<Header, Error> {
    // Going through `Value` applies serde_json's nesting limit to the parts that we ignore too.
    let document: Value =
        serde_json::from_str(json).map_err(|error| Error::Invalid(format!("JSON: {error}")))?;
    let metadata: Metadata = typed("metadata", &document).map_err(Error::Invalid)?;
    metadata.into_header(copy_size).map_err(Error::Invalid)
}

impl Metadata {
    fn into_header(self, copy_size: u64) -> Result<Header, String> {
        let lists = [&self.keyslots, &self.tokens, &self.segments, &self.digests];
        if lists.iter().any(|objects| objects.len() > MAX_OBJECTS) {
            return Err(format!(
                "it is over the limit of {MAX_OBJECTS} keyslots, tokens, segments or digests"
            ));
        }
        if self.config.json_size.0 != copy_size - 4096 {
            return Err("its two records of the JSON size differ".into());
        }
        let end = self
            .config
            .keyslots_size
            .0
            .checked_add(2 * copy_size)
            .ok_or("its keyslots are too large")?;
        let (segment_id, raw_segment) =
            self.segments.first_key_value().ok_or("it has no segment")?;
        let (segment, segment_refusal) = match kind(raw_segment) {
            "crypt" => parse_segment(raw_segment)?,
            other => (
                Segment::default(),
                Some(format!("the segment type {other} is not supported; use cryptsetup")),
            ),
        };

        let digests = self.digests.values().map(parse_digest).collect::<Result<Vec<_>, _>>()?;
        let mut covering = digests.iter().filter(|it| it.bindings.segments.contains(segment_id));
        let data_digest = covering.next().map(|it| it.digest.clone());
        let reencryption = self.reencryption(&digests);
        // Both keys cover the segment that is being re-encrypted.
        if covering.next().is_some() && reencryption != Some(Reencryption::Moving) {
            return Err("several digests cover one segment".into());
        }

        let keyslots = self.keyslots.iter().map(|(id, raw)| {
            let digest = digests.iter().find(|it| it.bindings.keyslots.contains(id));
            Keyslot {
                id: id.0,
                priority: match raw["priority"].as_u64() {
                    Some(0) => Priority::Ignore,
                    Some(2) => Priority::Prefer,
                    _ => Priority::Normal,
                },
                key_size: typed("key size", &raw["key_size"]).unwrap_or(0),
                bound: digest.is_some_and(|it| it.bindings.segments.contains(segment_id)),
                recipe: parse_recipe(raw, digest, 2 * copy_size..end),
            }
        });

        Ok(Header {
            reencryption,
            warning: (reencryption == Some(Reencryption::Pending))
                .then(|| REENCRYPTION_PENDING.to_owned()),
            end,
            segment,
            keyslots: keyslots.collect(),
            tokens: self.tokens.iter().filter_map(|(id, raw)| parse_token(id.0, raw)).collect(),
            fingerprints: self
                .digests
                .values()
                .filter_map(|raw| base64(&raw["digest"]).ok())
                .collect(),
            refusal: self
                .refusal(reencryption)
                .or(segment_refusal)
                .or(data_digest.clone().and_then(Result::err)),
            digest: data_digest.and_then(Result::ok),
            flags: self.config.flags,
            ..Header::default()
        })
    }

    fn requirements(&self) -> Result<Vec<String>, String> {
        let requirements = match &self.config.requirements {
            // cryptsetup writes the first form, and the specification shows the second.
            Value::Object(classes) => classes.get("mandatory").unwrap_or(&Value::Null),
            other => other,
        };
        Ok(typed::<Option<_>>("requirements", requirements)?.unwrap_or_default())
    }

    /// cryptsetup keeps a copy of the segment as it was, and splits the real one before it moves a
    /// byte. Anything but one real segment that equals the copy is taken to be on the move.
    fn reencryption(&self, digests: &[BoundDigest]) -> Option<Reencryption> {
        let requirements = self.requirements().ok()?;
        requirements.iter().find(|name| name.contains("reencrypt"))?;
        let flagged = |flag| self.segments.iter().find(|(_, it)| it["flags"] == json!([flag]));
        let unmoved = || {
            let (id, segment) = self.segments.first_key_value()?;
            let ((previous_id, previous), _) =
                (flagged("backup-previous")?, flagged("backup-final")?);
            let mut previous = previous.as_object()?.clone();
            previous.remove("flags");
            let covers_both = |it: &BoundDigest| {
                [id, previous_id].iter().all(|id| it.bindings.segments.contains(id))
            };
            Some(
                matches!(&requirements[..], [only] if only.starts_with("online-reencrypt"))
                    && self.segments.len() == 3
                    && segment.as_object() == Some(&previous)
                    && digests.iter().any(covers_both),
            )
        };
        Some(if unmoved() == Some(true) { Reencryption::Pending } else { Reencryption::Moving })
    }

    fn refusal(&self, reencryption: Option<Reencryption>) -> Option<String> {
        let names = match self.requirements() {
            Ok(names) => names.join(", "),
            Err(reason) => return Some(reason),
        };
        let is_null = |slot: &Value| {
            slot["area"]["encryption"].as_str().is_some_and(|name| name.contains("null"))
        };
        if reencryption == Some(Reencryption::Moving) {
            Some(format!(
                "re-encryption is unfinished ({names}); finish it with `cryptsetup reencrypt --resume-only`"
            ))
        } else if reencryption.is_none() && !names.is_empty() {
            Some(format!(
                "the volume has requirements that are not supported ({names}); use cryptsetup"
            ))
        } else if reencryption.is_none() && self.segments.len() > 1 {
            Some("several data segments are not supported; use cryptsetup".into())
        } else if self.keyslots.values().any(is_null) {
            Some("a keyslot uses the null cipher, which any passphrase opens; the header may be forged".into())
        } else {
            None
        }
    }
}

fn parse_segment(object: &Value) -> Result<(Segment, Option<String>), String> {
    let raw: RawSegment = typed("segment", object)?;
    let size = match raw.size == "dynamic" {
        true => None,
        false => Some(typed::<Quoted<u64>>("segment size", &raw.size)?.0),
    };
    if ![512, 1024, 2048, 4096].contains(&raw.sector_size) {
        return Err(format!("{} is not a sector size", raw.sector_size));
    }
    if !raw.offset.0.is_multiple_of(512) {
        return Err("the data offset is not a multiple of 512".into());
    }
    let refusal = if !object["integrity"].is_null() {
        Some(format!(
            "integrity protection ({}) is not supported; use dm-crypt",
            kind(&object["integrity"])
        ))
    } else if raw.iv_tweak.0 != 0 {
        Some("a non-zero iv_tweak is not supported; use dm-crypt".into())
    } else {
        None
    };
    Ok((
        Segment {
            offset: raw.offset.0,
            size,
            sector_size: raw.sector_size,
            cipher: raw.encryption,
        },
        refusal,
    ))
}

fn parse_digest(object: &Value) -> Result<BoundDigest, String> {
    let digest = expect_kind("digest", object, "pbkdf2").and_then(|()| {
        let value = base64(&object["digest"]).map_err(|error| format!("digest: {error}"))?;
        Digest::new(parse_kdf(object)?, value)
    });
    Ok(BoundDigest { bindings: typed("digest", object)?, digest })
}

fn parse_kdf(object: &Value) -> Result<Kdf, String> {
    let algorithm = match kind(object) {
        "pbkdf2" => {
            let raw: RawPbkdf2 = typed("pbkdf2", object)?;
            return Kdf::pbkdf2(&raw.hash, raw.iterations, raw.salt);
        }
        "argon2i" => Algorithm::Argon2i,
        "argon2id" => Algorithm::Argon2id,
        other => return Err(format!("the key derivation {other} is not supported")),
    };
    let raw: RawArgon2 = typed("argon2", object)?;
    Kdf::argon2(algorithm, raw.memory, raw.time, raw.cpus, raw.salt)
}

fn parse_recipe(
    object: &Value,
    digest: Option<&BoundDigest>,
    areas: std::ops::Range<u64>,
) -> Result<Recipe, String> {
    expect_kind("keyslot", object, "luks2")?;
    expect_kind("keyslot area", &object["area"], "raw")?;
    expect_kind("key split", &object["af"], "luks1")?;
    let area: RawArea = typed("keyslot area", &object["area"])?;
    let split: RawStripes = typed("key split", &object["af"])?;
    let stripes =
        Stripes::new(&split.hash, typed("key size", &object["key_size"])?, split.stripes)?;
    let inside =
        area.offset.0 >= areas.start && area.offset.0.saturating_add(area.size.0) <= areas.end;
    if !inside || stripes.stored_size() as u64 > area.size.0 {
        return Err("its key material does not fit in the header".into());
    }
    Ok(Recipe {
        kdf: parse_kdf(&object["kdf"])?,
        cipher: AreaCipher::named(&area.encryption, area.key_size)?,
        area_key_size: area.key_size,
        area_offset: area.offset.0,
        stripes,
        digest: digest.ok_or("no digest covers it")?.digest.clone()?,
        material: Vec::new(),
    })
}

/// Tokens belong to other programs, so a malformed one is only left out.
fn parse_token(id: u32, object: &Value) -> Option<Token> {
    let keyslots: Vec<Quoted<u32>> = typed("token", &object["keyslots"]).ok()?;
    let description =
        object["key_description"].as_str().filter(|_| kind(object) == "luks2-keyring");
    Some(Token {
        id,
        kind: kind(object).to_owned(),
        keyslots: keyslots.iter().map(|slot| slot.0).collect(),
        key_description: description.map(str::to_owned),
    })
}
