//! A process's table of mounts.

use std::io;
use std::path::{Path, PathBuf};

use nix::sys::stat::makedev;

use super::path::unescape_octal;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Mount {
    pub id: u64,
    pub device: u64,
    /// The folder of the filesystem that is mounted.
    pub root: PathBuf,
    pub mount_point: PathBuf,
    pub filesystem: String,
    pub source: PathBuf,
    /// The filesystem's, and not the mount's.
    pub options: Vec<String>,
}

impl Mount {
    /// `process` is a name under /proc. Later mounts hide earlier ones.
    pub fn all_of(process: &str) -> io::Result<Vec<Self>> {
        let table = std::fs::read(format!("/proc/{process}/mountinfo"))?;
        Ok(table.split(|&byte| byte == b'\n').filter_map(Self::parse).collect())
    }

    fn parse(line: &[u8]) -> Option<Self> {
        let fields: Vec<_> = line.split(|&byte| byte == b' ').collect();
        let [id, _, device, root, mount_point, rest @ ..] = &fields[..] else { return None };
        let [_, filesystem, source, options, ..] = rest[rest.iter().position(|it| it == b"-")?..]
        else {
            return None;
        };
        let (major, minor) = str::from_utf8(device).ok()?.split_once(':')?;
        Some(Self {
            id: str::from_utf8(id).ok()?.parse().ok()?,
            device: makedev(major.parse().ok()?, minor.parse().ok()?),
            root: unescape_octal(root).into(),
            mount_point: unescape_octal(mount_point).into(),
            filesystem: String::from_utf8_lossy(filesystem).into_owned(),
            source: unescape_octal(source).into(),
            options: String::from_utf8_lossy(options).split(',').map(String::from).collect(),
        })
    }

    /// The mount that holds `path`, which has no links in it.
    pub fn holding<'a>(mounts: &'a [Self], path: &Path) -> Option<&'a Self> {
        let above = mounts.iter().filter(|mount| path.starts_with(&mount.mount_point));
        above.max_by_key(|mount| mount.mount_point.as_os_str().len())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn optional_fields_and_escapes_are_read() {
        let line = br"36 35 98:1 /a\040b /mnt/c\134d rw master:1 shared:2 - ext4 /dev/root rw,a=b";
        let expected = Mount {
            id: 36,
            device: makedev(98, 1),
            root: "/a b".into(),
            mount_point: r"/mnt/c\d".into(),
            filesystem: "ext4".into(),
            source: "/dev/root".into(),
            options: vec!["rw".into(), "a=b".into()],
        };
        assert_eq!(Mount::parse(line), Some(expected));
    }
}
