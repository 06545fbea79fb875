//! cryptsetup's unlocking options.

use std::path::{Path, PathBuf};
use std::time::Duration;

use clap::Args;

use super::console::{Asking, Console};
use super::failure::Result;
use super::file_name::file_name;
use crate::daemon::registry;
use crate::luks::{Header, VolumeKey};
use crate::unlock::{Extent, GivenKey, Policy, Tokens};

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
    #[arg(long, value_name = "FILE", value_parser = file_name())]
    pub header: Option<PathBuf>,
    /// Use the volume key in this file, and no passphrase
    #[arg(long, alias = "master-key-file", value_name = "FILE", value_parser = file_name())]
    pub volume_key_file: Option<PathBuf>,
    /// Use the volume key in the kernel keyring, such as %user:NAME
    #[arg(long, value_name = "KEY", conflicts_with = "volume_key_file")]
    pub volume_key_keyring: Option<String>,
    /// The volume key's size, needed only if the header has no keyslot
    #[arg(short = 's', long, value_name = "BITS")]
    pub key_size: Option<u32>,
    /// Try only this token
    #[arg(long, value_name = "N")]
    pub token_id: Option<u32>,
    /// Try only tokens of this type, such as systemd-tpm2
    #[arg(long, value_name = "TYPE")]
    pub token_type: Option<String>,
    /// Do not use cryptsetup's token plugins
    #[arg(long)]
    pub disable_external_tokens: bool,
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
    /// Derive the key only while no other program that was given this option does. Our own commands
    /// take turns anyway when memory is short
    #[arg(long)]
    pub serialize_memory_hard_pbkdf: bool,
    #[arg(skip)]
    pub asking: Asking,
}

impl UnlockArgs {
    /// For the open volume whose name is `subject`.
    pub fn volume_key(&self, header: &Header, subject: &str) -> Result<VolumeKey> {
        // Only token plugins need the path, so a passphrase works without it.
        let recorded = || {
            let volume = registry::get(&subject.parse().ok()?).ok()?;
            Some(volume.location().header_path().to_owned())
        };
        let path = self.header.clone().or_else(recorded).unwrap_or_default();
        self.volume_key_at(header, &path, subject)
    }

    /// `path` is where `header` was read from, and `subject` names the volume in a prompt.
    pub fn volume_key_at(&self, header: &Header, path: &Path, subject: &str) -> Result<VolumeKey> {
        Ok(self.policy().volume_key(header, path, &mut self.console(subject))?)
    }

    pub fn test(&self, header: &Header, path: &Path, subject: &str) -> Result<()> {
        Ok(self.policy().test(header, path, &mut self.console(subject))?)
    }

    fn policy(&self) -> Policy {
        let volume_key_file = |path| GivenKey::VolumeKeyFile { path, bits: self.key_size };
        let key_file = |path: PathBuf| match path == Path::new("-") {
            true => GivenKey::Input,
            false => GivenKey::File(path),
        };
        let given = [
            self.volume_key_keyring.clone().map(GivenKey::VolumeKeyInKeyring),
            self.volume_key_file.clone().map(volume_key_file),
            self.key_description.clone().map(GivenKey::Keyring),
            self.key_file.clone().map(key_file),
        ];
        let usual = Policy::default();
        Policy {
            key: given.into_iter().flatten().next(),
            extent: self.extent(),
            tokens: Tokens {
                id: self.token_id,
                kind: self.token_type.clone(),
                only: self.token_only,
                without_plugins: self.disable_external_tokens,
                ..Tokens::default()
            },
            tries: self.tries.unwrap_or(usual.tries),
            key_slot: self.key_slot,
            take_turns: self.serialize_memory_hard_pbkdf,
            luks_version: self.kind.as_ref().and_then(|kind| kind["luks".len()..].parse().ok()),
            ..usual
        }
    }

    fn console<'a>(&self, subject: &'a str) -> Console<'a> {
        Console {
            subject,
            asking: self.asking,
            is_key_file: self.key_file.as_deref() == Some(Path::new("-")),
            extent: self.extent(),
            timeout: self.timeout.filter(|&seconds| seconds > 0).map(Duration::from_secs),
        }
    }

    fn extent(&self) -> Extent {
        Extent {
            offset: self.keyfile_offset.unwrap_or(0),
            size: self.keyfile_size.unwrap_or(0),
            may_be_shorter: false,
        }
    }
}
