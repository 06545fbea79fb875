//! What a user may ask of a new volume.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::str::FromStr;
use std::{fmt, ops::Deref};

use serde::{Deserialize, Serialize};

use crate::failure::{Exit, Result};

const MIB: u64 = 1 << 20;
const DEFAULT_SIZE: Size = Size(1 << 30);

/// The name of a volume or a key. It cannot leave a folder or pass for an option.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct Label(String);

impl TryFrom<String> for Label {
    type Error = &'static str;

    fn try_from(name: String) -> Result<Self, Self::Error> {
        let allowed =
            name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_.-".contains(&byte));
        match allowed
            && name.len() <= 120
            && name.starts_with(|first: char| first.is_ascii_alphanumeric())
        {
            true => Ok(Self(name)),
            false => Err(
                "a name is up to 120 letters, digits and _.-, and starts with a letter or digit",
            ),
        }
    }
}

impl FromStr for Label {
    type Err = &'static str;

    fn from_str(name: &str) -> Result<Self, Self::Err> {
        name.to_owned().try_into()
    }
}

impl Deref for Label {
    type Target = str;

    fn deref(&self) -> &str {
        &self.0
    }
}

impl fmt::Display for Label {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.0)
    }
}

/// Bytes, rounded up to whole mebibytes. As in Docker, `G`, `GB` and `GiB` all mean 2^30.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Size(pub u64);

impl FromStr for Size {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        const EXPECTED: &str = "expected a size from 16M to 1P, such as 512M or 1.5G";
        let text = text.trim().to_ascii_lowercase();
        let (number, unit) = text.split_at(
            text.find(|next: char| !next.is_ascii_digit() && next != '.').unwrap_or(text.len()),
        );
        let unit = unit.trim_start();
        let unit =
            ["ib", "b", "i"].iter().find_map(|suffix| unit.strip_suffix(suffix)).unwrap_or(unit);
        let power = ["", "k", "m", "g", "t", "p"]
            .iter()
            .position(|known| *known == unit)
            .ok_or(EXPECTED)?;
        let bytes = number.parse::<f64>().map_err(|_| EXPECTED)? * 1024f64.powi(power as i32);
        let in_range = (16 * MIB..=1 << 50).contains(&(bytes as u64));
        in_range.then(|| Self((bytes as u64).next_multiple_of(MIB))).ok_or(EXPECTED)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum Filesystem {
    Ext4,
    Xfs,
}

/// A volume that we format.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Format {
    pub size: Size,
    pub fs: Filesystem,
    pub uid: u32,
    pub gid: u32,
    pub mode: u32,
    pub sparse: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum Origin {
    Created(Format),
    Adopted(PathBuf),
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Options {
    pub key: Label,
    pub discard: bool,
    pub origin: Origin,
}

/// The options that have not been understood yet.
struct Given(BTreeMap<String, String>);

impl Given {
    fn take<T>(
        &mut self,
        name: &str,
        parse: impl FnOnce(&str) -> Result<T, &'static str>,
    ) -> Result<Option<T>> {
        // The value is not repeated: it could be a secret that was taken for a key's name.
        let invalid =
            |expected| Exit::Invalid.because(format_args!("invalid option {name}: {expected}"));
        self.0.remove(name).map(|value| parse(value.trim()).map_err(invalid)).transpose()
    }

    fn flag(&mut self, name: &str) -> Result<bool> {
        let parse = |value: &str| match &*value.to_ascii_lowercase() {
            "" | "true" | "yes" | "on" | "1" => Ok(true),
            "false" | "no" | "off" | "0" => Ok(false),
            _ => Err("expected true or false"),
        };
        Ok(self.take(name, parse)?.unwrap_or(false))
    }

    fn format(&mut self) -> Result<Format> {
        let id = |value: &str| {
            value.parse().ok().filter(|&id| id != u32::MAX).ok_or("expected a number")
        };
        let mode = |value: &str| {
            u32::from_str_radix(value, 8)
                .ok()
                .filter(|&mode| mode <= 0o7777)
                .ok_or("expected an octal mode, such as 0750")
        };
        let filesystem = |value: &str| match &*value.to_ascii_lowercase() {
            "ext4" => Ok(Filesystem::Ext4),
            "xfs" => Ok(Filesystem::Xfs),
            _ => Err("expected ext4 or xfs"),
        };
        Ok(Format {
            size: self.take("size", str::parse)?.unwrap_or(DEFAULT_SIZE),
            fs: self.take("fs", filesystem)?.unwrap_or(Filesystem::Ext4),
            uid: self.take("uid", id)?.unwrap_or(0),
            gid: self.take("gid", id)?.unwrap_or(0),
            mode: self.take("mode", mode)?.unwrap_or(0o755),
            sparse: self.flag("sparse")?,
        })
    }
}

impl Options {
    pub fn parse(given: BTreeMap<String, String>, default_key: Option<&Label>) -> Result<Self> {
        let refuse = |why: &str| Err(Exit::Invalid.because(why));
        let mut given = Given(given);
        let key = given.take("key", str::parse)?.or(default_key.cloned());
        let discard = given.flag("discard")?;
        let origin = match given.take("adopt", |path| Ok(path.into()))? {
            Some(path) => Origin::Adopted(path),
            None => Origin::Created(given.format()?),
        };
        match (given.0.keys().next(), &origin, key) {
            (Some(name), Origin::Adopted(_), _) => refuse(&format!(
                "the option {name} cannot be used with adopt, which takes only key and discard"
            )),
            (Some(name), ..) => refuse(&format!(
                "unknown option {name}; use size, key, fs, uid, gid, mode, sparse, discard or adopt"
            )),
            (_, Origin::Created(format), _) if discard && !format.sparse => {
                refuse("discard gives reserved space back, so it needs sparse=true")
            }
            (_, Origin::Created(format), _)
                if format.fs == Filesystem::Xfs && format.size.0 < 300 * MIB =>
            {
                refuse("xfs needs a size of at least 300M")
            }
            (.., None) => refuse(
                "no key was named; put one in the key folder and add -o key=NAME, or start the plugin with --default-key",
            ),
            (.., Some(key)) => Ok(Self { key, discard, origin }),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_read_as_people_write_them() {
        for text in ["1.5G", "1536m", "1.5 GiB", "1536Mi", "1.5gb", "1610612736", "1610612735B"] {
            assert_eq!(text.parse(), Ok(Size(1536 * MIB)), "{text}");
        }
        for text in ["", "10", "-1G", "1,5G", "G", "9999P", "1e9", "1X"] {
            assert!(text.parse::<Size>().is_err(), "{text}");
        }
    }

    #[test]
    fn names_cannot_escape() {
        for name in ["", "..", "../x", "a/b", ".draft-a", "-a", "a b"] {
            assert!(name.parse::<Label>().is_err(), "{name}");
        }
    }
}
