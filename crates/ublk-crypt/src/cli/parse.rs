//! From the program's arguments to a command.

use std::ffi::OsString;
use std::path::Path;

use clap::{CommandFactory, Parser};

use super::args::{Command, Program};
use super::output::print;
use crate::failure::{Exit, Result};

pub fn arguments() -> Vec<OsString> {
    let mut arguments: Vec<_> = std::env::args_os().collect();
    if arguments.first().is_some_and(|program| Path::new(program).ends_with("ublk-crypt-generator"))
    {
        arguments.insert(1, "generator".into());
    }
    // cryptsetup takes options before its action too.
    if arguments.get(1).is_some_and(|first| first.as_encoded_bytes().starts_with(b"-")) {
        let program = Program::command();
        let open = program.find_subcommand("open").expect("it is defined");
        let takes_value = |word: &OsString| {
            let spelled = |option: &clap::Arg| {
                [
                    option.get_long().map(|long| format!("--{long}")),
                    option.get_short().map(|short| format!("-{short}")),
                ]
            };
            let mut options =
                open.get_arguments().filter(|option| option.get_action().takes_values());
            options.any(|option| spelled(option).iter().flatten().any(|name| word == name.as_str()))
        };
        let is_action = |pair: &[OsString]| {
            !takes_value(&pair[0]) && program.find_subcommand(&pair[1]).is_some()
        };
        if let Some(action) = arguments.windows(2).position(is_action) {
            arguments[1..=action + 1].rotate_right(1);
        }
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
