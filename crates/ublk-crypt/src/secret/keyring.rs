//! Keys of type `user` in the kernel keyring.

use std::io;

use linux_keyutils::{Key, KeyRing, KeyRingIdentifier};

use super::memory::Secret;

/// The kernel's limit for the type.
const LARGEST: usize = 32767;

/// Searches the session's keyrings, and then the user's, which a session need not link to.
pub fn find(description: &str) -> io::Result<Key> {
    let session = KeyRing::from_special_id(KeyRingIdentifier::Session, false);
    let search_users = |_| {
        // By default only a key's possessor may read it, and this link makes us one.
        let ours = KeyRing::from_special_id(KeyRingIdentifier::Process, true)?;
        ours.link_keyring_id(KeyRingIdentifier::User)?;
        ours.search(description)
    };
    session
        .and_then(|ring| ring.search(description))
        .or_else(search_users)
        .map_err(io::Error::other)
}

/// Adds to a list of answers that zero bytes separate, as systemd keeps them in the user's keyring.
pub fn remember(description: &str, answer: &[u8], seconds: usize) -> io::Result<()> {
    let known = read(description).or_else(|_| Secret::zeroed(0))?;
    if known.split(|&byte| byte == 0).any(|it| it == answer) {
        return Ok(());
    }
    let start = known.len() + usize::from(!known.is_empty());
    let mut list = Secret::zeroed(start + answer.len())?;
    list[..known.len()].copy_from_slice(&known);
    list[start..].copy_from_slice(answer);
    let users = KeyRing::from_special_id(KeyRingIdentifier::User, true);
    let added = users.and_then(|ring| ring.add_key(description, &*list)?.set_timeout(seconds));
    added.map_err(io::Error::other)
}

pub fn read(description: &str) -> io::Result<Secret> {
    let mut secret = Secret::zeroed(LARGEST)?;
    let key = find(description)?;
    let len = key.read(&mut *secret).map_err(io::Error::other)?;
    secret.truncate(len);
    Ok(secret)
}
