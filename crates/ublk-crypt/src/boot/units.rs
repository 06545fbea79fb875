//! The systemd units for an entry of the crypttab, ordered as systemd-cryptsetup's are.
//!
//! A unit runs `attach`, which reads the line again. So it holds no path of the user's but escaped
//! names, and the device of a mount.

use std::path::Path;
use std::time::Duration;
use std::{fs, io};

use super::agent::{PASSPHRASE_CREDENTIAL, PIN_CREDENTIAL};
use super::entry::{Entry, Mount, Place};
use super::time_span::format_timeout;
use crate::daemon::systemd::{STOP_ORDER, STOP_SETTINGS, escape, escape_path, mount_units};
use crate::unlock::Policy;

const HEADING: &str = "# Made by ublk-crypt-generator.\n[Unit]";
const EARLY_SERVICES: &str = "cryptsetup-pre.target systemd-modules-load.service \
    systemd-udevd-kernel.socket systemd-journald.socket systemd-tpm2-setup-early.service";
const LIBVIRT: &str = "libvirtd.service virtqemud.service libvirt-guests.service";
/// systemd has no unit for these.
const PLAIN_NODES: [&str; 5] =
    ["/dev/null", "/dev/zero", "/dev/random", "/dev/urandom", "/dev/shm"];

pub(super) fn write(directory: &Path, entry: &Entry) -> io::Result<()> {
    let mut unit = Service::new(directory, &entry.name);
    unit.join_boot(entry)?;
    // The unit of a refused line waits for nothing, so that it fails at once with the reason.
    if entry.fault.is_none() {
        unit.await_files(entry)?;
    }
    let credentials = [&Policy::credential(&entry.name), PASSPHRASE_CREDENTIAL, PIN_CREDENTIAL];
    unit.write(&entry.name, &credentials)
}

/// The unit of a volume that has no line. Without this, removing the line of an open volume would
/// leave its unit with systemd's defaults, and stopping that would kill its processes.
pub(super) fn write_template(directory: &Path) -> io::Result<()> {
    Service::new(directory, "").write("%I", &[])
}

struct Service<'a> {
    directory: &'a Path,
    name: String,
    /// Of the section `[Unit]`.
    settings: Vec<String>,
}

impl<'a> Service<'a> {
    fn new(directory: &'a Path, volume: &str) -> Self {
        let name = format!("ublk-crypt@{}.service", escape(volume.as_bytes()));
        Self { directory, name, settings: STOP_ORDER.map(String::from).into() }
    }

    fn write(&self, volume: &str, credentials: &[&str]) -> io::Result<()> {
        let text = format!(
            "{HEADING}\nDescription=Encrypted volume {volume}\nDocumentation=man:ublk-crypt(1)\n\
             SourcePath=/etc/ublk-crypt/crypttab\nIgnoreOnIsolate=yes\n{}\n\n\
             [Service]\nType=notify\nExecStart={:?} attach {volume}\n{}\
             TimeoutStartSec=infinity\nKeyringMode=shared\nKillMode=mixed\n{}\n",
            self.settings.join("\n"),
            std::env::current_exe()?.to_string_lossy().replace('%', "%%"),
            credentials.iter().map(|name| format!("LoadCredential={name}\n")).collect::<String>(),
            STOP_SETTINGS.join("\n"),
        );
        self.put(&self.name, &text)
    }

    /// What starts the volume, and what waits for it.
    fn join_boot(&mut self, entry: &Entry) -> io::Result<()> {
        // systemd's own target may be neither installed nor enabled, so each has a stand-in that
        // starts the volume, and one that waits. Both of those come before the console's password
        // agent is stopped.
        let (target, starter, waiter) = match entry.needs_network {
            true => ("remote-cryptsetup.target", "remote-fs.target", "remote-fs.target"),
            false => ("cryptsetup.target", "multi-user.target", "sysinit.target"),
        };
        let is_vm_disk = entry.vhost_user_socket().is_some();
        self.set("After", EARLY_SERVICES);
        if entry.needs_network {
            self.set("After", "remote-fs-pre.target");
            self.depend("Wants", "network-online.target");
        }
        if !entry.nofail {
            self.set("Before", waiter);
        }
        // A socket's folder is made after all local mounts, some of which may follow the target.
        let holds_target = !entry.nofail && (entry.needs_network || !is_vm_disk);
        if holds_target {
            self.set("Before", target);
        }
        if !entry.noauto {
            self.link(target, if holds_target { "requires" } else { "wants" })?;
            self.link(starter, "wants")?;
        }
        if is_vm_disk {
            self.set("After", "systemd-tmpfiles-setup.service");
            self.set("Before", LIBVIRT);
            return Ok(());
        }
        let disk = Path::new("/dev/ublk-crypt").join(&*entry.name);
        let users = format!("blockdev@{}.target", escape_path(&disk));
        self.set("Wants", &users);
        self.set("Before", &users);
        // An fstab line waits for the disk, and so starts the unit. Typing a passphrase takes time.
        self.link(&device_unit(&disk), "requires")?;
        self.limit_wait(&disk, (!entry.nofail).then_some(Duration::MAX))
    }

    fn await_files(&mut self, entry: &Entry) -> io::Result<()> {
        self.await_path(&entry.device, "BindsTo", entry.device_timeout)?;
        if let Some(socket) = entry.vhost_user_socket() {
            self.await_path(socket, "Wants", None)?;
        }
        let need = |may_lack| if may_lack { "Wants" } else { "Requires" };
        let key_may_lack = entry.key_file_timeout.is_some();
        for (place, may_lack, timeout) in [
            (&entry.key_file, key_may_lack, entry.key_file_timeout.or(entry.device_timeout)),
            (&entry.header, false, entry.device_timeout),
        ] {
            match place {
                Some(Place { mount: Some(mount), .. }) => {
                    self.limit_wait(&mount.device, timeout)?;
                    self.mount_meanwhile(mount, need(may_lack))?;
                }
                Some(Place { path, .. }) => {
                    self.await_path(path, need(may_lack || entry.nofail), timeout)?
                }
                None => {}
            }
        }
        Ok(())
    }

    /// `need` and `timeout` apply if the path is a device.
    fn await_path(&mut self, path: &Path, need: &str, timeout: Option<Duration>) -> io::Result<()> {
        if path.starts_with("/dev") && !PLAIN_NODES.iter().any(|node| path.starts_with(node)) {
            self.depend(need, &device_unit(path));
            return self.limit_wait(path, timeout);
        }
        self.set("After", "systemd-remount-fs.service");
        // Wanting a mount unit that does not exist is harmless.
        mount_units(path).for_each(|mount| self.depend("Wants", &mount));
        Ok(())
    }

    /// Mounts a filesystem before the volume opens, and unmounts it afterwards so that its device can
    /// be unplugged. Stopping the mount's unit instead would stop the volume with it.
    fn mount_meanwhile(&mut self, mount: &Mount, need: &str) -> io::Result<()> {
        let (stem, point) = (escape_path(&mount.point), mount.point.display());
        let (mounter, unmounter) = (format!("{stem}.mount"), format!("{stem}-umount.service"));
        let text = format!(
            "{HEADING}\nDefaultDependencies=no\n\n\
             [Mount]\nWhat={}\nWhere={point}\nOptions=ro,nodev,noexec,nosuid\nDirectoryMode=0700\n",
            mount.device.to_string_lossy().replace('%', "%%"),
        );
        self.put(&mounter, &text)?;
        let text = format!(
            "{HEADING}\nDefaultDependencies=no\nAfter={mounter}\n\n\
             [Service]\nType=oneshot\nExecStart=-umount --lazy {point}\n"
        );
        self.put(&unmounter, &text)?;
        self.depend(need, &mounter);
        self.set("Wants", &unmounter);
        self.set("Before", &unmounter);
        Ok(())
    }

    fn limit_wait(&self, device: &Path, timeout: Option<Duration>) -> io::Result<()> {
        let Some(timeout) = timeout.map(format_timeout) else { return Ok(()) };
        let file = format!("{}.d/ublk-crypt.conf", device_unit(device));
        self.put(&file, &format!("{HEADING}\nJobRunningTimeoutSec={timeout}\n"))
    }

    fn set(&mut self, setting: &str, value: &str) {
        self.settings.push(format!("{setting}={value}"));
    }

    fn depend(&mut self, need: &str, unit: &str) {
        self.set(need, unit);
        self.set("After", unit);
    }

    fn link(&self, from: &str, need: &str) -> io::Result<()> {
        let folder = self.directory.join(format!("{from}.{need}"));
        fs::create_dir_all(&folder)?;
        std::os::unix::fs::symlink(format!("../{}", self.name), folder.join(&self.name))
    }

    fn put(&self, file: &str, text: &str) -> io::Result<()> {
        let path = self.directory.join(file);
        fs::create_dir_all(path.parent().unwrap_or(self.directory))?;
        fs::write(path, text)
    }
}

fn device_unit(device: &Path) -> String {
    format!("{}.device", escape_path(device))
}
