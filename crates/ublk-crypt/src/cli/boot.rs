//! `generator` and `attach`.

use std::path::Path;

use super::args::Command;
use super::open::{self, OpenArgs};
use super::output::tell;
use super::parse::parse;
use crate::boot::{Agent, Error, Line, Table, write_units};
use crate::daemon::Name;
use crate::failure::{Context, Exit, Result};
use crate::unlock::Policy;

/// The `open` command that a line stands for.
fn interpret(line: &Line, crypttab: &Path) -> Result<OpenArgs> {
    let check = || -> Result<_> {
        Table::check_not_systemds(line)?;
        let arguments = line.open_arguments().map_err(Error::BadLine)?;
        let command = ["ublk-crypt", "open", "--foreground"].map(Into::into);
        match parse(command.into_iter().chain(arguments).collect())? {
            Some(Command::Open(arguments)) => Ok(arguments),
            _ => unreachable!("the command is `open`, and no option asks for help"),
        }
    };
    check().context(format_args!("{}: line {}", crypttab.display(), line.number))
}

pub fn attach(name: &Name, crypttab: &Path) -> Result<()> {
    let table = Table::read(crypttab)?;
    let line = table.find(name)?;
    let arguments = interpret(line, crypttab)?;
    let mut agent = Agent {
        subject: arguments.device.display().to_string(),
        headless: line.has("headless")
            && !line
                .value("headless")
                .is_some_and(|value| ["no", "false", "0", "off"].iter().any(|no| value == *no)),
        timeout: arguments.unlock.timeout.map(std::time::Duration::from_secs),
        asked: false,
    };
    let keys = Policy { at_boot: Some(name.to_string()), ..arguments.unlock.policy() };
    open::run_with(arguments, &keys, &mut agent)
}

pub fn generate(directory: &Path, crypttab: &Path) -> Result<()> {
    let mut clean = true;
    for line in Table::read(crypttab)?.lines {
        // A line that is refused still gets its unit, which then fails at once with the same message.
        let written = line
            .map_err(|problem| {
                Exit::Invalid.because(format_args!("{}: {problem}", crypttab.display()))
            })
            .and_then(|line| {
                let verdict = interpret(&line, crypttab);
                let awaited = line.paths().filter(|_| verdict.is_ok()).collect();
                write_units(directory, &line, awaited)
                    .context(format_args!("cannot write the unit for {}", line.name))?;
                verdict
            });
        if let Err(failure) = written {
            tell(&failure.message);
            clean = false;
        }
    }
    clean.then_some(()).ok_or_else(|| {
        Exit::Invalid.because("some volumes cannot be opened at boot; mend the lines above")
    })
}
