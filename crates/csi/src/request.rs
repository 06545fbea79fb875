//! Reading the parts that requests share.

use std::collections::{BTreeMap, HashMap};
use std::path::Path;

use sha2::{Digest, Sha256};
use ublk_crypt::volumes::{
    Catalog, Filesystem, Format, Key, Label, MountOptions, Origin, Settings, Size,
};

use crate::error::{Error, Result};
use crate::proto::volume_capability::AccessType;
use crate::proto::volume_capability::access_mode::Mode;
use crate::proto::{CapacityRange, VolumeCapability};

/// The entry of a Secret that holds the key.
const KEY: &str = "key";
/// Kubernetes adds parameters of its own under these.
const RESERVED: [&str; 2] = ["csi.storage.k8s.io/", "storage.kubernetes.io/"];
pub const DEFAULT_SIZE: Size = Size(1 << 30);

/// Any text names a volume, a snapshot or a node. What would not do as a folder's name or a label's
/// value is hashed.
pub fn id(text: &str, field: &'static str) -> Result<Label> {
    let is_plain = text.len() <= 63 && text.ends_with(|last: char| last.is_ascii_alphanumeric());
    match text.parse() {
        Ok(id) if is_plain => Ok(id),
        _ if text.is_empty() => Err(Error::Missing(field)),
        _ => hex::encode(&Sha256::digest(text)[..20]).parse().map_err(Error::invalid(field)),
    }
}

pub fn path<'a>(text: &'a str, field: &'static str) -> Result<&'a Path> {
    (!text.is_empty()).then_some(text.as_ref()).ok_or(Error::Missing(field))
}

/// `None` if no Secret came with the request.
pub fn key(secrets: &HashMap<String, String>) -> Result<Option<Key>> {
    match secrets.get(KEY) {
        Some(key) => Ok(Some(Key::read(key.as_bytes())?)),
        None if secrets.is_empty() => Ok(None),
        None => Err(Error::NoKey),
    }
}

/// How a volume is to be used.
#[derive(Default)]
pub struct Access {
    pub raw: bool,
    /// `None` if any will do.
    pub fs: Option<Filesystem>,
    pub options: MountOptions,
    pub read_only: bool,
}

impl Access {
    pub fn of(capability: Option<&VolumeCapability>) -> Result<Self> {
        let capability = capability.ok_or(Error::Missing("volume capability"))?;
        let read_only = match capability.access_mode.unwrap_or_default().mode() {
            Mode::SingleNodeReaderOnly => true,
            Mode::SingleNodeWriter | Mode::SingleNodeSingleWriter | Mode::SingleNodeMultiWriter => {
                false
            }
            _ => {
                let expected = "a volume lives on one node; use ReadWriteOnce or ReadWriteOncePod";
                return Err(Error::invalid("access mode")(expected));
            }
        };
        match capability.access_type.as_ref().ok_or(Error::Missing("access type"))? {
            AccessType::Block(_) => Ok(Self { raw: true, read_only, ..Self::default() }),
            AccessType::Mount(mount) => {
                let fs = (!mount.fs_type.is_empty()).then(|| mount.fs_type.parse()).transpose();
                let options = mount.mount_flags.join(",").try_into();
                Ok(Self {
                    raw: false,
                    fs: fs.map_err(Error::invalid("fsType"))?,
                    options: options.map_err(Error::invalid("mount options"))?,
                    read_only,
                })
            }
        }
    }

    pub fn each(capabilities: &[VolumeCapability]) -> Result<Vec<Self>> {
        match capabilities {
            [] => Err(Error::Missing("volume capabilities")),
            _ => capabilities.iter().map(|it| Self::of(Some(it))).collect(),
        }
    }

    /// What a new volume is given.
    pub fn filesystem(&self) -> Option<Filesystem> {
        (!self.raw).then_some(self.fs.unwrap_or(Filesystem::Ext4))
    }

    pub fn check(&self, id: &Label, settings: &Settings) -> Result<()> {
        let same_fs = self.fs.is_none() || self.fs == settings.filesystem();
        match self.raw == settings.is_raw() && same_fs {
            true => Ok(()),
            false => Err(Error::OtherKind(id.clone())),
        }
    }
}

impl CapacityRange {
    pub(crate) fn contains(self, size: Size) -> bool {
        let bytes = size.0 as i64;
        bytes >= self.required_bytes && (self.limit_bytes == 0 || bytes <= self.limit_bytes)
    }

    /// The size to give a volume that can be no smaller than `least`.
    pub(crate) fn choose(self, least: Size) -> Result<Size> {
        let wanted = match (u64::try_from(self.required_bytes), u64::try_from(self.limit_bytes)) {
            (Ok(0), Ok(0)) => DEFAULT_SIZE.0,
            (Ok(0), Ok(limit)) => DEFAULT_SIZE.0.min(limit >> 20 << 20),
            (Ok(required), Ok(_)) => required,
            _ => return Err(Error::invalid("capacity range")("it is negative")),
        };
        let expected = || Error::Size(format!("whole MiB, from {} MiB to 1 PiB", least.0 >> 20));
        Size::at_least(wanted.max(least.0)).filter(|size| self.contains(*size)).ok_or_else(expected)
    }
}

pub fn least_size(fs: Option<Filesystem>) -> Size {
    if fs == Some(Filesystem::Xfs) { Size::LEAST_FOR_XFS } else { Size::LEAST }
}

/// A storage class's parameters, or an inline volume's attributes.
#[derive(Clone, Copy, Default)]
pub struct Parameters {
    sparse: bool,
    discard: bool,
}

impl Parameters {
    pub fn parse(given: &HashMap<String, String>) -> Result<Self> {
        let mut parameters = Self::default();
        for (name, value) in given {
            let flag = match &**name {
                "sparse" => &mut parameters.sparse,
                "discard" => &mut parameters.discard,
                _ if RESERVED.iter().any(|prefix| name.starts_with(prefix)) => continue,
                _ => return Err(Error::invalid(&format!("parameter {name}"))("it is not known")),
            };
            *flag =
                value.parse().or(Err("expected true or false")).map_err(Error::invalid(name))?;
        }
        Ok(parameters)
    }

    pub fn settings(self, size: Size, fs: Option<Filesystem>) -> Settings {
        // Kubelet changes the group and the mode to suit a pod's fsGroup.
        let format = Format { size, fs, uid: 0, gid: 0, mode: 0o755, sparse: self.sparse };
        Settings {
            key: "from-secret".parse().expect("it is a name"),
            discard: self.discard,
            origin: Origin::Created(format),
            mount_options: MountOptions::default(),
            tags: BTreeMap::new(),
        }
    }

    pub fn describe(self, settings: &Settings) -> bool {
        self.discard == settings.discard
            && settings.format().is_some_and(|format| format.sparse == self.sparse)
    }
}

/// Up to `limit` of what `describe` makes of a catalog's entries, and the token for the rest.
pub fn page<T>(
    catalog: &Catalog,
    token: &str,
    limit: i32,
    describe: impl Fn(&Label) -> Option<T>,
) -> Result<(Vec<T>, String)> {
    let first =
        if token.is_empty() { "" } else { token.strip_prefix("from/").ok_or(Error::Token)? };
    let limit = match usize::try_from(limit) {
        Ok(0) => usize::MAX,
        other => other.or(Err("it is negative")).map_err(Error::invalid("max_entries"))?,
    };
    let ids = catalog.list()?;
    let mut rest =
        ids.iter().filter(|id| &***id >= first).filter_map(|id| Some((id, describe(id)?)));
    let entries = rest.by_ref().take(limit).map(|(_, entry)| entry).collect();
    Ok((entries, rest.next().map(|(id, _)| format!("from/{id}")).unwrap_or_default()))
}

#[cfg(test)]
mod tests {
    use tonic::Code;

    use super::*;

    #[test]
    fn any_name_becomes_a_safe_id_that_stays_the_same() {
        assert_eq!(&*id("pvc-1", "name").unwrap(), "pvc-1");
        for name in ["../../etc", ".draft-a", "a.", "naïve", &"n".repeat(64)] {
            let hashed = id(name, "name").unwrap();
            assert!(hashed.len() == 40 && id(&hashed, "name").unwrap() == hashed, "{name}");
        }
    }

    #[test]
    fn a_size_is_at_least_what_was_asked_and_within_the_limit() {
        const MIB: i64 = 1 << 20;
        let choose = |required_bytes, limit_bytes| {
            let chosen = CapacityRange { required_bytes, limit_bytes }.choose(Size::LEAST);
            chosen.map(|size| size.0 as i64).map_err(|error| error.code())
        };
        assert_eq!(choose(1_000_000_000, 0), Ok(954 * MIB));
        assert_eq!(choose(1, 0), Ok(16 * MIB));
        assert_eq!(choose(0, 0), Ok(1024 * MIB));
        assert_eq!(choose(0, 20 * MIB + 1), Ok(20 * MIB));
        for (required, limit) in [(1, MIB), (20 * MIB + 1, 20 * MIB + 2), (i64::MAX, 0)] {
            assert_eq!(choose(required, limit), Err(Code::OutOfRange));
        }
        assert_eq!(choose(-1, 0), Err(Code::InvalidArgument));
    }

    #[test]
    fn a_mistaken_parameter_is_named_but_its_value_is_not() {
        for name in ["key", "sparse"] {
            let given = HashMap::from([(name.to_owned(), "hunter2".to_owned())]);
            let message = Parameters::parse(&given).err().unwrap().to_string();
            assert!(message.contains(name) && !message.contains("hunter2"), "{message}");
        }
    }
}
