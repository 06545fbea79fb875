//! From the program's arguments to a command.

use std::ffi::OsString;
use std::path::Path;

use clap::{CommandFactory, Parser};

use super::args::{Command, Program};
use super::cryptsetup;
use super::failure::{Exit, Result};
use super::output::print;

/// Where the action stands. cryptsetup takes options before it too.
fn find_action(arguments: &[OsString]) -> Option<usize> {
    if !arguments.get(1)?.as_encoded_bytes().starts_with(b"-") {
        return Some(1);
    }
    let program = Program::command();
    let open = program.find_subcommand("open").expect("it is defined");
    let takes_value = |word: &str| {
        let is_spelled = |option: &clap::Arg| match word.strip_prefix("--") {
            Some(long) => option.get_long() == Some(long),
            // Short options may stand together, as in `-qd`.
            None => option.get_short().is_some_and(|short| {
                word.starts_with('-') && word.len() <= 3 && word.ends_with(short)
            }),
        };
        let mut options = open.get_arguments().filter(|option| option.get_action().takes_values());
        options.any(is_spelled) || cryptsetup::FREE_TEXT_OPTIONS.contains(&word)
    };
    let is_action = |pair: &[OsString]| {
        !takes_value(&pair[0].to_string_lossy())
            && (program.find_subcommand(&pair[1]).is_some() || cryptsetup::has_action(&pair[1]))
    };
    Some(arguments.windows(2).position(is_action)? + 1)
}

/// The program's arguments, with the action first.
pub fn arguments() -> Vec<OsString> {
    let mut arguments: Vec<_> = std::env::args_os().collect();
    if arguments.first().is_some_and(|program| Path::new(program).ends_with("ublk-crypt-generator"))
    {
        arguments.insert(1, "generator".into());
    }
    if let Some(action) = find_action(&arguments) {
        arguments[1..=action].rotate_right(1);
    }
    arguments
}

/// `None` if help was asked for.
pub fn parse(arguments: Vec<OsString>) -> Result<Option<Command>> {
    match Program::try_parse_from(arguments) {
        Ok(program) => Ok(Some(program.command)),
        Err(help) if !help.use_stderr() => print(help.render()).map(|()| None),
        Err(error) if error.kind() == clap::error::ErrorKind::MissingSubcommand => {
            Err(Exit::Invalid.because("name a command; `ublk-crypt --help` lists them"))
        }
        Err(error) => {
            Err(Exit::Invalid.because(format_args!("{}; see `ublk-crypt --help`", cause(&error))))
        }
    }
}

/// clap's message, as one line.
pub fn cause(error: &clap::Error) -> String {
    let text = error.to_string();
    let cause = text.trim_start_matches("error: ").split("\n\n").next().unwrap_or_default();
    cause.split_whitespace().collect::<Vec<_>>().join(" ")
}
