//! `export` and `import`.

use std::io;
use std::os::fd::AsFd;
use std::path::Path;

use super::console::Asking;
use super::failure::{Exit, Result};
use super::output::tell;
use super::terminal;
use super::unlock::UnlockArgs;
use crate::transfer::{Export, Import, PlainFile};
use crate::volume::Location;

fn is_dash(path: &Path) -> bool {
    path == Path::new("-")
}

fn plain_file(path: &Path, standard: impl AsFd) -> io::Result<PlainFile<'_>> {
    Ok(match is_dash(path) {
        true => PlainFile::Standard(standard.as_fd().try_clone_to_owned()?.into()),
        false => PlainFile::Named(path),
    })
}

pub fn export(device: &Path, file: &Path, unlock: &UnlockArgs) -> Result<()> {
    let location = Location::new(device, unlock.header.as_deref())?;
    let key_files = [&unlock.key_file, &unlock.volume_key_file].into_iter().flatten();
    let key_files: Vec<&Path> =
        key_files.map(|path| if is_dash(path) { Path::new("/dev/stdin") } else { path }).collect();
    let export = Export::new(&location, plain_file(file, io::stdout())?, &key_files)?;
    if export.overwrites_disk() && !unlock.batch_mode {
        let question = format!("This overwrites {}.", file.display());
        terminal::confirm(terminal::controlling_terminal(), &question)?;
    }
    let subject = device.display().to_string();
    let key = unlock.volume_key_at(&export.source.header, location.header_path(), &subject)?;
    let bar = terminal::byte_progress(Some(export.source.size));
    Ok(export.run(key, |done| bar.set_position(done))?)
}

pub fn import(file: &Path, device: &Path, raw: bool, unlock: &UnlockArgs) -> Result<()> {
    let (location, piped) = (Location::new(device, unlock.header.as_deref())?, is_dash(file));
    if piped && io::IsTerminal::is_terminal(&io::stdin()) {
        return Err(Exit::Invalid.because("standard input is a terminal; name a file, or pipe one"));
    }
    let import = Import::new(plain_file(file, io::stdin())?, &location, unlock.readonly, raw)?;
    let subject = device.display().to_string();
    if !unlock.batch_mode {
        let answers = if piped { terminal::controlling_terminal() } else { terminal::raw_stdin() };
        terminal::confirm(answers, &format!("This overwrites the data in {subject}."))?;
    }
    let asking = if piped { Asking::Terminal } else { Asking::Stdin };
    let unlock = UnlockArgs { asking, ..unlock.clone() };
    let key = unlock.volume_key_at(&import.target.header, location.header_path(), &subject)?;
    let bar = terminal::byte_progress(import.len);
    let note = import.run(key, move |done| bar.set_position(done))?;
    note.as_deref().map(tell);
    Ok(())
}
