//! Finding a key by its name. Keys are the admin's: none is ever made up or stored here.

use std::io::{self, PipeReader, Write};
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};

use super::{Label, Volumes};
use crate::failure::{Exit, Result};
use crate::secret::keyring;

/// Where `volume grow` and `rekey` find the credentials of the running plugin.
const UNIT_CREDENTIALS: &str = "/run/credentials/ublk-crypt-plugin.service";

/// A path from which one child process can read a key, once.
pub(super) struct KeyFile {
    pub path: PathBuf,
    _pipe: Option<PipeReader>,
}

impl Volumes {
    pub(super) fn key_file(&self, key: &Label) -> Result<KeyFile> {
        let file = self.settings.key_dir.join(&**key);
        let credentials = PathBuf::from(
            std::env::var_os("CREDENTIALS_DIRECTORY").unwrap_or(UNIT_CREDENTIALS.into()),
        );
        let candidates =
            [file.clone(), credentials.join(format!("ublk-crypt.{key}")), credentials.join(&**key)];
        if let Some(path) = candidates.into_iter().find(|path| path.is_file()) {
            return match path.metadata()?.len() {
                0 => {
                    Err(Exit::Invalid.because(format_args!("the key {} is empty", path.display())))
                }
                _ => Ok(KeyFile { path, _pipe: None }),
            };
        }
        let secret = keyring::read(&format!("ublk-crypt:{key}"))
            .or_else(|_| keyring::read(key))
            .map_err(|_| missing(key, &file))?;
        // A keyring's largest key fits in a pipe.
        let (reader, mut writer) = io::pipe()?;
        writer.write_all(&secret)?;
        Ok(KeyFile {
            path: format!("/proc/{}/fd/{}", std::process::id(), reader.as_raw_fd()).into(),
            _pipe: Some(reader),
        })
    }
}

fn missing(key: &Label, file: &Path) -> crate::failure::Failure {
    Exit::Denied.because(format_args!(
        "the key {key} is not available; put it in {}, in the systemd credential ublk-crypt.{key}, \
         or in root's keyring as the user key ublk-crypt:{key}",
        file.display()
    ))
}
