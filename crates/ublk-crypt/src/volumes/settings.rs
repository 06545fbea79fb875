//! What may be asked of a new volume.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use super::error::{Error, Result};
use super::label::Label;
use super::size::Size;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Filesystem {
    Ext4,
    Xfs,
}

impl FromStr for Filesystem {
    type Err = &'static str;

    fn from_str(name: &str) -> Result<Self, Self::Err> {
        match &*name.to_ascii_lowercase() {
            "ext4" => Ok(Self::Ext4),
            "xfs" => Ok(Self::Xfs),
            _ => Err("expected ext4 or xfs"),
        }
    }
}

/// A volume that we format. The owner and mode are those of the folder that containers get.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Format {
    pub size: Size,
    /// `None` for a raw volume, which is used as a block device.
    pub fs: Option<Filesystem>,
    pub uid: u32,
    pub gid: u32,
    pub mode: u32,
    pub sparse: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Origin {
    Created(Format),
    /// A LUKS file or device that holds a filesystem. It is never formatted or deleted.
    Adopted(PathBuf),
    /// A snapshot of an adopted volume. The file is ours, but we did not choose what is in it.
    Copied,
}

/// Options for mount(8), separated by commas.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct MountOptions(String);

impl MountOptions {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn iter(&self) -> impl Iterator<Item = &str> {
        self.0.split(',').filter(|option| !option.is_empty())
    }
}

impl TryFrom<String> for MountOptions {
    type Error = &'static str;

    fn try_from(options: String) -> Result<Self, Self::Error> {
        /// These would mount something else, or keep part of the filesystem on another device,
        /// where it is not encrypted.
        const REFUSED: &str = "bind rbind move remount loop offset sizelimit helper uhelper nofail \
                               source device journal_dev journal_path logdev rtdev";
        let options: Vec<_> =
            options.split(',').map(str::trim).filter(|it| !it.is_empty()).collect();
        let refused = |option: &&str| {
            let name = option.split('=').next().unwrap_or_default().to_ascii_lowercase();
            REFUSED.split(' ').any(|known| known == name)
                || name.starts_with("x-")
                || name.starts_with("verity.")
        };
        match options.iter().any(refused) {
            true => Err("expected options of the filesystem, such as noatime, that name no device"),
            false => Ok(Self(options.join(","))),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Settings {
    /// What the caller calls the key. Nothing here looks it up.
    pub key: Label,
    pub discard: bool,
    pub origin: Origin,
    #[serde(default, skip_serializing_if = "MountOptions::is_empty")]
    pub mount_options: MountOptions,
    /// The caller's own notes, which appear and vanish with the volume.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub tags: BTreeMap<String, String>,
}

impl Settings {
    /// `None` if someone else formatted it.
    pub fn format(&self) -> Option<Format> {
        match self.origin {
            Origin::Created(format) => Some(format),
            Origin::Adopted(_) | Origin::Copied => None,
        }
    }

    /// `None` if it is raw, or if someone else formatted it.
    pub fn filesystem(&self) -> Option<Filesystem> {
        self.format()?.fs
    }

    pub fn is_raw(&self) -> bool {
        self.format().is_some_and(|format| format.fs.is_none())
    }

    pub fn is_adopted(&self) -> bool {
        matches!(self.origin, Origin::Adopted(_))
    }

    pub fn check(&self) -> Result<()> {
        let problem = match self.format() {
            Some(format) if self.discard && !format.sparse => {
                "discard gives reserved space back, so it needs sparse=true"
            }
            Some(Format { fs: Some(Filesystem::Xfs), size, .. }) if size < Size::LEAST_FOR_XFS => {
                "xfs needs a size of at least 300M"
            }
            _ => return Ok(()),
        };
        Err(Error::InvalidSettings(problem))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn mount_options_stay_within_the_volume() {
        let parse = |text: &str| MountOptions::try_from(text.to_owned());
        assert_eq!(parse(" noatime, commit=5,").unwrap().0, "noatime,commit=5");
        for text in ["bind", "ro,logdev=/dev/sdb", "journal_path=/j", "X-mount.subdir=a"] {
            assert!(parse(text).is_err(), "{text}");
        }
    }
}
