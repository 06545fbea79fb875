//! Reading a passphrase by cryptsetup's rules, from wherever the options say.

use std::fs::File;
use std::io::{self, IsTerminal, Read, Seek, SeekFrom};
use std::os::fd::OwnedFd;
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Duration;

use super::terminal;
use super::unlock::{Asking, UnlockArgs};
use crate::failure::{Context, Exit, Failure, Result};
use crate::luks::KEY_FILE_LIMIT;
use crate::secret::{Secret, keyring};

impl UnlockArgs {
    /// Also tells whether a person typed it, and so may try again.
    pub(super) fn passphrase(&self, subject: &str, first_try: bool) -> Result<(Secret, bool)> {
        if let Some(description) = &self.key_description {
            return Ok((from_keyring(description)?, false));
        }
        let prompt = format!("Enter passphrase for {subject}: ");
        let no_source = || {
            Exit::Invalid.because("there is nobody to ask for a passphrase; use --key-file FILE")
        };
        let input =
            match (self.key_file.as_deref().filter(|path| *path != Path::new("-")), self.asking) {
                (Some(path), _) => {
                    return Ok((self.read_key(open_key_file(path)?, path, None)?, false));
                }
                (None, Asking::Stdin) => terminal::raw_stdin()?,
                (None, Asking::Terminal) if self.key_file.is_none() => {
                    terminal::controlling_terminal().map_err(|_| no_source())?
                }
                (None, Asking::Agent) => {
                    return Ok((self.ask_agent(&prompt, subject, first_try)?, true));
                }
                (None, _) => return Err(no_source()),
            };
        if !input.is_terminal() {
            let terminator = self.key_file.is_none().then_some(b'\n');
            return Ok((self.read_key(input, "standard input".as_ref(), terminator)?, false));
        }
        if self.keyfile_offset.is_some_and(|offset| offset > 0) {
            return Err(Exit::Invalid.because("--keyfile-offset cannot be used with a terminal"));
        }
        let limit = self.timeout.filter(|&seconds| seconds > 0).map(Duration::from_secs);
        Ok((terminal::ask_secret(&input, &prompt, limit)?, true))
    }

    fn read_key(&self, mut source: File, path: &Path, terminator: Option<u8>) -> Result<Secret> {
        let invalid = |problem: &str| {
            Err(Exit::Invalid.because(format_args!("{} {problem}", path.display())))
        };
        let regular = source
            .metadata()
            .ok()
            .filter(|found| found.is_file() && path != Path::new("standard input"));
        let offset = self.keyfile_offset.unwrap_or(0);
        let skipped = match source.seek(SeekFrom::Current(offset.try_into().unwrap_or(i64::MAX))) {
            Ok(_) => regular.as_ref().map_or(offset, |found| found.len().min(offset)),
            Err(_) => discard(&mut source, offset).map_err(unreadable(path))?,
        };
        if skipped < offset {
            return invalid("is shorter than --keyfile-offset");
        }
        let exact = self.keyfile_size.filter(|&size| size > 0).map(|size| size as usize);
        let (key, terminated) =
            Secret::read(source, exact.unwrap_or(KEY_FILE_LIMIT + 1), terminator)
                .map_err(unreadable(path))?;
        match exact {
            Some(size) if key.len() < size => invalid("is shorter than --keyfile-size"),
            None if key.len() > KEY_FILE_LIMIT => {
                invalid("is over the limit of 8 MiB; use --keyfile-size")
            }
            None if key.is_empty() && !terminated && regular.is_none() => {
                invalid("gave no passphrase")
            }
            _ => Ok(key),
        }
    }

    fn ask_agent(&self, prompt: &str, subject: &str, first_try: bool) -> Result<Secret> {
        let mut agent = Command::new("systemd-ask-password")
            .args(["-n", "--no-tty", "--icon=drive-harddisk"])
            // It would give the same answer every time.
            .args(first_try.then_some("--credential=cryptsetup.passphrase"))
            .args([
                format!("--id=ublk-crypt:{subject}"),
                format!("--timeout={}", self.timeout.unwrap_or(0)),
            ])
            .arg(prompt.trim_end())
            .stdout(Stdio::piped())
            .spawn()
            .context("cannot run systemd-ask-password")?;
        let answer = File::from(OwnedFd::from(agent.stdout.take().expect("it was piped")));
        let (passphrase, _) = Secret::read(answer, KEY_FILE_LIMIT, None)?;
        match agent.wait()?.success() {
            true => Ok(passphrase),
            false => Err(Exit::Invalid.because("no passphrase was entered")),
        }
    }
}

/// What is skipped may be another volume's key, so it passes through secret memory too.
fn discard(source: &mut File, count: u64) -> io::Result<u64> {
    let mut scratch = Secret::zeroed(4096)?;
    let mut rest = source.take(count);
    while rest.read(&mut scratch)? > 0 {}
    Ok(count - rest.limit())
}

pub(super) fn unreadable(path: &Path) -> impl Fn(io::Error) -> Failure {
    move |error| {
        let exit =
            if error.kind() == io::ErrorKind::OutOfMemory { Exit::NoMemory } else { Exit::Invalid };
        exit.because(format_args!("cannot read the key from {}: {error}", path.display()))
    }
}

pub(super) fn open_key_file(path: &Path) -> Result<File> {
    File::open(path).map_err(unreadable(path))
}

pub(super) fn from_keyring(description: &str) -> Result<Secret> {
    let name = description
        .strip_prefix("%user:")
        .or(description.strip_prefix("%:"))
        .unwrap_or(description);
    keyring::read(name).map_err(|error| {
        Exit::Invalid.because(format_args!(
            "cannot read the key {name} from the kernel keyring ({error}); it must be of type user"
        ))
    })
}
