//! What a user is told when a command fails: one line, and one of cryptsetup's exit codes.

use std::{fmt, io};

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Exit {
    Invalid = 1,
    Denied = 2,
    NoMemory = 3,
    WrongDevice = 4,
    Busy = 5,
}

impl Exit {
    pub fn because(self, message: impl fmt::Display) -> Failure {
        Failure { exit: self, message: message.to_string() }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize, thiserror::Error)]
#[error("{}", printable(message))]
pub struct Failure {
    pub exit: Exit,
    pub message: String,
}

pub type Result<T, E = Failure> = std::result::Result<T, E>;

impl From<io::Error> for Failure {
    fn from(error: io::Error) -> Self {
        let exit = match error.kind() {
            io::ErrorKind::PermissionDenied => Exit::Denied,
            io::ErrorKind::OutOfMemory => Exit::NoMemory,
            io::ErrorKind::ResourceBusy => Exit::Busy,
            _ => Exit::Invalid,
        };
        exit.because(error)
    }
}

impl From<nix::Error> for Failure {
    fn from(error: nix::Error) -> Self {
        io::Error::from(error).into()
    }
}

pub trait Context<T> {
    /// Says what was being done, and keeps the exit code.
    fn context(self, doing: impl fmt::Display) -> Result<T>;
}

impl<T, E: Into<Failure>> Context<T> for Result<T, E> {
    fn context(self, doing: impl fmt::Display) -> Result<T> {
        self.map_err(|error| {
            let failure = error.into();
            failure.exit.because(format_args!("{doing}: {}", failure.message))
        })
    }
}

/// Escapes whatever could move a terminal's cursor, break the line or reorder it.
pub fn printable(text: &str) -> String {
    let mut safe = String::with_capacity(text.len());
    for character in text.chars() {
        let reorders = matches!(character, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
        if character.is_control() || reorders {
            safe.extend(character.escape_default());
        } else {
            safe.push(character);
        }
    }
    safe
}
