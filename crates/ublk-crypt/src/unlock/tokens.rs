//! LUKS2 tokens, which say where a keyslot's passphrase can be had.
//!
//! As in cryptsetup, those of preferred keyslots come first, and all are tried without a PIN before
//! any is tried with one.

use std::cell::OnceCell;
use std::path::Path;
use std::time::{Duration, Instant};

use nix::errno::Errno;

use super::keyslots::Keyslots;
use super::plugins::{Plugins, TPM2, Tpm2Paths};
use super::prompt::{Answer, Prompt, Question};
use super::tpm;
use crate::luks::{Header, Priority, Token, VolumeKey};
use crate::secret::keyring;

/// Types that only describe a keyslot, or that a password agent serves.
const WITHOUT_PLUGIN: [&str; 3] = ["luks2-keyring", "systemd-recovery", "clevis"];
const HARDWARE_POLL: Duration = Duration::from_secs(1);

/// Which tokens to try, and how.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Tokens {
    pub id: Option<u32>,
    pub kind: Option<String>,
    /// Nothing else is tried if they fail.
    pub only: bool,
    pub without_plugins: bool,
    /// The types whose hardware may still appear, and for how long.
    pub awaited: Vec<&'static str>,
    pub timeout: Duration,
    pub tpm2: Tpm2Paths,
}

impl Tokens {
    pub(super) fn are_asked_for(&self) -> bool {
        self.only || self.id.is_some() || self.kind.is_some()
    }

    fn include(&self, token: &Token) -> bool {
        let has_plugin = !self.without_plugins && !WITHOUT_PLUGIN.contains(&&*token.kind);
        (has_plugin || token.key_description.is_some())
            && self.id.is_none_or(|id| id == token.id)
            && self.kind.as_ref().is_none_or(|kind| *kind == token.kind)
    }
}

/// Why a token gave no key.
enum Miss {
    NeedsPin,
    NoHardware,
    Failed(String),
    /// Nothing that is worth a warning.
    Skipped,
}

pub(super) struct TokenSearch<'a> {
    pub tokens: &'a Tokens,
    pub header: &'a Header,
    pub header_path: &'a Path,
    pub keyslots: &'a Keyslots<'a>,
    pub key_slot: Option<u32>,
    /// Zero if no PIN may be asked for.
    pub pin_tries: u32,
    pub plugins: OnceCell<std::io::Result<Plugins>>,
}

impl<'a> TokenSearch<'a> {
    pub fn run(&self, prompt: &mut dyn Prompt) -> Option<VolumeKey> {
        let (start, mut pending) = (Instant::now(), self.in_order());
        let mut is_waiting = false;
        loop {
            let mut misses = Vec::new();
            for token in pending.drain(..) {
                match self.open(token, None, prompt) {
                    Ok(key) => return Some(key),
                    Err(miss) => misses.push((token, miss)),
                }
            }
            for (token, miss) in &mut misses {
                if matches!(miss, Miss::NeedsPin) {
                    match self.open_with_pin(token, prompt) {
                        Ok(key) => return Some(key),
                        Err(later) => *miss = later,
                    }
                }
            }
            for (token, miss) in misses {
                let may_appear = self.tokens.awaited.contains(&&*token.kind)
                    && start.elapsed() < self.tokens.timeout;
                let problem = match &miss {
                    Miss::NoHardware if may_appear => {
                        pending.push(token);
                        (!is_waiting).then_some("waiting for its hardware")
                    }
                    Miss::NoHardware => Some("its hardware is absent"),
                    Miss::NeedsPin => Some("it needs a PIN, and has accepted none"),
                    Miss::Failed(why) => Some(why.as_str()),
                    Miss::Skipped => None,
                };
                if let Some(problem) = problem {
                    prompt.warn(&format!("token {} ({}): {problem}", token.id, token.kind));
                }
            }
            if pending.is_empty() {
                return None;
            }
            is_waiting = true;
            std::thread::sleep(HARDWARE_POLL);
        }
    }

    fn in_order(&self) -> Vec<&'a Token> {
        let mut tokens: Vec<_> = self.header.tokens.iter().collect();
        tokens.retain(|token| self.tokens.include(token) && !self.slots_of(token).slots.is_empty());
        tokens.sort_by_key(|token| {
            self.slots_of(token).slots.iter().all(|slot| slot.priority != Priority::Prefer)
        });
        tokens
    }

    fn slots_of(&self, token: &Token) -> Keyslots<'a> {
        let mut slots = self.keyslots.slots.clone();
        slots.retain(|slot| token.keyslots.contains(&slot.id));
        Keyslots { slots, ..*self.keyslots }
    }

    fn open(
        &self,
        token: &Token,
        pin: Option<&[u8]>,
        prompt: &dyn Prompt,
    ) -> Result<VolumeKey, Miss> {
        if let Some(description) = &token.key_description {
            let passphrase = keyring::read(description).map_err(|_| Miss::Skipped)?;
            return self.slots_of(token).open(&passphrase, prompt).map_err(|_| Miss::Skipped);
        }
        let failed = |error: &dyn std::fmt::Display| Miss::Failed(error.to_string());
        let plugins = self.plugins.get_or_init(|| Plugins::load(self.header, self.header_path));
        let plugins = plugins.as_ref().map_err(|error| failed(error))?;
        let outcome = plugins.volume_key(token, self.key_slot, pin, &self.tokens.tpm2);
        let is_tpm = token.kind == TPM2;
        match outcome.map_err(|error| failed(&error))? {
            Ok(key) => self.header.check_volume_key(key).map_err(|error| failed(&error)),
            Err(Errno::EAGAIN) => Err(Miss::NoHardware),
            // The plugin gives these codes for a lockout and for a wrong PIN alike.
            Err(Errno::ENOANO | Errno::ENOTRECOVERABLE | Errno::EILSEQ | Errno::ENOLCK)
                if is_tpm && tpm::is_locked_out(&self.tokens.tpm2) =>
            {
                Err(failed(&"the TPM is locked out after too many wrong PINs"))
            }
            Err(Errno::ENOANO) => Err(Miss::NeedsPin),
            Err(Errno::ENOTRECOVERABLE | Errno::EILSEQ) if is_tpm && pin.is_some() => {
                Err(Miss::NeedsPin)
            }
            // libcryptsetup turns a plugin's EPERM and EINVAL into ENOENT.
            Err(Errno::ENOENT) if !plugins.is_installed_for(token) => {
                Err(failed(&"its plugin is not installed"))
            }
            Err(Errno::ENOENT | Errno::EREMCHG) if is_tpm => {
                Err(failed(&"the TPM's policy is not met: a PCR has changed since it was enrolled"))
            }
            Err(Errno::ENOENT) => Err(failed(&"its plugin declined")),
            Err(Errno::EPERM) => Err(failed(&"its passphrase opens no keyslot")),
            Err(errno) => Err(failed(&format_args!("its plugin failed: {}", errno.desc()))),
        }
    }

    /// Hardware counts wrong PINs, so an empty answer is never sent to it.
    fn open_with_pin(&self, token: &Token, prompt: &mut dyn Prompt) -> Result<VolumeKey, Miss> {
        let mut tries = self.pin_tries;
        while tries > 0 {
            let (pins, is_stored) = match prompt.ask(Question::Pin(token)) {
                Ok(Answer::Piped(pin)) if !pin.is_empty() => {
                    return self.open(token, Some(&pin), prompt);
                }
                Ok(Answer::Typed(pins)) if pins.iter().any(|pin| !pin.is_empty()) => (pins, false),
                Ok(Answer::Stored(pins)) => (pins, true),
                _ => break,
            };
            tries -= u32::from(!is_stored);
            for pin in pins.iter().filter(|pin| !pin.is_empty()) {
                match self.open(token, Some(pin), prompt) {
                    Err(Miss::NeedsPin) => {}
                    // Other plugins report a wrong PIN as they do any other failure.
                    Err(Miss::Failed(_)) if token.kind != TPM2 => {}
                    outcome => return outcome.inspect(|_| prompt.pin_accepted(pin)),
                }
            }
        }
        Err(Miss::NeedsPin)
    }
}
