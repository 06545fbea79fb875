//! Volumes at boot. The generator writes a unit for each crypttab line, and the unit runs `attach`,
//! which reads the line again. So a unit holds no text of the user's but escaped names.

use std::fs;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use super::args::Command;
use super::output::tell;
use super::unlock::Asking;
use super::{open, parse};
use crate::boot::crypttab::{self, Line};
use crate::daemon::Name;
use crate::daemon::systemd::{STOP_ORDER, STOP_SETTINGS, escape, escape_path, mount_units};
use crate::failure::{Context, Exit, Result};
use crate::sys::file::FileId;
use crate::volume::locate;

const SYSTEM_CRYPTTAB: &str = "/etc/crypttab";
const LIBVIRT: &str = "libvirtd.service virtqemud.service libvirt-guests.service";

fn read(path: &Path) -> Result<Vec<Result<Line, String>>> {
    match fs::read(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(Vec::new()),
        text => Ok(crypttab::parse(&text.context(path.display())?)),
    }
}

/// The `open` command that a line stands for.
fn interpret(line: &Line, crypttab: &Path) -> Result<open::OpenArgs> {
    let check = || {
        let device = locate(&line.device);
        for other in read(SYSTEM_CRYPTTAB.as_ref())?.iter().flatten() {
            let theirs = locate(&other.device);
            if theirs == device
                || FileId::at(&theirs).is_some_and(|id| Some(id) == FileId::at(&device))
            {
                return Err(Exit::Busy.because(format_args!(
                    "{SYSTEM_CRYPTTAB} lists the same device as {}; remove one",
                    other.name
                )));
            }
        }
        let arguments = line.open_arguments().map_err(|problem| Exit::Invalid.because(problem))?;
        match parse(
            ["ublk-crypt", "open", "--foreground"]
                .map(Into::into)
                .into_iter()
                .chain(arguments)
                .collect(),
        )? {
            Some(Command::Open(arguments)) => Ok(arguments),
            _ => unreachable!("the command is `open`, and no option asks for help"),
        }
    };
    check().context(format_args!("{}: line {}", crypttab.display(), line.number))
}

/// A credential's name cannot hold a colon.
fn credential(name: &Name) -> String {
    format!("ublk-crypt.{}", name.replace(':', "_"))
}

pub fn attach(name: &Name, crypttab: &Path) -> Result<()> {
    let lines = read(crypttab)?;
    let line = lines.iter().flatten().find(|line| line.name == *name);
    let line = line.ok_or_else(|| {
        Exit::WrongDevice.because(format_args!("{} does not list {name}", crypttab.display()))
    })?;
    let mut arguments = interpret(line, crypttab)?;
    let credentials = std::env::var_os("CREDENTIALS_DIRECTORY")
        .map(|folder| Path::new(&folder).join(credential(name)));
    let by_convention =
        ["/etc", "/run"].map(|top| PathBuf::from(format!("{top}/cryptsetup-keys.d/{name}.key")));
    let unlock = &mut arguments.unlock;
    unlock.key_file = unlock
        .key_file
        .take()
        .or_else(|| credentials.into_iter().chain(by_convention).find(|path| path.exists()));
    let headless = line.has("headless")
        && !line
            .value("headless")
            .is_some_and(|value| ["no", "false", "0", "off"].iter().any(|no| value == *no));
    unlock.at_boot = true;
    unlock.asking = if headless { Asking::Nobody } else { Asking::Agent };
    open::run(arguments)
}

pub fn generate(directory: &Path, crypttab: &Path) -> Result<()> {
    let mut clean = true;
    for line in read(crypttab)? {
        // A line that is refused still gets its unit, which then fails at once with the same message.
        let written = line
            .map_err(|problem| {
                Exit::Invalid.because(format_args!("{}: {problem}", crypttab.display()))
            })
            .and_then(|line| {
                let verdict = interpret(&line, crypttab);
                let awaited = line.paths().filter(|_| verdict.is_ok()).collect();
                write_units(directory, &line, awaited)
                    .context(format_args!("cannot write the unit for {}", line.name))?;
                verdict
            });
        if let Err(failure) = written {
            tell(&failure.message);
            clean = false;
        }
    }
    clean.then_some(()).ok_or_else(|| {
        Exit::Invalid.because("some volumes cannot be opened at boot; mend the lines above")
    })
}

fn write_units(directory: &Path, line: &Line, awaited: Vec<PathBuf>) -> std::io::Result<()> {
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
        credential(name),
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
