//! Running other programs.

use std::process::{Command, Output, Stdio};

use super::error::{Error, Result};
use super::key::Key;
use crate::error::IoContext;

/// `key` is the program's standard input.
pub(super) fn output(command: &mut Command, key: Option<&Key>) -> Result<Output> {
    let input = key.map(Key::pipe).transpose()?.map_or_else(Stdio::null, Stdio::from);
    let output = command.stdin(input).output();
    Ok(output.doing(format_args!("cannot run {}", command.get_program().display()))?)
}

/// On failure the program's own words are the error.
pub(super) fn run(command: &mut Command, key: Option<&Key>) -> Result<()> {
    let output = output(command, key)?;
    match output.status.success() {
        true => Ok(()),
        false => Err(Error::Program {
            program: command.get_program().display().to_string(),
            said: last_words(&output),
        }),
    }
}

/// Why it failed, on one line.
pub(super) fn last_words(output: &Output) -> String {
    let said = String::from_utf8_lossy(&output.stderr);
    match said.split_whitespace().collect::<Vec<_>>().join(" ") {
        said if said.is_empty() => output.status.to_string(),
        said => said,
    }
}
