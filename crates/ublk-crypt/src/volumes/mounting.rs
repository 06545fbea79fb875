//! Unlocking a volume while it is used, and locking it when it is not.
//!
//! Engines say who uses a volume, but their Unmount calls go missing when they restart. So their
//! word is trusted while a container may still be starting, and the mount table after that.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use super::catalog::Metadata;
use super::mount_table::{MountTable, is_mount_point};
use super::options::Origin;
use super::{Label, RUNTIME, Size, Volumes, labels_in, runtime_path, tools};
use crate::daemon::registry::{self, VolumeInfo};
use crate::daemon::{Name, Phase, commands, log};
use crate::failure::{Context, Exit, Result};
use crate::volume::Location;

/// Containers get this folder, because `lost+found` upsets databases and Docker's seeding.
pub(super) const DATA: &str = "_data";
/// How long a container may take from Mount to having the volume in its namespace.
const STARTING_TIME: Duration = Duration::from_secs(30);
/// Podman counts its users itself, keeps that count across restarts, and always sends this ID.
const PODMAN: &str = "2f73349cfc4630255319c6c8dfc1b46a8996ace9d14d8e07563b165915918ec2";

pub(super) fn open_name(name: &Label) -> Name {
    format!("volume-{name}").parse().expect("a label fits in a name")
}

pub(super) fn device_of(name: &Label) -> Result<Option<VolumeInfo>> {
    registry::find(&open_name(name))
}

/// How often each ID has mounted a volume. `docker cp` reuses the ID of a running container.
struct Users {
    path: PathBuf,
    counts: BTreeMap<String, u32>,
}

impl Users {
    fn of(name: &Label) -> Self {
        let path = runtime_path("users", name);
        Self {
            counts: fs::read(&path)
                .ok()
                .and_then(|json| serde_json::from_slice(&json).ok())
                .unwrap_or_default(),
            path,
        }
    }

    fn change(mut self, id: &str, by: i32) -> Result<()> {
        let count = self.counts.remove(id).unwrap_or(0).saturating_add_signed(by);
        self.counts
            .extend((count > 0).then(|| (id.to_owned(), if id == PODMAN { 1 } else { count })));
        let draft = self
            .path
            .with_file_name(format!(".{}", self.path.file_name().unwrap_or_default().display()));
        fs::write(&draft, serde_json::json!(self.counts).to_string())
            .and_then(|()| fs::rename(draft, &self.path))
            .context(RUNTIME)
    }

    fn are_believable(&self) -> bool {
        let age = fs::metadata(&self.path)
            .and_then(|file| file.modified())
            .ok()
            .and_then(|time| time.elapsed().ok());
        self.counts.contains_key(PODMAN)
            || !self.counts.is_empty() && age.is_none_or(|age| age < STARTING_TIME)
    }
}

impl Volumes {
    /// The folder that containers get, if the volume is mounted.
    pub fn path(&self, name: &Label) -> Option<PathBuf> {
        let root = Some(runtime_path("mounts", name)).filter(|root| is_mount_point(root))?;
        // An adopted filesystem that we did not make is handed out whole.
        Some(
            Some(root.join(DATA))
                .filter(|data| fs::symlink_metadata(data).is_ok_and(|it| it.is_dir()))
                .unwrap_or(root),
        )
    }

    pub fn mount(&self, name: &Label, id: &str) -> Result<PathBuf> {
        let _lock = self.lock(name)?;
        let mut metadata = self.load(name)?;
        let attached = self.attach(name, &mut metadata);
        if attached.is_ok() {
            Users::of(name).change(id, 1)?;
        } else if let Err(failure) = self.release_if_unused(name, &MountTable::read()) {
            log(format_args!("cannot lock {name} again: {failure}"));
        }
        attached
    }

    /// Does whichever of unlocking, mounting and growing has not been done.
    pub(super) fn attach(&self, name: &Label, metadata: &mut Metadata) -> Result<PathBuf> {
        // From here on, `reconcile` knows of the volume even if we are killed.
        fs::File::options()
            .append(true)
            .create(true)
            .open(runtime_path("users", name))
            .context(RUNTIME)?;
        let location = Location::new(&self.image(name, metadata), None)?;
        let discard = metadata.options.discard;
        let found = match device_of(name)? {
            Some(found) if found.keeper_alive => found,
            _ => {
                tools::open(
                    &location.device,
                    &open_name(name),
                    &self.key_file(&metadata.options.key)?,
                    discard,
                )
                .context(format_args!(
                    "cannot unlock {name} with the key {}",
                    metadata.options.key
                ))?;
                registry::get(&open_name(name))?
            }
        };
        if found.record.phase != Phase::Active || found.record.location.device != location.device {
            return Err(Exit::Busy.because(format_args!(
                "{name} is suspended, failed or taken; see `ublk-crypt status {}`",
                found.record.name
            )));
        }
        let (device, mount_point) = (found.record.path(), runtime_path("mounts", name));
        let filesystem = match metadata.options.origin {
            Origin::Created(format) => Some(format.fs),
            Origin::Adopted(_) => None,
        };
        if !is_mount_point(&mount_point) {
            tools::mount(&device, &mount_point, filesystem, discard)?;
        }
        let size = Some(Size(found.record.properties.size));
        if let Some(filesystem) = filesystem.filter(|_| metadata.filesystem_size < size) {
            // A volume that cannot grow is still worth having.
            match filesystem.grow(&device, &mount_point) {
                Ok(()) => {
                    metadata.filesystem_size = size;
                    metadata.save(&self.folder(name))?;
                }
                Err(failure) => {
                    log(format_args!("cannot grow the filesystem of {name}: {failure}"))
                }
            }
        }
        self.path(name).ok_or_else(|| {
            Exit::Invalid.because(format_args!("{name} was unmounted by someone else"))
        })
    }

    pub fn unmount(&self, name: &Label, id: &str) -> Result<()> {
        let _lock = self.lock(name)?;
        self.load(name)?;
        Users::of(name).change(id, -1)?;
        self.release_if_unused(name, &MountTable::read()).map(drop)
    }

    /// Podman sends no Unmount after a Mount that it gave up on.
    pub(super) fn forget_podman(&self, name: &Label) -> Result<()> {
        let users = Users::of(name);
        if users.counts.contains_key(PODMAN) { users.change(PODMAN, -1) } else { Ok(()) }
    }

    /// Returns whether the volume is now locked. The caller holds its lock.
    pub(super) fn release_if_unused(&self, name: &Label, mounts: &MountTable) -> Result<bool> {
        let (users, mount_point) = (Users::of(name), runtime_path("mounts", name));
        let found = device_of(name)?;
        // Our own unmount would succeed even while a container holds the filesystem.
        if found.as_ref().is_some_and(|found| {
            users.are_believable() || mounts.has_other_mount(&found.record.path(), &mount_point)
        }) {
            return Ok(false);
        }
        if let Some(found) = &found
            && !found.server_alive
            && found.record.phase != Phase::Failed
        {
            // Unmounting would wait for a server.
            return Err(Exit::Busy.because(format_args!(
                "{name} has no server; see `ublk-crypt status {}`",
                found.record.name
            )));
        }
        let release = || {
            tools::unmount(&mount_point)?;
            found.map(|_| commands::close(&open_name(name), false)).transpose()
        };
        match release() {
            Err(failure) if failure.exit == Exit::Busy => Ok(false),
            outcome => {
                outcome?.flatten().inspect(|note| log(format_args!("{name}: {note}")));
                let _ = fs::remove_file(&users.path);
                Ok(true)
            }
        }
    }

    /// Locks volumes whose users have gone without a word, and revives those whose keeper died.
    /// `requests` holds how many each had served at the last call.
    pub fn reconcile(&self, requests: &mut BTreeMap<Label, u64>) -> Result<()> {
        let names: Vec<_> = labels_in(&Path::new(RUNTIME).join("users"), "")?
            .into_iter()
            .filter(|name| self.exists(name))
            .collect();
        if names.is_empty() {
            return Ok(());
        }
        // This is older than each lock below, but whoever has mounted since then is believed.
        let mounts = MountTable::read();
        for name in names {
            let mut tend = || {
                let _lock = self.lock(&name)?;
                if device_of(&name)?.is_some_and(|found| !found.keeper_alive) {
                    self.attach(&name, &mut self.load(&name)?)?;
                }
                // Docker seeds a new volume through our own mount, for as long as that takes.
                let served = device_of(&name)?
                    .map(|found| found.folder.shared())
                    .transpose()?
                    .map_or(0, |shared| shared.requests());
                let busy = requests.insert(name.clone(), served) != Some(served);
                if busy && !Users::of(&name).counts.is_empty() {
                    return Ok(false);
                }
                self.release_if_unused(&name, &mounts)
            };
            if let Err(failure) = tend() {
                log(failure);
            }
        }
        Ok(())
    }
}
