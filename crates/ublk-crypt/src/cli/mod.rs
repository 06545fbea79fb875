//! Arguments, prompts, output and exit codes.

mod args;
mod boot;
mod control;
mod inspect;
mod open;
mod output;
mod passphrase;
mod stats;
mod status;
mod terminal;
mod transfer;
mod tuning;
mod ublksrv;
mod unlock;
mod volumes;

use std::ffi::OsString;
use std::path::Path;
use std::process::ExitCode;

use clap::{CommandFactory, Parser};

use crate::daemon::{keeper, server};
use crate::failure::{Exit, Result};
use args::{Command, Program};
use output::{print, tell};

pub fn main() -> ExitCode {
    match crate::secret::protect_process().map_err(Into::into).and_then(|()| run(arguments())) {
        Ok(()) => ExitCode::SUCCESS,
        Err(failure) => {
            tell(&failure.message);
            ExitCode::from(failure.exit as u8)
        }
    }
}

fn arguments() -> Vec<OsString> {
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

fn run(arguments: Vec<OsString>) -> Result<()> {
    let launched = arguments.iter().any(|word| word == "--eventfd");
    // ublksrv closes our standard error.
    parse(arguments).and_then(|command| command.map_or(Ok(()), dispatch)).inspect_err(|failure| {
        if launched {
            crate::daemon::log(failure);
        }
    })
}

/// `None` if help was asked for.
fn parse(arguments: Vec<OsString>) -> Result<Option<Command>> {
    match Program::try_parse_from(arguments) {
        Ok(program) => Ok(Some(program.command)),
        Err(help) if !help.use_stderr() => print(help.render()).map(|()| None),
        Err(error) if error.kind() == clap::error::ErrorKind::MissingSubcommand => {
            Err(Exit::Invalid.because("name a command; `ublk-crypt --help` lists them"))
        }
        Err(error) => {
            let text = error.to_string();
            let cause = text.trim_start_matches("error: ").split("\n\n").next().unwrap_or_default();
            let line = cause.split_whitespace().collect::<Vec<_>>().join(" ");
            Err(Exit::Invalid.because(format_args!("{line}; see `ublk-crypt --help`")))
        }
    }
}

fn dispatch(command: Command) -> Result<()> {
    match command {
        Command::Open(arguments) => open::run(arguments),
        Command::Control(command) => command.run(),
        Command::Inspect { device, header, json } => inspect::run(&device, header.as_deref(), json),
        Command::Export { device, file, unlock } => transfer::export(&device, &file, &unlock),
        Command::Import { file, device, unlock } => transfer::import(&file, &device, &unlock),
        Command::Add(arguments) => ublksrv::add(arguments),
        Command::Recover(arguments) => ublksrv::recover(arguments),
        Command::List { number } => ublksrv::list(number),
        Command::Del { number, force, .. } => ublksrv::delete(number, force),
        Command::VolumePlugin(arguments) => volumes::serve(arguments),
        Command::Volume(arguments) => volumes::change(arguments),
        Command::Help { command, kind } => help(command.or(kind.map(|_| "add".into()))),
        Command::Attach { name, crypttab } => boot::attach(&name, &crypttab),
        Command::Generator { directory, crypttab, .. } => boot::generate(&directory, &crypttab),
        Command::Manuals { directory } => write_manuals(&directory),
        Command::Keeper { .. } => keeper::main(),
        Command::Server { .. } => server::main(),
    }
}

fn help(command: Option<String>) -> Result<()> {
    parse(
        ["ublk-crypt".into()]
            .into_iter()
            .chain(command)
            .chain(["--help".into()])
            .map(Into::into)
            .collect(),
    )
    .map(drop)
}

fn write_manuals(directory: &Path) -> Result<()> {
    use clap_complete::Shell;
    clap_mangen::generate_to(Program::command(), directory)?;
    for shell in [Shell::Bash, Shell::Zsh, Shell::Fish] {
        clap_complete::generate_to(shell, &mut Program::command(), "ublk-crypt", directory)?;
    }
    Ok(())
}
