//! The options of `volume create`.

use std::collections::BTreeMap;

use super::error::{Error, Result};
use crate::volumes::{Filesystem, Format, Label, MountOptions, Origin, Settings, Size};

const DEFAULT_SIZE: Size = Size(1 << 30);

/// The options that have not been understood yet.
struct Given(BTreeMap<String, String>);

impl Given {
    fn take<T>(
        &mut self,
        name: &'static str,
        parse: impl FnOnce(&str) -> Result<T, &'static str>,
    ) -> Result<Option<T>> {
        let parsed = self.0.remove(name).map(|value| parse(value.trim())).transpose();
        parsed.map_err(|expected| Error::InvalidOption { name, expected })
    }

    fn flag(&mut self, name: &'static str) -> Result<bool> {
        let parse = |value: &str| match &*value.to_ascii_lowercase() {
            "" | "true" | "yes" | "on" | "1" => Ok(true),
            "false" | "no" | "off" | "0" => Ok(false),
            _ => Err("expected true or false"),
        };
        Ok(self.take(name, parse)?.unwrap_or(false))
    }

    /// People write some of our own options in `o`, as the engines' local drivers take them.
    fn mount_options(&mut self) -> Result<MountOptions> {
        let invalid = |expected| Error::InvalidOption { name: "o", expected };
        let list = self.0.remove("o").unwrap_or_default();
        let mut rest = Vec::new();
        for option in list.split(',').map(str::trim) {
            let (name, value) = option.split_once('=').unwrap_or((option, ""));
            if !["size", "uid", "gid", "mode", "discard"].contains(&name) {
                rest.push(option);
                continue;
            }
            // Podman repeats these in capitals.
            self.0.remove(&name.to_ascii_uppercase());
            if self.0.insert(name.into(), value.into()).is_some() {
                return Err(invalid("it repeats another option"));
            }
        }
        rest.join(",").try_into().map_err(invalid)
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
        Ok(Format {
            size: self.take("size", str::parse)?.unwrap_or(DEFAULT_SIZE),
            fs: self.take("fs", str::parse)?.or(Some(Filesystem::Ext4)),
            uid: self.take("uid", id)?.unwrap_or(0),
            gid: self.take("gid", id)?.unwrap_or(0),
            mode: self.take("mode", mode)?.unwrap_or(0o755),
            sparse: self.flag("sparse")?,
        })
    }
}

pub(super) fn parse(
    given: BTreeMap<String, String>,
    default_key: Option<&Label>,
) -> Result<Settings> {
    let mut given = Given(given);
    let mount_options = given.mount_options()?;
    let key = given.take("key", str::parse)?.or(default_key.cloned());
    let discard = given.flag("discard")?;
    let origin = match given.take("adopt", |path| Ok(path.into()))? {
        Some(path) => Origin::Adopted(path),
        None => Origin::Created(given.format()?),
    };
    if let Some(name) = given.0.into_keys().next() {
        return Err(match origin {
            Origin::Adopted(_) => Error::NotWithAdopt(name),
            _ => Error::UnknownOption(name),
        });
    }
    let key = key.ok_or(Error::NoKeyNamed)?;
    let settings = Settings { key, discard, origin, mount_options, tags: BTreeMap::new() };
    settings.check()?;
    Ok(settings)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parsed(options: &str) -> Result<Settings, String> {
        let pairs = options.split(' ').filter_map(|option| option.split_once('='));
        let given = pairs.map(|(name, value)| (name.into(), value.into())).collect();
        parse(given, Some(&"prod".parse().unwrap())).map_err(|error| error.to_string())
    }

    #[test]
    fn our_options_may_be_written_among_the_mount_options() {
        let plain = parsed("uid=70 size=2G o=noatime").unwrap();
        assert_eq!(plain.mount_options.iter().collect::<Vec<_>>(), ["noatime"]);
        assert_eq!(parsed("o=uid=70,noatime,size=2G UID=70 SIZE=2G"), Ok(plain));
    }

    #[test]
    fn mistakes_are_named() {
        for (options, cause) in [
            ("key=../key", "invalid option key"),
            ("passphrase=x", "unknown option passphrase"),
            ("adopt=/a size=1G", "size cannot be used with adopt"),
            ("o=discard", "needs sparse"),
            ("o=uid=1 uid=2", "repeats"),
            ("o=bind", "invalid option o"),
            ("fs=xfs size=16M", "300M"),
        ] {
            assert!(parsed(options).unwrap_err().contains(cause), "{options}");
        }
    }
}
