//! Creating and removing volumes. Each takes effect in one rename, so a crash leaves a whole
//! volume or none, and `mkfs` only ever sees a draft that was formatted a moment ago.

use std::collections::BTreeMap;
use std::fs::{self, File, Permissions};
use std::io::ErrorKind;
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};

use super::catalog::{IMAGE, Metadata, rename_durably};
use super::mount_table::MountTable;
use super::mounting::DATA;
use super::options::{Format, Options, Origin};
use super::{Label, RUNTIME, Volumes, labels_in, private_folder, tools};
use crate::daemon::{Name, commands, registry};
use crate::failure::{Context, Exit, Result};
use crate::volume::{header, locate};

const DRAFT: &str = ".draft-";

fn draft_name(name: &Label) -> Name {
    format!("draft-{name}").parse().expect("a label fits in a name")
}

fn draft_mount_point(name: &Label) -> PathBuf {
    Path::new(RUNTIME).join("mounts").join(format!("{DRAFT}{name}"))
}

impl Volumes {
    fn draft(&self, name: &Label) -> PathBuf {
        self.settings.data_dir.join(format!("{DRAFT}{name}"))
    }

    /// Succeeds if the same volume exists already, since engines repeat calls that time out.
    pub fn create(&self, name: &Label, given: BTreeMap<String, String>) -> Result<()> {
        let _lock = self.lock(name)?;
        if given.is_empty() && self.exists(name) {
            return Ok(());
        }
        let options = Options::parse(given, self.settings.default_key.as_ref())?;
        if self.folder(name).exists() {
            return match self.load(name).is_ok_and(|existing| existing.options == options) {
                true => Ok(()),
                false => {
                    Err(Exit::Busy
                        .because(format_args!("{name} exists already, with other options")))
                }
            };
        }
        self.discard_draft(name)?;
        self.build(name, options).inspect_err(|_| {
            if let Err(failure) = self.discard_draft(name) {
                crate::daemon::log(format_args!("cannot remove the draft of {name}: {failure}"));
            }
        })
    }

    fn build(&self, name: &Label, options: Options) -> Result<()> {
        // Asked for first, so that a missing key costs nothing.
        self.key_file(&options.key)?;
        let draft = self.draft(name);
        private_folder(&draft)?;
        match &options.origin {
            Origin::Created(format) => self.format(name, &options.key, *format)?,
            Origin::Adopted(path) => self.check_adoptable(path)?,
        }
        Metadata::new(options).save(&draft)?;
        rename_durably(&draft, &self.folder(name)).context("cannot put the volume in place")
    }

    fn format(&self, name: &Label, key: &Label, format: Format) -> Result<()> {
        let image = self.draft(name).join(IMAGE);
        let file = File::options()
            .write(true)
            .create_new(true)
            .mode(0o600)
            .open(&image)
            .context(image.display())?;
        crate::sys::file::overwrite_in_place(&file);
        tools::extend(&file, format.size.0, format.sparse)?;
        let offset = format!("--offset={}", tools::HEADER_SIZE / 512);
        let layout = [
            "--type=luks2",
            "--cipher=aes-xts-plain64",
            "--key-size=512",
            "--sector-size=4096",
            &offset,
        ];
        let key_file = self.key_file(key)?;
        tools::run_making_keyslot(
            tools::cryptsetup("luksFormat", &image, &key_file).args(layout),
            self.settings.kdf_mib,
        )?;

        let device = tools::open(&image, &draft_name(name), &self.key_file(key)?, false)?;
        format.fs.make(&device)?;
        let mount_point = draft_mount_point(name);
        tools::mount(&device, &mount_point, Some(format.fs), false)?;
        let data = mount_point.join(DATA);
        fs::create_dir(&data)?;
        std::os::unix::fs::chown(&data, Some(format.uid), Some(format.gid))?;
        fs::set_permissions(&data, Permissions::from_mode(format.mode))?;
        tools::unmount(&mount_point)?;
        // A note means that the store lost writes.
        commands::close(&draft_name(name), false)?
            .map_or(Ok(()), |note| Err(Exit::Invalid.because(note)))
    }

    fn check_adoptable(&self, path: &Path) -> Result<()> {
        let real = |path: &Path| fs::canonicalize(locate(path)).ok();
        let ours = real(&self.settings.data_dir);
        let allowed = real(path).is_some_and(|wanted| {
            // Removing the volume that owns it would delete it.
            !ours.is_some_and(|ours| wanted.starts_with(ours))
                && self
                    .settings
                    .adoptable
                    .iter()
                    .filter_map(|allowed| real(allowed))
                    .any(|allowed| wanted.starts_with(allowed))
        });
        if !allowed || !locate(path).is_absolute() {
            return Err(Exit::Denied.because(format_args!(
                "{} does not exist or may not be adopted; start the plugin with --allow-adopt PATH",
                path.display()
            )));
        }
        header::describe(&locate(path))?.check_supported().map(drop).context(path.display())
    }

    /// An adopted file or device is left as it is.
    pub fn remove(&self, name: &Label) -> Result<()> {
        let _lock = self.lock(name)?;
        let metadata = self.load(name)?;
        self.forget_podman(name)?;
        if !self.release_if_unused(name, &MountTable::read())? {
            return Err(Exit::Busy
                .because(format_args!("{name} is in use; stop the containers that use it")));
        }
        // Someone may have opened its file by hand.
        let image = self.image(name, &metadata);
        let is_ours = matches!(metadata.options.origin, Origin::Created(_)) && image.exists();
        let _claim = is_ours.then(|| crate::volume::Store::claim(&image, false)).transpose()?;
        self.discard_draft(name)?;
        rename_durably(&self.folder(name), &self.draft(name))
            .context("cannot remove the volume")?;
        self.discard_draft(name)
    }

    fn discard_draft(&self, name: &Label) -> Result<()> {
        tools::unmount(&draft_mount_point(name))?;
        if registry::find(&draft_name(name))?
            .is_some_and(|open| open.record.location.device.starts_with(self.draft(name)))
        {
            commands::close(&draft_name(name), true)?;
        }
        match fs::remove_dir_all(self.draft(name)) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
            other => other.context(self.draft(name).display()),
        }
    }

    /// Clears away what an interrupted Create or Remove left.
    pub fn discard_drafts(&self) -> Result<()> {
        labels_in(&self.settings.data_dir, DRAFT)?.iter().try_for_each(|name| {
            let _lock = self.lock(name)?;
            self.discard_draft(name)
        })
    }
}
