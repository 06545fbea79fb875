//! The systemd units for a crypttab line. A unit runs `attach`, which reads the line again, so it
//! holds no text of the user's but escaped names.

use std::fs;
use std::path::{Path, PathBuf};

use super::crypttab::{self, Line};
use crate::daemon::systemd::{STOP_ORDER, STOP_SETTINGS, escape, escape_path, mount_units};
use crate::unlock::Policy;

const LIBVIRT: &str = "libvirtd.service virtqemud.service libvirt-guests.service";

pub fn write_units(directory: &Path, line: &Line, awaited: Vec<PathBuf>) -> std::io::Result<()> {
    let name = &line.name;
    let unit = format!("ublk-crypt@{}.service", escape(name.as_bytes()));
    let link = escape_path(&Path::new("/dev/ublk-crypt").join(&**name));
    let is_vm_disk = line.has("vhost-user");
    let (target, pre_target) = match line.has("_netdev") {
        true => ("remote-fs.target", "remote-fs-pre.target network-online.target"),
        false => (
            "multi-user.target",
            "systemd-modules-load.service systemd-udevd-kernel.socket systemd-journald.socket",
        ),
    };

    let mut settings: Vec<String> = STOP_ORDER.map(String::from).into();
    settings.push(format!("After={pre_target}"));
    if line.has("_netdev") {
        settings.push("Wants=network-online.target".into());
    }
    settings.push(match is_vm_disk {
        true => format!("After=systemd-tmpfiles-setup.service\nBefore={LIBVIRT}"),
        false => format!("Wants=blockdev@{link}.target\nBefore=blockdev@{link}.target"),
    });
    for path in awaited {
        if !path.starts_with("/dev") || path.starts_with("/dev/shm") {
            settings.push("After=systemd-remount-fs.service".into());
            // Wanting a mount unit that does not exist is harmless.
            settings
                .extend(mount_units(&path).map(|mount| format!("Wants={mount}\nAfter={mount}")));
            continue;
        }
        let device = format!("{}.device", escape_path(&path));
        settings.push(format!("Requires={device}\nAfter={device}"));
        if let Ok(seconds) = crypttab::seconds("", line.value("x-systemd.device-timeout")) {
            put(
                directory,
                &format!("{device}.d/ublk-crypt.conf"),
                &format!("[Unit]\nJobRunningTimeoutSec={seconds}\n"),
            )?;
        }
    }
    if !line.has("nofail") {
        settings.push(format!("Before={target}"));
    }
    let program = std::env::current_exe()?;
    let text = format!(
        "# Made by ublk-crypt-generator.\n[Unit]\nDescription=Encrypted volume {name}\nDocumentation=man:ublk-crypt(1)\n\
         SourcePath=/etc/ublk-crypt/crypttab\nIgnoreOnIsolate=yes\n{}\n\n\
         [Service]\nType=notify\nExecStart={:?} attach {name}\nLoadCredential={}\n\
         LoadCredential=cryptsetup.passphrase\nTimeoutStartSec=infinity\nKeyringMode=shared\n\
         KillMode=mixed\n{}\n",
        settings.join("\n"),
        program.to_string_lossy().replace('%', "%%"),
        Policy::credential(name),
        STOP_SETTINGS.join("\n"),
    );
    put(directory, &unit, &text)?;

    let mut wanted_by = Vec::new();
    if !line.has("noauto") {
        wanted_by.push(format!("{target}.wants"));
    }
    if !is_vm_disk {
        // An fstab line waits for the link, and so starts the unit. Typing a passphrase takes time.
        wanted_by.push(format!("{link}.device.requires"));
        if !line.has("nofail") {
            put(
                directory,
                &format!("{link}.device.d/ublk-crypt.conf"),
                "[Unit]\nJobRunningTimeoutSec=infinity\n",
            )?;
        }
    }
    wanted_by.iter().try_for_each(|folder| {
        fs::create_dir_all(directory.join(folder))?;
        std::os::unix::fs::symlink(format!("../{unit}"), directory.join(folder).join(&unit))
    })
}

fn put(directory: &Path, file: &str, text: &str) -> std::io::Result<()> {
    let path = directory.join(file);
    fs::create_dir_all(path.parent().unwrap_or(directory))?;
    fs::write(path, text)
}
