//! Trying passphrases on keyslots.

use std::fs::{DirBuilder, File};
use std::io;
use std::os::unix::fs::DirBuilderExt;

use super::error::{Error, Result};
use super::prompt::Prompt;
use super::reservation::Reservation;
use crate::luks::{self, Keyslot, VolumeKey};
use crate::volume::LOCK_DIRECTORY;

pub(super) struct Keyslots<'a> {
    /// In the order to try them.
    pub slots: Vec<&'a Keyslot>,
    /// Also with cryptsetup, and however much memory there is.
    pub take_turns: bool,
}

impl Keyslots<'_> {
    pub fn open(&self, passphrase: &[u8], prompt: &dyn Prompt) -> Result<VolumeKey> {
        // Not every user can take these locks, and going without them risks no data.
        let _turn = self.take_turns.then(wait_for_turn);
        let recipes = self.slots.iter().flat_map(|slot| &slot.recipe);
        let memory = recipes.map(|recipe| recipe.kdf.memory()).max().filter(|&bytes| bytes > 0);
        let _reservation = memory.map(Reservation::wait_for);
        luks::unlock(&self.slots, passphrase, prompt.progress()).map_err(|source| match source {
            luks::Error::WrongPassphrase { .. } => {
                Error::WrongPassphrase { source, hint: hint(passphrase) }
            }
            other => other.into(),
        })
    }
}

/// Volumes open together at boot, and each keyslot may need most of the memory. This is the lock
/// that systemd-cryptsetup takes for the same reason.
fn wait_for_turn() -> io::Result<File> {
    DirBuilder::new().recursive(true).mode(0o700).create(LOCK_DIRECTORY)?;
    let lock = File::create(format!("{LOCK_DIRECTORY}/LN_memory-hard-access"))?;
    lock.lock()?;
    Ok(lock)
}

fn hint(passphrase: &[u8]) -> &'static str {
    match passphrase {
        [0xef, 0xbb, 0xbf, ..] | [0xff, 0xfe, ..] => {
            "it starts with a byte order mark, which counts as part of it"
        }
        [.., b'\r', b'\n'] | [.., b'\r'] => {
            "it ends with a Windows newline, which counts as part of it"
        }
        [.., b'\n'] => {
            "the key file ends with a newline, which counts as part of it (`printf %s` writes none)"
        }
        _ => "check it and try again",
    }
}
