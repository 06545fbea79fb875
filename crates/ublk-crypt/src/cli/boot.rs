//! `generator` and `attach`.

use std::ffi::OsString;
use std::path::Path;

use clap::{Args, FromArgMatches};

use super::failure::{Context, Exit, Failure, Result};
use super::open::{self, OpenArgs};
use super::output::tell;
use super::parse::cause;
use crate::boot::{Agent, Entry, Table};
use crate::daemon::{Name, VolumeInfo, commands, registry};
use crate::luks::Header;
use crate::sys::file::FileId;

/// Without these the volume would be served in another shape. The others may need them.
const ESSENTIAL: [&str; 2] = ["vhost-user", "logical-block-size"];

/// The `open` command that an entry stands for. `warn` is told of all that is ignored.
fn open_arguments(entry: &Entry, warn: impl Fn(&str)) -> Result<OpenArgs> {
    entry.warnings.iter().for_each(|warning| warn(warning));
    let parse = |words: &[OsString]| {
        let command = OpenArgs::augment_args(clap::Command::new("open")).args_override_self(true);
        OpenArgs::from_arg_matches(&command.try_get_matches_from(words)?)
    };
    let mut words = vec!["open".into(), entry.device.clone().into(), entry.name.to_string().into()];
    let mut options: Vec<_> = entry.open_options.iter().collect();
    options.sort_by_key(|(name, _)| !ESSENTIAL.contains(&&**name));
    for (name, value) in options {
        words.push(OsString::from_iter([format!("--{name}=").as_ref(), &**value]));
        if !ESSENTIAL.contains(&&**name)
            && let Err(error) = parse(&words)
        {
            words.pop();
            if parse(&words).is_ok() {
                warn(&format!("ignoring {name}: {}", cause(&error)));
            }
        }
    }
    let mut arguments = parse(&words).map_err(|error| Exit::Invalid.because(cause(&error)))?;
    arguments.foreground = true;
    arguments.unlock.header = entry.header.as_ref().map(|header| header.path.clone());
    arguments.unlock.readonly = entry.read_only;
    arguments.unlock.allow_discards = entry.allow_discards;
    Ok(arguments)
}

/// As `open_arguments`, naming the line in all that it says.
fn interpret(crypttab: &Path, number: usize, entry: &Entry) -> Result<OpenArgs> {
    let line = format!("{}: line {number}", crypttab.display());
    open_arguments(entry, |warning| tell(&format!("{line}: {warning}"))).context(&line)
}

pub fn attach(name: &Name, crypttab: &Path) -> Result<()> {
    let table = Table::read(crypttab)?;
    let (number, entry) = table.find(name)?;
    let erase_key_file = || entry.unlock.erase_key_file_if_asked(tell);
    if let Some(keeper) =
        registry::find(name)?.filter(|it| is_as_listed(it, entry)).and_then(|it| it.keeper())
    {
        erase_key_file();
        return Ok(commands::follow(&keeper)?);
    }
    // It returns only if it fails, since this process becomes the keeper.
    open_as_listed(interpret(crypttab, number, entry)?, entry).inspect_err(|_| erase_key_file())
}

/// Whether a volume that is open under the line's name, as by hand, is the one that the line means.
fn is_as_listed(volume: &VolumeInfo, entry: &Entry) -> bool {
    let socket = volume.device_number().is_none().then(|| volume.path());
    FileId::at(&entry.device) == Some(volume.store())
        && socket.as_deref() == entry.vhost_user_socket()
}

fn open_as_listed(arguments: OpenArgs, entry: &Entry) -> Result<()> {
    let mut agent = Agent::new(&entry.name, &entry.device, entry.manners, tell);
    let mut unlock = |header: &Header, path: &Path| {
        let key = entry.unlock.volume_key(header, path, &mut agent)?;
        entry.unlock.erase_key_file_if_asked(tell);
        entry.check_volume_key(header, &key)?;
        Ok(key)
    };
    let mut passed_checks = false;
    let outcome = open::serve(arguments, |header, path| {
        passed_checks = true;
        unlock(header, path)
    });
    match outcome {
        // A CPU or an engine that this machine lacks is no reason to fail a boot.
        Err(failure) if !passed_checks && failure.exit == Exit::Invalid => {
            let untuned = OpenArgs { tuning: Default::default(), ..open_arguments(entry, |_| {})? };
            open::serve(untuned, |header, path| {
                tell(&format!("ignoring the tuning options: {}", failure.message));
                unlock(header, path)
            })
        }
        outcome => outcome,
    }
}

pub fn generate(directory: &Path, crypttab: &Path) -> Result<()> {
    let table = Table::read(crypttab)?;
    let unwritten = table.write_units(directory).into_iter().map(Failure::from);
    let refused = table.entries().filter_map(|entry| {
        let entry = entry.map_err(Failure::from);
        entry.and_then(|(number, entry)| interpret(crypttab, number, entry)).err()
    });
    match unwritten.chain(refused).inspect(|failure| tell(&failure.message)).count() {
        0 => Ok(()),
        _ => {
            Err(Exit::Invalid
                .because("some volumes cannot be opened at boot; mend the lines above"))
        }
    }
}
