//! Which volumes are open: the runtime directory has a folder for each.

use std::fs;
use std::io::ErrorKind;
use std::path::PathBuf;
use std::sync::OnceLock;

use nix::unistd::geteuid;

use super::container::Host;
use super::directory::{VolumeDirectory, VolumeLock};
use super::error::{Error, Result};
use super::name::Name;
use super::volume_info::VolumeInfo;
use crate::error::IoContext;
use crate::frontend::ublk::RUNTIME_DIRECTORY;

/// Set by a process that has left its container, to the host's name for the same folder.
pub(super) static RELOCATED: OnceLock<PathBuf> = OnceLock::new();

fn variable(name: &str) -> Option<PathBuf> {
    std::env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from)
}

/// The runtime directory, if the user has named one.
pub(super) fn chosen_root() -> Option<PathBuf> {
    RELOCATED.get().cloned().or_else(|| variable("UBLK_CRYPT_RUNTIME_DIR"))
}

pub fn root() -> Result<PathBuf> {
    let usual = || match geteuid().is_root() {
        true => Some(Host::view_of(RUNTIME_DIRECTORY.as_ref())),
        false => Some(variable("XDG_RUNTIME_DIR")?.join("ublk-crypt")),
    };
    chosen_root().or_else(usual).ok_or(Error::NoRuntimeDirectory)
}

pub fn find(name: &Name) -> Result<Option<VolumeInfo>> {
    match VolumeInfo::read(VolumeDirectory::within(&root()?, name)?) {
        Err(Error::Io(error)) if error.kind() == ErrorKind::NotFound => Ok(None),
        other => other.map(Some),
    }
}

pub fn get(name: &Name) -> Result<VolumeInfo> {
    find(name)?.ok_or_else(|| Error::NotOpen(name.to_string()))
}

/// Each volume, or why it cannot be read, by name.
pub fn each() -> Result<Vec<Result<VolumeInfo>>> {
    let entries = match fs::read_dir(root()?) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Vec::new()),
        other => other.doing("cannot list the runtime directory")?,
    };
    let folders = entries.flatten().filter(|it| it.file_type().is_ok_and(|kind| kind.is_dir()));
    let mut names: Vec<Name> =
        folders.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect();
    names.sort();
    Ok(names.iter().filter_map(|name| find(name).transpose()).collect())
}

/// Every volume that can be read, by name.
pub fn all() -> Result<Vec<VolumeInfo>> {
    Ok(each()?.into_iter().flatten().collect())
}

pub(super) fn lock(name: &Name) -> Result<VolumeLock> {
    VolumeLock::take(VolumeDirectory::within(&root()?, name)?, name)
}
