//! Which volumes exist, and what is stored beside each.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::options::{Options, Origin};
use super::{Label, Size, Volumes, labels_in};
use crate::failure::{Context, Exit, Result};

const FORMAT_VERSION: u64 = 1;
pub(super) const IMAGE: &str = "volume.luks";
const METADATA: &str = "volume.json";

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Metadata {
    version: u64,
    #[serde(flatten)]
    pub options: Options,
    /// How far the filesystem is known to reach. It is grown when the device is larger.
    pub filesystem_size: Option<Size>,
    /// A key that `rekey` has replaced and has yet to remove.
    pub retired_key: Option<Label>,
}

impl Metadata {
    pub fn new(options: Options) -> Self {
        let filesystem_size = match options.origin {
            Origin::Created(format) => Some(format.size),
            Origin::Adopted(_) => None,
        };
        Self { version: FORMAT_VERSION, options, filesystem_size, retired_key: None }
    }

    fn parse(json: &[u8]) -> io::Result<Self> {
        let document: serde_json::Value = serde_json::from_slice(json)?;
        match &document["version"] {
            version if *version == FORMAT_VERSION => Ok(serde_json::from_value(document)?),
            version => Err(io::Error::other(format!(
                "format version {version} is not known; upgrade ublk-crypt"
            ))),
        }
    }

    /// Replaces the file whole, and durably.
    pub fn save(&self, folder: &Path) -> Result<()> {
        let draft = folder.join("volume.json.new");
        let write = || {
            let mut file = File::create(&draft)?;
            file.write_all(&serde_json::to_vec_pretty(self)?)?;
            file.sync_all()?;
            rename_durably(&draft, &folder.join(METADATA))
        };
        write().context(format_args!("cannot write in {}", folder.display()))
    }
}

pub(super) fn rename_durably(from: &Path, to: &Path) -> io::Result<()> {
    fs::rename(from, to)?;
    File::open(to.parent().unwrap_or(to))?.sync_all()
}

impl Volumes {
    pub(super) fn folder(&self, name: &Label) -> PathBuf {
        self.settings.data_dir.join(&**name)
    }

    pub(super) fn exists(&self, name: &Label) -> bool {
        self.folder(name).join(METADATA).exists()
    }

    pub(super) fn load(&self, name: &Label) -> Result<Metadata> {
        let path = self.folder(name).join(METADATA);
        match fs::read(&path) {
            // Podman recognises these words.
            Err(error) if error.kind() == io::ErrorKind::NotFound => {
                Err(Exit::WrongDevice.because(format_args!("no such volume: {name}")))
            }
            json => json.and_then(|json| Metadata::parse(&json)).context(path.display()),
        }
    }

    /// The LUKS file or device.
    pub(super) fn image(&self, name: &Label, metadata: &Metadata) -> PathBuf {
        match &metadata.options.origin {
            Origin::Created(_) => self.folder(name).join(IMAGE),
            Origin::Adopted(path) => path.clone(),
        }
    }

    pub fn list(&self) -> Result<Vec<Label>> {
        Ok(labels_in(&self.settings.data_dir, "")?
            .into_iter()
            .filter(|name| self.exists(name))
            .collect())
    }

    /// What `docker volume inspect` shows. It never unlocks.
    pub fn describe(&self, name: &Label) -> Result<serde_json::Value> {
        let metadata = self.load(name)?;
        Ok(serde_json::json!({
            "file": self.image(name, &metadata).to_string_lossy(),
            "key": metadata.options.key,
            "size": metadata.filesystem_size,
            "adopted": matches!(metadata.options.origin, Origin::Adopted(_)),
            "unlocked": super::mounting::device_of(name)?.is_some(),
        }))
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
        for json in [created, adopted] {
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
