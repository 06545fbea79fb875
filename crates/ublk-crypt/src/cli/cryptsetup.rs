//! Actions that are cryptsetup's own, so that a script can run us in its place.

use std::convert::Infallible;
use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::Read;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use nix::unistd::{AccessFlags, access};

use super::failure::{Context, Exit, Result};
use crate::daemon::THIS_PROGRAM;
use crate::sys::file::FileId;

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

/// Becomes cryptsetup. We may be installed under its name as a link, a copy or a script. Links and
/// scripts are passed over, and a copy learns from its environment to pass over itself.
pub fn run(arguments: &[OsString]) -> Result<Infallible> {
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
