//! How unlocking reaches a person, or whatever stands in for one.

use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;
use std::process::{Command, Stdio};

use super::error::Result;
use crate::error::IoContext;
use crate::luks::{KEY_FILE_LIMIT, Keyslot, Token};
use crate::secret::Secret;

#[derive(Clone, Copy)]
pub enum Question<'a> {
    Passphrase,
    Pin(&'a Token),
}

pub enum Answer {
    /// Typed for this or another volume. It uses up one try.
    Typed(Vec<Secret>),
    /// Found without asking anybody. It uses up no try.
    Stored(Vec<Secret>),
    /// Read from a pipe, which cannot be asked again.
    Piped(Secret),
}

pub trait Prompt {
    fn ask(&mut self, question: Question<'_>) -> Result<Answer>;

    /// Whether whoever answers can see the question. A pipe cannot.
    fn shows_questions(&self) -> bool;

    fn warn(&self, message: &str);

    /// Is told of each keyslot before its slow key derivation, and is dropped after the last.
    fn progress(&self) -> Box<dyn Fn(&Keyslot)> {
        Box::new(|_| {})
    }
}

/// The secret that a program prints, or `None` if the program fails.
pub fn output_of(command: &mut Command) -> io::Result<Option<Secret>> {
    let started = command.stdin(Stdio::null()).stdout(Stdio::piped()).spawn();
    let mut child =
        started.doing(format_args!("cannot run {}", command.get_program().display()))?;
    let pipe = File::from(OwnedFd::from(child.stdout.take().expect("it was piped")));
    let output = Secret::read(pipe, KEY_FILE_LIMIT, None);
    Ok(child.wait()?.success().then_some(output?.0))
}
