//! LUKS2 tokens, which say where a keyslot's passphrase can be had.

use super::keyslots::Keyslots;
use super::prompt::Prompt;
use crate::luks::{Header, VolumeKey};
use crate::secret::keyring;

/// Which tokens to try.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Tokens {
    pub id: Option<u32>,
    /// Nothing else is tried if they fail.
    pub only: bool,
}

impl Tokens {
    pub(super) fn are_asked_for(&self) -> bool {
        self.only || self.id.is_some()
    }

    pub(super) fn open(
        &self,
        header: &Header,
        keyslots: &Keyslots<'_>,
        prompt: &mut dyn Prompt,
    ) -> Option<VolumeKey> {
        let wanted = header.tokens.iter().filter(|token| self.id.is_none_or(|id| id == token.id));
        wanted.into_iter().find_map(|token| {
            let passphrase = keyring::read(token.key_description.as_ref()?).ok()?;
            let mut slots = keyslots.slots.clone();
            slots.retain(|slot| token.keyslots.contains(&slot.id));
            Keyslots { slots, ..*keyslots }.open(&passphrase, prompt).ok()
        })
    }
}
