//! systemd's credentials.

use std::path::Path;
use std::process::Command;

use super::error::{Error, Result};
use super::key_file::Extent;
use super::prompt::{output_of, start_piped};
use crate::secret::Secret;

/// In systemd's order.
const ENCRYPTED_STORES: [&str; 5] = [
    "/run/credentials/@encrypted",
    "/etc/credstore.encrypted",
    "/run/credstore.encrypted",
    "/usr/local/lib/credstore.encrypted",
    "/usr/lib/credstore.encrypted",
];

/// Decrypting is not left to the unit: there a credential that the TPM no longer releases would
/// fail the start before anybody is asked, and the plaintext would stay in /run while we serve.
pub fn read_credential(name: &str, extent: Extent) -> Result<Option<Secret>> {
    let mut encrypted = ENCRYPTED_STORES.iter().map(|store| Path::new(store).join(name));
    if let Some(path) = encrypted.find(|path| path.exists()) {
        let mut decrypt = Command::new("systemd-creds");
        decrypt.args(["decrypt", &format!("--name={name}")]).arg(&path).arg("-");
        let plain = output_of(start_piped(&mut decrypt)?)?.ok_or(Error::Undecryptable(path))?;
        let rest = plain.get(extent.offset as usize..).unwrap_or_default();
        let size = if extent.size == 0 { rest.len() } else { rest.len().min(extent.size as usize) };
        return Ok(Some(Secret::copy_of(&rest[..size])?));
    }
    let loaded = std::env::var_os("CREDENTIALS_DIRECTORY").map(|at| Path::new(&at).join(name));
    loaded.filter(|path| path.exists()).map(|path| extent.read_file(&path, None)).transpose()
}
