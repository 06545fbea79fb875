//! Arguments, prompts, output and exit codes.

mod args;
mod boot;
mod crypttab;
mod inspect;
mod open;
mod passphrase;
mod stats;
mod status;
mod terminal;
mod transfer;
mod ublksrv;
mod unlock;
mod volumes;

use std::ffi::OsString;
use std::io::Write;
use std::path::Path;
use std::process::ExitCode;

use clap::{CommandFactory, Parser};

use crate::daemon::{commands, keeper, server};
use crate::failure::{Exit, Result, printable};
use args::{Command, Program};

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
    let noted = |note: Option<String>| note.iter().for_each(|note| tell(note));
    match command {
        Command::Open(arguments) => open::run(arguments),
        Command::Close { name, force, .. } => commands::close(&name, force).map(noted),
        Command::Status { name, json } => status::run(name, json),
        Command::Stats(arguments) => stats::run(arguments),
        Command::Inspect { device, header, json } => inspect::run(&device, header.as_deref(), json),
        Command::Export { device, file, unlock } => transfer::export(&device, &file, &unlock),
        Command::Import { file, device, unlock } => transfer::import(&file, &device, &unlock),
        Command::Resize { name } => commands::resize(&name).map(noted),
        Command::Refresh { name, tuning } => commands::refresh(&name, tuning.into()).map(noted),
        Command::Suspend { name } => commands::suspend(&name).map(noted),
        Command::Resume { name, unlock } => {
            commands::resume(&name, unlock.header.as_deref(), |header| {
                unlock.volume_key(header, &name)
            })
            .map(noted)
        }
        Command::Add(arguments) => ublksrv::add(arguments),
        Command::Recover(arguments) => ublksrv::recover(arguments),
        Command::List { number } => ublksrv::list(number),
        Command::Del { number, force, .. } => ublksrv::delete(number, force),
        Command::VolumePlugin(arguments) => volumes::serve(arguments),
        Command::Volume(arguments) => volumes::change(arguments).map(noted),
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

/// One line on standard error.
fn tell(message: &str) {
    let _ = writeln!(std::io::stderr(), "ublk-crypt: {}", printable(message));
}

/// Unlike `print!`, this does not panic when a pipe is closed.
fn print(text: impl std::fmt::Display) -> Result<()> {
    Ok(write!(std::io::stdout(), "{text}")?)
}

fn print_json(value: &serde_json::Value) -> Result<()> {
    // JSON lets some control characters stand for themselves, and a terminal would obey them.
    let escape = |character: char| match character {
        '\u{7f}'..='\u{9f}' => format!("\\u{:04x}", character as u32),
        _ => character.to_string(),
    };
    print(format_args!("{}\n", value.to_string().chars().map(escape).collect::<String>()))
}

/// Prints an object's fields one to a line, leaving out those with no value.
fn print_fields(fields: &serde_json::Value) -> Result<()> {
    for (label, value) in fields.as_object().into_iter().flatten() {
        let items = value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice);
        for item in items.iter().filter(|item| !item.is_null() && *item != "") {
            print(format_args!("{:20}{}\n", format!("{}:", label.replace('_', " ")), plain(item)))?;
        }
    }
    Ok(())
}

fn plain(value: &serde_json::Value) -> String {
    match value {
        serde_json::Value::String(text) => printable(text),
        serde_json::Value::Bool(yes) => if *yes { "yes" } else { "no" }.into(),
        serde_json::Value::Object(fields) => {
            let present = fields.iter().filter(|(_, value)| !value.is_null());
            present
                .map(|(label, value)| format!("{} {}", label.replace('_', " "), plain(value)))
                .collect::<Vec<_>>()
                .join("; ")
        }
        other => other.to_string(),
    }
}
