//! The order in which the sources of a key are tried.
//!
//! A key that the user gives comes first. Without one: at boot the keys that are found by the
//! volume's name, then tokens. The prompt is last. A given key that fails ends a command, but not a
//! boot, where the prompt follows.

use std::cell::OnceCell;
use std::fs::File;
use std::path::{Path, PathBuf};

use super::credential::read_credential;
use super::error::{Error, Result};
use super::key_file::{self, Extent};
use super::keyslots::Keyslots;
use super::prompt::{Answer, Prompt, Question};
use super::tokens::{TokenSearch, Tokens};
use crate::error::{Categorized, Category};
use crate::luks::{Header, VolumeKey};
use crate::secret::{Secret, keyring};

const KEY_FOLDERS: [&str; 2] = ["/etc/cryptsetup-keys.d", "/run/cryptsetup-keys.d"];

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum GivenKey {
    File(PathBuf),
    /// The prompt has it, as standard input.
    Input,
    Keyring(String),
    /// `bits` is needed only if the header has no keyslot to tell.
    VolumeKeyFile {
        path: PathBuf,
        bits: Option<u32>,
    },
    VolumeKeyInKeyring(String),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Policy {
    pub key: Option<GivenKey>,
    pub extent: Extent,
    pub erase_key_file: bool,
    pub tokens: Tokens,
    pub try_empty_passphrase: bool,
    /// At the prompt.
    pub tries: u32,
    pub key_slot: Option<u32>,
    pub luks_version: Option<u16>,
    /// Derive keys only one at a time, also with cryptsetup.
    pub take_turns: bool,
    /// The volume's name, if it is being opened at boot.
    pub at_boot: Option<String>,
}

impl Default for Policy {
    fn default() -> Self {
        Self {
            key: None,
            extent: Extent::default(),
            erase_key_file: false,
            tokens: Tokens::default(),
            try_empty_passphrase: false,
            tries: 3,
            key_slot: None,
            luks_version: None,
            take_turns: false,
            at_boot: None,
        }
    }
}

impl Policy {
    /// The credential that holds a volume's key. Its name cannot hold a colon.
    pub fn credential(volume: &str) -> String {
        format!("ublk-crypt.{}", volume.replace(':', "_"))
    }

    /// `path` is where `header` was read from.
    pub fn volume_key(
        &self,
        header: &Header,
        path: &Path,
        prompt: &mut dyn Prompt,
    ) -> Result<VolumeKey> {
        self.check(header, prompt)?;
        if let Some(key) = self.given_volume_key(header)? {
            return Ok(header.check_volume_key(key)?);
        }
        let take_turns = self.take_turns;
        let keyslots = header.candidates(self.key_slot).map(|slots| Keyslots { slots, take_turns });
        if let Ok(keyslots) = &keyslots
            && let Some(key) = self.try_found_keys(keyslots, prompt)?
        {
            return Ok(key);
        }
        if let Some(key) = self.try_tokens(header, path, prompt) {
            return Ok(key);
        }
        let keyslots = keyslots?;
        if self.tokens.only {
            return Err(Error::NoToken);
        }
        self.try_passphrases(&keyslots, prompt)
    }

    /// As with cryptsetup, this alone accepts an unbound keyslot, and only if it is named.
    pub fn test(&self, header: &Header, path: &Path, prompt: &mut dyn Prompt) -> Result<()> {
        match header.keyslots.iter().find(|slot| Some(slot.id) == self.key_slot && !slot.bound) {
            Some(unbound) => {
                self.check(header, prompt)?;
                self.try_passphrases(&Keyslots { slots: vec![unbound], take_turns: false }, prompt)
            }
            None => self.volume_key(header, path, prompt),
        }
        .map(drop)
    }

    /// As with systemd, the file goes whether or not it was tried. So callers do this on every path.
    pub fn erase_key_file_if_asked(&self, warn: impl Fn(&str)) {
        if let (true, Some(GivenKey::File(path))) = (self.erase_key_file, &self.key)
            && let Err(error) = key_file::erase(path)
        {
            warn(&format!("cannot erase {}: {error}", path.display()));
        }
    }

    fn check(&self, header: &Header, prompt: &dyn Prompt) -> Result<()> {
        header.check_supported()?;
        if self.luks_version.is_some_and(|version| version != header.version) {
            return Err(Error::OtherVersion(header.version));
        }
        header.warning.iter().for_each(|warning| prompt.warn(warning));
        Ok(())
    }

    fn given_volume_key(&self, header: &Header) -> Result<Option<Secret>> {
        let (path, bits) = match &self.key {
            Some(GivenKey::VolumeKeyInKeyring(name)) => return from_keyring(name).map(Some),
            Some(GivenKey::VolumeKeyFile { path, bits }) => (path, bits),
            _ => return Ok(None),
        };
        let size = header.key_size().or(bits.map(|bits| bits / 8));
        let (key, _) = File::open(path)
            .and_then(|file| Secret::read(file, size.unwrap_or(64).min(64) as usize, None))
            .map_err(Error::unreadable(path))?;
        match size {
            Some(size) if key.len() != size as usize => {
                Err(Error::ShortVolumeKey { path: path.clone(), size })
            }
            _ => Ok(Some(key)),
        }
    }

    fn try_found_keys(
        &self,
        keyslots: &Keyslots<'_>,
        prompt: &dyn Prompt,
    ) -> Result<Option<VolumeKey>> {
        let (Some(volume), None) = (&self.at_boot, &self.key) else { return Ok(None) };
        let name = Self::credential(volume);
        let credential = read_credential(&name, self.extent).transpose().map(|key| (name, key));
        let files = KEY_FOLDERS.iter().map(|folder| format!("{folder}/{volume}.key"));
        let files = files.filter(|path| Path::new(path).exists()).map(|path| {
            let key = self.extent.read_file(path.as_ref(), Some(volume));
            (path, key)
        });
        for (origin, passphrase) in credential.into_iter().chain(files) {
            let outcome = passphrase.and_then(|passphrase| keyslots.open(&passphrase, prompt));
            if let Some(key) = or_go_on(outcome, &origin, prompt)? {
                return Ok(Some(key));
            }
        }
        Ok(None)
    }

    fn try_tokens(
        &self,
        header: &Header,
        path: &Path,
        prompt: &mut dyn Prompt,
    ) -> Option<VolumeKey> {
        let asked_for = self.tokens.are_asked_for();
        if self.key.is_some() && !asked_for {
            return None;
        }
        let slots = match (self.tokens.id, self.key_slot) {
            // Naming a token overrides priorities, as naming a keyslot does.
            (Some(_), None) => header.keyslots.iter().filter(|slot| slot.bound).collect(),
            _ => header.candidates(self.key_slot).ok()?,
        };
        // What a script pipes in is a passphrase, which hardware would count as a wrong PIN.
        let has_pin = prompt.shows_questions() || asked_for && self.key != Some(GivenKey::Input);
        let search = TokenSearch {
            tokens: &self.tokens,
            header,
            header_path: path,
            keyslots: &Keyslots { slots, take_turns: self.take_turns },
            key_slot: self.key_slot,
            pin_tries: if has_pin { self.tries.max(1) } else { 0 },
            plugins: OnceCell::new(),
        };
        search.run(prompt)
    }

    fn try_passphrases(
        &self,
        keyslots: &Keyslots<'_>,
        prompt: &mut dyn Prompt,
    ) -> Result<VolumeKey> {
        match &self.key {
            Some(GivenKey::Keyring(name)) => return keyslots.open(&from_keyring(name)?, prompt),
            Some(GivenKey::File(path)) => {
                let passphrase = self.extent.read_file(path, self.at_boot.as_deref());
                let outcome = passphrase.and_then(|passphrase| keyslots.open(&passphrase, prompt));
                self.erase_key_file_if_asked(|warning| prompt.warn(warning));
                if self.at_boot.is_none() {
                    return outcome;
                }
                if let Some(key) = or_go_on(outcome, &path.to_string_lossy(), prompt)? {
                    return Ok(key);
                }
            }
            _ => {}
        }
        if self.try_empty_passphrase
            && let Ok(key) = keyslots.open(b"", prompt)
        {
            return Ok(key);
        }
        self.ask(keyslots, prompt)
    }

    fn ask(&self, keyslots: &Keyslots<'_>, prompt: &mut dyn Prompt) -> Result<VolumeKey> {
        let mut tries = 0;
        loop {
            let (passphrases, typed) = match prompt.ask(Question::Passphrase)? {
                Answer::Piped(passphrase) => return keyslots.open(&passphrase, prompt),
                Answer::Typed(passphrases) => (passphrases, true),
                Answer::Stored(passphrases) => (passphrases, false),
            };
            let mut outcome = Err(Error::NoAnswer);
            for passphrase in passphrases {
                outcome = keyslots.open(&passphrase, prompt);
                if !matches!(outcome, Err(Error::WrongPassphrase { .. })) {
                    break;
                }
            }
            tries += u32::from(typed);
            match outcome {
                Err(Error::WrongPassphrase { .. }) if !typed => {}
                Err(Error::WrongPassphrase { source, .. }) if tries < self.tries => {
                    prompt.warn(&source.to_string())
                }
                outcome => return outcome,
            }
        }
    }
}

/// A lost key should not keep the machine from booting. No other key would find more memory.
fn or_go_on(
    outcome: Result<VolumeKey>,
    origin: &str,
    prompt: &dyn Prompt,
) -> Result<Option<VolumeKey>> {
    match outcome {
        Ok(key) => return Ok(Some(key)),
        Err(error) if error.category() == Category::NoMemory => return Err(error),
        Err(error @ Error::WrongPassphrase { .. }) => prompt.warn(&format!("{origin}: {error}")),
        Err(error) => prompt.warn(&error.to_string()),
    }
    Ok(None)
}

fn from_keyring(description: &str) -> Result<Secret> {
    let name = description
        .strip_prefix("%user:")
        .or(description.strip_prefix("%:"))
        .unwrap_or(description);
    keyring::read(name).map_err(|source| Error::Keyring { name: name.into(), source })
}
