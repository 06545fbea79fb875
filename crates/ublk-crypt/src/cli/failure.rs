//! What a user is told when a command fails: one line, and one of cryptsetup's exit codes.

use std::fmt;

use crate::error::{Categorized, Category, printable};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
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

#[derive(Clone, Debug, thiserror::Error)]
#[error("{}", printable(message))]
pub struct Failure {
    pub exit: Exit,
    pub message: String,
}

pub type Result<T, E = Failure> = std::result::Result<T, E>;

impl<E: Categorized> From<E> for Failure {
    fn from(error: E) -> Self {
        let exit = match error.category() {
            Category::Invalid | Category::Unsupported => Exit::Invalid,
            Category::Denied => Exit::Denied,
            Category::NoMemory => Exit::NoMemory,
            Category::NotFound => Exit::WrongDevice,
            Category::Busy => Exit::Busy,
        };
        exit.because(error)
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
