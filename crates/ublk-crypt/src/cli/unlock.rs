//! From cryptsetup's unlocking options to a volume key.

use std::fs::File;
use std::io;
use std::path::PathBuf;

use clap::Args;

use super::output::tell;
use super::passphrase::{from_keyring, open_key_file, unreadable};
use super::terminal;
use crate::failure::{Exit, Result};
use crate::luks::{self, Header, Keyslot, VolumeKey};
use crate::secret::{Secret, keyring};
use crate::volume::LOCK_DIRECTORY;

#[derive(Args, Clone, Default)]
#[command(next_help_heading = "Unlocking")]
pub struct UnlockArgs {
    /// Take every byte of this file as the passphrase; - is standard input
    #[arg(short = 'd', long, value_name = "FILE")]
    pub key_file: Option<PathBuf>,
    /// Skip this many bytes of the key file
    #[arg(long, value_name = "BYTES")]
    pub keyfile_offset: Option<u64>,
    /// Read exactly this many bytes of the key file
    #[arg(short = 'l', long, value_name = "BYTES")]
    pub keyfile_size: Option<u32>,
    /// Take the passphrase from this key of the kernel keyring
    #[arg(long, value_name = "NAME", conflicts_with = "key_file")]
    pub key_description: Option<String>,
    /// Try only this keyslot
    #[arg(short = 'S', long, value_name = "N")]
    pub key_slot: Option<u32>,
    /// Read the LUKS header from this file or device
    #[arg(long, value_name = "FILE")]
    pub header: Option<PathBuf>,
    /// Use the volume key in this file, and no passphrase
    #[arg(long, alias = "master-key-file", value_name = "FILE")]
    pub volume_key_file: Option<PathBuf>,
    /// Use the volume key in the kernel keyring, such as %user:NAME
    #[arg(long, value_name = "KEY", conflicts_with = "volume_key_file")]
    pub volume_key_keyring: Option<String>,
    /// The volume key's size, needed only if the header has no keyslot
    #[arg(short = 's', long, value_name = "BITS")]
    pub key_size: Option<u32>,
    /// Try only this luks2-keyring token
    #[arg(long, value_name = "N")]
    pub token_id: Option<u32>,
    /// Do not ask for a passphrase if no token works
    #[arg(long)]
    pub token_only: bool,
    /// Attempts at a terminal [default: 3]
    #[arg(short = 'T', long, value_name = "N")]
    pub tries: Option<u32>,
    /// Give up on the prompt after this long
    #[arg(short = 't', long, value_name = "SECONDS")]
    pub timeout: Option<u64>,
    /// Refuse any other kind of volume
    #[arg(short = 'M', long = "type", value_name = "TYPE", value_parser = ["luks", "luks1", "luks2"])]
    pub kind: Option<String>,
    /// Never write to the volume
    #[arg(short = 'r', long)]
    pub readonly: bool,
    /// Pass discards down, which shows anyone with the disk which blocks are free
    #[arg(long)]
    pub allow_discards: bool,
    /// Ask for no confirmation
    #[arg(short = 'q', long)]
    pub batch_mode: bool,
    /// dm-crypt's options that have nothing to change here.
    #[arg(long = "perf-same_cpu_crypt", hide = true, action = clap::ArgAction::Count, aliases = [
        "perf-submit_from_crypt_cpus", "perf-no_read_workqueue", "perf-no_write_workqueue",
        "perf-high_priority", "disable-keyring", "disable-external-tokens", "verbose", "debug", "disable-locks", "verify-passphrase", "serialize-memory-hard-pbkdf",
    ], short = 'v', short_alias = 'y')]
    pub ignored: u8,
    #[arg(skip)]
    pub asking: Asking,
    #[arg(skip)]
    pub at_boot: bool,
}

/// Where a passphrase comes from when no option gives one.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum Asking {
    #[default]
    Stdin,
    /// Standard input carries data.
    Terminal,
    /// systemd's password agents.
    Agent,
    Nobody,
}

impl UnlockArgs {
    /// `subject` names the volume in a prompt.
    pub fn volume_key(&self, header: &Header, subject: &str) -> Result<VolumeKey> {
        self.check(header)?;
        if let Some(key) = self.given_volume_key(header)? {
            return Ok(header.check_volume_key(key)?);
        }
        let slots = header.candidates(self.key_slot)?;
        match self.try_tokens(header, &slots) {
            Some(key) => Ok(key),
            None if self.token_only => Err(Exit::Invalid
                .because("no luks2-keyring token opens the volume; is its key in the keyring?")),
            None => self.try_passphrases(&slots, subject).or_else(|failure| {
                if self.asking != Asking::Agent
                    || self.key_file.is_none()
                    || failure.exit == Exit::NoMemory
                {
                    return Err(failure);
                }
                // A lost key file should not keep the machine from booting.
                tell(&failure.message);
                Self { key_file: None, ..self.clone() }.try_passphrases(&slots, subject)
            }),
        }
    }

    /// As with cryptsetup, this alone accepts an unbound keyslot, and only if it is named.
    pub fn test(&self, header: &Header, subject: &str) -> Result<()> {
        match header.keyslots.iter().find(|slot| Some(slot.id) == self.key_slot && !slot.bound) {
            Some(unbound) => {
                self.check(header).and_then(|()| self.try_passphrases(&[unbound], subject))
            }
            None => self.volume_key(header, subject),
        }
        .map(drop)
    }

    fn check(&self, header: &Header) -> Result<()> {
        header.check_supported()?;
        if self
            .kind
            .as_ref()
            .is_some_and(|kind| kind != "luks" && *kind != format!("luks{}", header.version))
        {
            return Err(Exit::Invalid
                .because(format_args!("this is a LUKS{} volume; change --type", header.version)));
        }
        header.warning.as_deref().map(tell);
        Ok(())
    }

    fn given_volume_key(&self, header: &Header) -> Result<Option<Secret>> {
        if let Some(description) = &self.volume_key_keyring {
            return from_keyring(description).map(Some);
        }
        let Some(path) = &self.volume_key_file else { return Ok(None) };
        let size = header.key_size().or(self.key_size.map(|bits| bits / 8));
        let (key, _) =
            Secret::read(open_key_file(path)?, size.unwrap_or(64).min(64) as usize, None)
                .map_err(unreadable(path))?;
        match size {
            Some(size) if key.len() != size as usize => Err(Exit::Invalid.because(format_args!(
                "{} is shorter than the volume key's {size} bytes",
                path.display()
            ))),
            _ => Ok(Some(key)),
        }
    }

    fn try_tokens(&self, header: &Header, slots: &[&Keyslot]) -> Option<VolumeKey> {
        // A key that the user names goes before any token.
        let named = self.key_file.is_some() || self.key_description.is_some();
        let wanted = |id| self.token_id.map_or(!named || self.token_only, |only| only == id);
        header.tokens.iter().filter(|token| wanted(token.id)).find_map(|token| {
            let passphrase = keyring::read(token.key_description.as_ref()?).ok()?;
            let its_slots: Vec<_> =
                slots.iter().copied().filter(|slot| token.keyslots.contains(&slot.id)).collect();
            self.unlock(&its_slots, &passphrase).ok()
        })
    }

    fn try_passphrases(&self, slots: &[&Keyslot], subject: &str) -> Result<VolumeKey> {
        let most = self.tries.unwrap_or(3);
        let mut tries = 0;
        loop {
            let (passphrase, typed) = self.passphrase(subject, tries == 0)?;
            tries += 1;
            match self.unlock(slots, &passphrase) {
                Err(error @ luks::Error::WrongPassphrase { .. }) if typed && tries < most => {
                    tell(&error.to_string())
                }
                Err(error @ luks::Error::WrongPassphrase { .. }) => {
                    return Err(
                        Exit::Denied.because(format_args!("{error}; {}", hint(&passphrase)))
                    );
                }
                other => return Ok(other?),
            }
        }
    }

    fn unlock(&self, slots: &[&Keyslot], passphrase: &[u8]) -> Result<VolumeKey, luks::Error> {
        let _turn = self.at_boot.then(wait_for_turn).transpose()?;
        let spinner = terminal::spinner();
        luks::unlock(slots, passphrase, |slot| {
            spinner.set_message(format!("Trying keyslot {}", slot.id))
        })
    }
}

/// Volumes open together at boot, and each keyslot may need most of the memory. This is the lock
/// that systemd-cryptsetup takes for the same reason.
fn wait_for_turn() -> io::Result<File> {
    std::os::unix::fs::DirBuilderExt::mode(std::fs::DirBuilder::new().recursive(true), 0o700)
        .create(LOCK_DIRECTORY)?;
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
