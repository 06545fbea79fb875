//! How unlocking reaches a person, or whatever stands in for one.

use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};

use nix::sys::prctl::set_pdeathsig;
use nix::sys::signal::Signal;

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

    /// Hardware counts wrong PINs, so only one that has worked may be offered to other volumes.
    fn pin_accepted(&self, _pin: &[u8]) {}

    /// Is told of each keyslot before its slow key derivation, and is dropped after the last.
    fn progress(&self) -> Box<dyn Fn(&Keyslot)> {
        Box::new(|_| {})
    }
}

/// Starts a program that prints a secret. It ends with us: one that was left asking would keep our
/// unit from starting again.
pub fn start_piped(command: &mut Command) -> io::Result<Child> {
    // SAFETY: the closure makes one system call, and neither locks nor allocates.
    unsafe { command.pre_exec(|| Ok(set_pdeathsig(Signal::SIGTERM)?)) };
    let started = command.stdin(Stdio::null()).stdout(Stdio::piped()).spawn();
    started.doing(format_args!("cannot run {}", command.get_program().display()))
}

/// What such a program prints, or `None` if it fails.
pub fn output_of(mut child: Child) -> io::Result<Option<Secret>> {
    let pipe = File::from(OwnedFd::from(child.stdout.take().expect("it was piped")));
    let output = Secret::read(pipe, KEY_FILE_LIMIT, None);
    Ok(child.wait()?.success().then_some(output?.0))
}
