//! Runs a command, and turns its outcome into an exit code.

use std::ffi::OsString;
use std::path::Path;
use std::process::ExitCode;

use clap::CommandFactory;

use super::args::{Command, Program};
use super::failure::Result;
use super::output::tell;
use super::parse::{arguments, parse};
use super::{boot, cryptsetup, inspect, open, transfer, ublksrv, volumes};
use crate::daemon::{keeper, server};

pub fn main() -> ExitCode {
    match crate::secret::protect_process().map_err(Into::into).and_then(|()| run(arguments())) {
        Ok(()) => ExitCode::SUCCESS,
        Err(failure) => {
            tell(&failure.message);
            ExitCode::from(failure.exit as u8)
        }
    }
}

fn run(arguments: Vec<OsString>) -> Result<()> {
    match &arguments[..] {
        // These lock their heap into memory, and the parser would leave 300 KiB in it.
        [_, role, _name] if role == "keeper" => return Ok(keeper::main()?),
        [_, role, _name] if role == "server" => return Ok(server::main()?),
        [_, action, ..] if cryptsetup::has_action(action) => {
            match cryptsetup::run(&arguments[1..])? {}
        }
        _ => {}
    }
    let launched = arguments.iter().any(|word| word == "--eventfd");
    // ublksrv closes our standard error.
    parse(arguments).and_then(|command| command.map_or(Ok(()), dispatch)).inspect_err(|failure| {
        if launched {
            crate::daemon::log(failure);
        }
    })
}

fn dispatch(command: Command) -> Result<()> {
    match command {
        Command::Open(arguments) => open::run(arguments),
        Command::Control(command) => command.run(),
        Command::Inspect { device, header, json } => inspect::run(&device, header.as_deref(), json),
        Command::Export { device, file, unlock } => transfer::export(&device, &file, &unlock),
        Command::Import { file, device, raw, unlock } => {
            transfer::import(&file, &device, raw, &unlock)
        }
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
