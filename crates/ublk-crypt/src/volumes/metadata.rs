//! A volume's folder, and its `volume.json`.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::error::{Error, Result};
use super::files::rename_durably;
use super::label::Label;
use super::settings::{Origin, Settings};
use super::size::Size;
use crate::error::IoContext;
use crate::volume::locate;

const FORMAT_VERSION: u64 = 1;
const METADATA: &str = "volume.json";
pub(super) const IMAGE: &str = "volume.luks";
pub(super) const DATA: &str = "_data";

/// Which part of its filesystem a volume hands out.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Layout {
    /// The folder `_data`, because `lost+found` upsets databases and the seeding of empty volumes.
    Data,
    Whole,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Metadata {
    version: u64,
    #[serde(flatten)]
    pub settings: Settings,
    /// How far the filesystem is known to reach. It is grown when the device is larger.
    pub filesystem_size: Option<Size>,
    /// A key that `rekey` has replaced and has yet to remove.
    pub retired_key: Option<Label>,
    /// Decided once. If the file does not say, that happens at the next mount.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub layout: Option<Layout>,
    /// Its file has no key or data yet, and has never been handed out.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub blank: bool,
}

impl Metadata {
    pub(super) fn new(settings: Settings) -> Self {
        let (filesystem_size, retired_key, layout) = (None, None, None);
        Self {
            version: FORMAT_VERSION,
            settings,
            filesystem_size,
            retired_key,
            layout,
            blank: false,
        }
    }

    fn parse(json: &[u8]) -> io::Result<Self> {
        // Some editors begin a file with a byte order mark.
        let json = json.strip_prefix("\u{feff}".as_bytes()).unwrap_or(json);
        let document: serde_json::Value = serde_json::from_slice(json)?;
        match &document["version"] {
            version if *version == FORMAT_VERSION => Ok(serde_json::from_value(document)?),
            version => Err(io::Error::other(format!(
                "format version {version} is not known; upgrade ublk-crypt"
            ))),
        }
    }

    pub(super) fn load(folder: &Path) -> Result<Self> {
        let path = folder.join(METADATA);
        let loaded = fs::read(&path).and_then(|json| Self::parse(&json));
        loaded.map_err(|source| Error::Damaged { path, source })
    }

    /// Replaces the file whole, and durably.
    pub(super) fn save(&self, folder: &Path) -> Result<()> {
        let draft = folder.join("volume.json.new");
        let write = || {
            let mut file = File::create(&draft)?;
            file.write_all(&serde_json::to_vec_pretty(self)?)?;
            file.sync_all()?;
            rename_durably(&draft, &folder.join(METADATA))
        };
        Ok(write().doing(format_args!("cannot write in {}", folder.display()))?)
    }

    /// The LUKS file or device.
    pub(super) fn image(&self, folder: &Path) -> PathBuf {
        match &self.settings.origin {
            Origin::Created(_) | Origin::Copied => folder.join(IMAGE),
            Origin::Adopted(path) => locate(path),
        }
    }

    /// What containers get of the filesystem at `mount_point`.
    pub(super) fn root(&self, mount_point: &Path) -> PathBuf {
        match self.layout.unwrap_or_else(|| Layout::in_use(mount_point)) {
            Layout::Data => mount_point.join(DATA),
            Layout::Whole => mount_point.to_owned(),
        }
    }
}

impl Layout {
    /// What containers have been getting from a volume with no recorded layout.
    pub(super) fn in_use(mount_point: &Path) -> Self {
        match fs::symlink_metadata(mount_point.join(DATA)).is_ok_and(|data| data.is_dir()) {
            true => Self::Data,
            false => Self::Whole,
        }
    }

    /// For a new volume: `_data` only if that hides nothing.
    pub(super) fn choose(mount_point: &Path) -> io::Result<Self> {
        for entry in fs::read_dir(mount_point)? {
            let name = entry?.file_name();
            if name != DATA && name != "lost+found" {
                return Ok(Self::Whole);
            }
        }
        Ok(Self::in_use(mount_point))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Users' volumes hold exactly this, so it must be read by every later version.
    #[test]
    fn format_version_1_is_read_and_later_ones_are_refused() {
        let created = r#"{"version":1,"key":"prod","discard":false,"origin":{"created":{"size":33554432,"fs":"xfs",
            "uid":7,"gid":8,"mode":448,"sparse":true}},"filesystem_size":33554432,"retired_key":"old"}"#;
        let adopted = r#"{"version":1,"key":"prod","discard":true,"origin":{"adopted":"/dev/sdb"},"filesystem_size":null,"retired_key":null}"#;
        let full = r#"{"version":1,"key":"prod","discard":true,"origin":{"adopted":"/dev/sdb"},"filesystem_size":null,"retired_key":null,
            "mount_options":"noatime","tags":{"owner":"docker"},"layout":"whole"}"#;
        let copied = r#"{"version":1,"key":"prod","discard":false,"origin":"copied","filesystem_size":null,"retired_key":null}"#;
        let raw = r#"{"version":1,"key":"prod","discard":false,"origin":{"created":{"size":33554432,"fs":null,
            "uid":0,"gid":0,"mode":493,"sparse":false}},"filesystem_size":null,"retired_key":null,"blank":true}"#;
        for json in [created, adopted, full, copied, raw] {
            let stored: serde_json::Value = serde_json::from_str(json).unwrap();
            assert_eq!(
                serde_json::to_value(Metadata::parse(json.as_bytes()).unwrap()).unwrap(),
                stored
            );
        }
        assert!(
            Metadata::parse(br#"{"version":2}"#).unwrap_err().to_string().contains("version 2")
        );
    }
}
