//! Actions that are cryptsetup's own, so that a script can run us in its place.

use std::convert::Infallible;
use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::Read;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use nix::unistd::{AccessFlags, access};

use super::failure::{Context, Exit, Result};
use crate::daemon::{THIS_PROGRAM, VolumeInfo, registry};
use crate::sys::file::FileId;
use crate::volume::{Store, locate, network, open_disk};

/// None of them opens a volume.
const ACTIONS: &[&str] = &[
    "benchmark",
    "bitlkDump",
    "config",
    "convert",
    "erase",
    "fvault2Dump",
    "isLuks",
    "luksAddKey",
    "luksChangeKey",
    "luksConfig",
    "luksConvertKey",
    "luksDump",
    "luksErase",
    "luksFormat",
    "luksHeaderBackup",
    "luksHeaderRestore",
    "luksKillSlot",
    "luksRemoveKey",
    "luksUUID",
    "reencrypt",
    "repair",
    "tcryptDump",
    "token",
];

/// These replace the volume key or move the data. On a file, no lock of ours can stop them.
const DESTRUCTIVE: [&str; 4] = ["convert", "luksFormat", "luksHeaderRestore", "reencrypt"];

/// Options of those actions whose value could be any word, even an action's name.
pub const FREE_TEXT_OPTIONS: &[&str] = &[
    "--active-name",
    "--header-backup-file",
    "--json-file",
    "--label",
    "--new-key-description",
    "--new-keyfile",
    "--subsystem",
];

/// The second is what `dpkg-divert` calls a program that has been replaced.
const PROGRAMS: [&str; 2] = ["cryptsetup", "cryptsetup.distrib"];

/// The programs that have turned out to be copies of this one, as a search path.
const COPIES: &str = "UBLK_CRYPT_NOT_CRYPTSETUP";

pub fn has_action(word: &OsStr) -> bool {
    ACTIONS.iter().any(|action| word == *action)
}

/// Whether we were run under cryptsetup's name, by a script that will look in /dev/mapper.
pub fn is_our_name() -> bool {
    std::env::args_os().next().is_some_and(|name| Path::new(&name).ends_with(PROGRAMS[0]))
}

/// Every existing file that an argument names. Which of them is the device is cryptsetup's to know.
fn named_files(arguments: &[OsString]) -> Vec<PathBuf> {
    let is_text = |pair: &&[OsString]| FREE_TEXT_OPTIONS.iter().any(|option| pair[0] == *option);
    let words = arguments.windows(2).filter(|pair| !is_text(pair)).map(|pair| pair[1].as_bytes());
    let paths =
        words.map(|word| OsStr::from_bytes(word.strip_prefix(b"--header=").unwrap_or(word)));
    paths.map(|path| locate(path.as_ref())).filter(|path| path.exists()).collect()
}

fn check_not_served(path: &Path) -> Result<()> {
    let id = FileId::at(path);
    let uses_it = |volume: &VolumeInfo| {
        Some(volume.store()) == id
            || volume.location().header.as_deref().is_some_and(|it| FileId::at(it) == id)
    };
    let how = match registry::all().unwrap_or_default().into_iter().find(uses_it) {
        Some(volume) => format!("as {}", volume.name()),
        None if is_claimed(path) => "in ublk-crypt, QEMU or another program".into(),
        None => return Ok(()),
    };
    Err(Exit::Busy
        .because(format_args!("{} is in use: it is open {how}; close that first", path.display())))
}

/// Also by another user, or on another host.
fn is_claimed(path: &Path) -> bool {
    open_disk(path, false, false).is_ok_and(|file| Store::is_claimed(&file).unwrap_or(false))
}

/// On a network filesystem, cryptsetup's lock would wait for as long as the volume is open.
fn would_wait_for_claim(path: &Path) -> bool {
    open_disk(path, false, false).is_ok_and(|file| network::flock_meets_claim(&file))
        && is_claimed(path)
}

/// `arguments` start with the action.
pub fn run(arguments: &[OsString]) -> Result<Infallible> {
    let (files, mut arguments) = (named_files(arguments), arguments.to_vec());
    if DESTRUCTIVE.iter().any(|action| arguments[0] == *action) {
        files.iter().try_for_each(|path| check_not_served(path))?;
    }
    if files.iter().any(|path| would_wait_for_claim(path)) {
        arguments.insert(1, "--disable-locks".into());
    }
    exec(&arguments)
}

/// Becomes cryptsetup. We may be installed under its name as a link, a copy or a script. Links and
/// scripts are passed over, and a copy learns from its environment to pass over itself.
fn exec(arguments: &[OsString]) -> Result<Infallible> {
    let list = |variable| -> Vec<_> {
        std::env::var_os(variable).iter().flat_map(std::env::split_paths).collect()
    };
    let mut copies = list(COPIES);
    copies.extend(std::env::current_exe());
    let ours: Vec<_> =
        copies.iter().map(|path| &**path).chain([THIS_PROGRAM.as_ref()]).map(FileId::at).collect();
    let mut folders = list("PATH");
    folders.retain(|folder| folder.is_absolute());
    folders.extend(["/usr/sbin", "/sbin"].map(PathBuf::from));
    let mut candidates =
        PROGRAMS.iter().flat_map(|name| folders.iter().map(move |folder| folder.join(name)));
    let Some(program) =
        candidates.find(|path| is_binary(path) && !ours.contains(&FileId::at(path)))
    else {
        return Err(Exit::Invalid.because("this action needs the real cryptsetup; install it"));
    };
    let copies = std::env::join_paths(copies).map_err(|error| Exit::Invalid.because(error))?;
    let error = Command::new(&program).args(arguments).env(COPIES, copies).exec();
    Err(error).context(format_args!("cannot run {}", program.display()))
}

fn is_binary(path: &Path) -> bool {
    let mut magic = [0; 4];
    access(path, AccessFlags::X_OK).is_ok()
        && File::open(path).and_then(|mut file| file.read_exact(&mut magic)).is_ok()
        && magic == *b"\x7fELF"
}
