//! What each of an engine's calls does. A volume is unlocked while it is used, and only then.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use super::engine::{Engine, FIRST_USER, OWNER};
use super::error::{Error, Result};
use super::keys::Keys;
use super::known_names::KnownNames;
use super::options;
use super::users::{MountCalls, PODMAN, Users};
use crate::daemon::log;
use crate::error::{Categorized, Category};
use crate::volume::locate;
use crate::volumes::{self, Catalog, Label, MountOptions, Origin, VolumeLock, private_folder};

/// What the admin lets engines do.
#[derive(Default)]
pub struct Policy {
    pub default_key: Option<Label>,
    /// Files, devices, and folders of them.
    pub adoptable: Vec<PathBuf>,
}

pub struct Plugin {
    pub(super) catalog: Catalog,
    pub(super) keys: Keys,
    pub(super) users_dir: PathBuf,
    pub(super) known_names: KnownNames,
    policy: Policy,
    mount_calls: MountCalls,
}

impl Plugin {
    /// `users_dir` must not outlast a reboot. `names_dir` must, and must not be on the volumes' own
    /// filesystem if that can fail to mount.
    pub fn new(
        catalog: Catalog,
        keys: Keys,
        users_dir: PathBuf,
        names_dir: PathBuf,
        policy: Policy,
    ) -> Result<Self> {
        private_folder(&users_dir)?;
        let (known_names, mount_calls) = (KnownNames::open(names_dir)?, MountCalls::default());
        Ok(Self { catalog, keys, users_dir, known_names, policy, mount_calls })
    }

    /// Succeeds if the same volume exists already, since engines repeat calls that time out.
    pub(super) fn create(
        &self,
        name: &Label,
        given: BTreeMap<String, String>,
        caller: Option<Engine>,
    ) -> Result<()> {
        let volume = self.catalog.lock(name)?;
        self.check_not_missing(name)?;
        let exists = self.catalog.contains(name);
        if exists && given.is_empty() {
            return Ok(());
        }
        let mut settings = options::parse(given, self.policy.default_key.as_ref())?;
        match exists {
            true => settings.tags = volume.metadata()?.settings.tags,
            false => settings.tags.extend(caller.map(|engine| (OWNER.into(), engine.to_string()))),
        }
        if let Origin::Adopted(path) = &settings.origin
            && !self.may_adopt(path)
        {
            return Err(Error::NotAdoptable(path.clone()));
        }
        let key = self.keys.get(&settings.key, name)?;
        volume.create(settings, &key)?;
        Ok(self.known_names.add(name)?)
    }

    fn may_adopt(&self, path: &Path) -> bool {
        let real = |path: &Path| fs::canonicalize(locate(path)).ok();
        let mut allowed = self.policy.adoptable.iter().filter_map(|allowed| real(allowed));
        real(path).is_some_and(|wanted| allowed.any(|allowed| wanted.starts_with(allowed)))
    }

    /// Leaves out the other engine's volumes, which the caller would try to prune.
    pub(super) fn list(&self, caller: Option<Engine>) -> Result<Vec<Label>> {
        let owner =
            |name: &Label| Engine::tagged(&self.catalog.metadata(name).ok()?.settings, OWNER);
        let mut names = [self.catalog.list()?, self.known_names.list()?].concat();
        names.sort();
        names.dedup();
        names.retain(|name| caller.is_none_or(|caller| owner(name).is_none_or(|it| it == caller)));
        Ok(names)
    }

    pub(super) fn remove(&self, name: &Label, caller: Option<Engine>) -> Result<()> {
        let volume = self.catalog.lock(name)?;
        if self.is_missing(name) {
            return Ok(self.known_names.remove(name)?);
        }
        if let (Some(owner), Some(caller)) = (Engine::owning(&volume.metadata()?.settings), caller)
            && owner != caller
        {
            return Err(Error::NotOwner { name: name.clone(), owner, caller });
        }
        // Podman removes only what it does not use, whatever it last told us.
        if caller != Some(Engine::Docker) {
            self.users(&volume).remove(PODMAN)?;
        }
        if !self.release(&volume)? {
            return Err(volumes::Error::InUse(name.clone()).into());
        }
        // First, so that a crash leaves a volume whose name is learned again, and not a bare name.
        self.known_names.remove(name)?;
        Ok(volume.remove()?)
    }

    /// An engine that stops waiting sends no Unmount, so then the work is undone. That is decided
    /// under the lock, where it cannot be mixed up with a second attempt.
    pub(super) fn mount(
        &self,
        name: &Label,
        id: &str,
        caller: Option<Engine>,
        is_awaited: &dyn Fn() -> bool,
    ) -> Result<PathBuf> {
        let volume = self.catalog.lock(name)?;
        self.check_not_missing(name)?;
        let settings = volume.metadata()?.settings;
        let check_awaited = || is_awaited().then_some(()).ok_or(Error::Abandoned(name.clone()));
        let mount = || {
            check_awaited()?;
            let path = self.attach(&volume)?;
            if let (None, Some(caller)) = (Engine::owning(&settings), caller) {
                volume.set_tag(FIRST_USER, &caller.to_string()).unwrap_or_else(log);
            }
            check_awaited()?;
            self.users(&volume).add(id)?;
            Ok(path)
        };
        self.mount_calls.track(mount).inspect_err(|_| {
            if let Err(error) = self.release(&volume) {
                log(format_args!("cannot lock {name} again: {error}"));
            }
        })
    }

    pub(super) fn unmount(&self, name: &Label, id: &str) -> Result<()> {
        let volume = self.catalog.lock(name)?;
        self.check_exists(name)?;
        self.users(&volume).remove(id)?;
        self.release(&volume).map(drop)
    }

    /// A volume that is missing from the data folder exists too.
    pub(super) fn check_exists(&self, name: &Label) -> Result<()> {
        match self.catalog.contains(name) || self.known_names.contains(name) {
            true => Ok(()),
            false => Err(volumes::Error::NotFound(name.clone()).into()),
        }
    }

    fn is_missing(&self, name: &Label) -> bool {
        !self.catalog.contains(name) && self.known_names.contains(name)
    }

    pub(super) fn check_not_missing(&self, name: &Label) -> Result<()> {
        match self.is_missing(name) {
            true => Err(Error::Missing { name: name.clone(), folder: self.catalog.folder(name) }),
            false => Ok(()),
        }
    }

    pub(super) fn users(&self, volume: &VolumeLock) -> Users {
        Users::load(&self.users_dir, volume)
    }

    /// Does whichever of unlocking and mounting has not been done.
    pub(super) fn attach(&self, volume: &VolumeLock) -> Result<PathBuf> {
        self.users(volume).create_file()?;
        if volume.needs_key()? {
            volume.unlock(&self.keys.get(&volume.metadata()?.settings.key, volume.name())?)?;
        }
        Ok(volume.mount(&MountOptions::default())?)
    }

    /// Locks the volume unless it is used. Returns whether it is locked now.
    pub(super) fn release(&self, volume: &VolumeLock) -> Result<bool> {
        let users = self.users(volume);
        if users.are_believable(&self.mount_calls) && volume.device()?.is_some() {
            return Ok(false);
        }
        match volume.detach() {
            Ok(()) => users.remove_file(),
            Err(error @ volumes::Error::Unavailable { .. }) => return Err(error.into()),
            Err(error) if error.category() == Category::Busy => return Ok(false),
            Err(error) => return Err(error.into()),
        }
        Ok(true)
    }
}
