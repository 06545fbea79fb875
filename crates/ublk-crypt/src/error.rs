//! What the errors of all modules share. Each module has an error type of its own.

use std::{fmt, io};

use serde::{Deserialize, Serialize};

/// What a caller can do about an error. An interface turns this into its exit code or status.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Category {
    Denied,
    NoMemory,
    #[serde(rename = "WrongDevice")]
    NotFound,
    Busy,
    /// This kernel cannot do it.
    Unsupported,
    /// Bad input, and whatever fits no other category.
    #[serde(other)]
    Invalid,
}

pub trait Categorized: std::error::Error {
    fn category(&self) -> Category;
}

impl Categorized for io::Error {
    fn category(&self) -> Category {
        match self.kind() {
            io::ErrorKind::PermissionDenied => Category::Denied,
            io::ErrorKind::OutOfMemory => Category::NoMemory,
            io::ErrorKind::ResourceBusy => Category::Busy,
            _ => Category::Invalid,
        }
    }
}

impl Categorized for nix::Error {
    fn category(&self) -> Category {
        io::Error::from(*self).category()
    }
}

pub trait IoContext<T> {
    /// Says what was being done, and keeps the kind of error.
    fn doing(self, what: impl fmt::Display) -> io::Result<T>;
}

impl<T, E: Into<io::Error>> IoContext<T> for Result<T, E> {
    fn doing(self, what: impl fmt::Display) -> io::Result<T> {
        self.map_err(|error| {
            let error = error.into();
            io::Error::new(error.kind(), format!("{what}: {error}"))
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
