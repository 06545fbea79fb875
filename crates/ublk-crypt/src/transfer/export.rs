//! A volume's plaintext, out to a file, disk or pipe.

use std::fs::File;
use std::io::{self, IsTerminal, Write};
use std::path::{Path, PathBuf};

use nix::sys::statfs::{PROC_SUPER_MAGIC, statfs};

use super::error::{Error, Result};
use super::plain_file::{PlainFile, holds_data, widen_pipe};
use crate::daemon::open::check_not_abandoned;
use crate::error::IoContext;
use crate::frontend::stream;
use crate::luks::VolumeKey;
use crate::secret::on_locked_stack;
use crate::sys::file::FileId;
use crate::sys::output::{Writeback, create_unnamed, write_sparsely};
use crate::volume::{Claimed, Location, Store, Volume, header};

const WRITING: &str = "cannot write the output";
const FLUSHING: &str = "cannot flush the output";

pub struct Export<'a> {
    pub source: Claimed,
    output: PlainFile<'a>,
    /// On the file or disk that is to be overwritten, so that it is none that is in use.
    claim: Option<Store>,
}

impl<'a> Export<'a> {
    /// The output may be none of `key_files`.
    pub fn new(location: &Location, output: PlainFile<'a>, key_files: &[&Path]) -> Result<Self> {
        let source = Claimed::open(location, true)?;
        if matches!(&output, PlainFile::Standard(file) if file.is_terminal()) {
            return Err(Error::OutputIsTerminal);
        }
        // A pipe or socket can be both standard input and standard output.
        let existing = output.metadata().ok().filter(holds_data).map(FileId::from);
        let needed = [key_files, &[&location.device, location.header_path()]].concat();
        if existing.is_some() && needed.iter().any(|path| FileId::at(path) == existing) {
            return Err(Error::OutputIsSource);
        }
        let overwritten = output.path().filter(|_| existing.is_some());
        let claim = overwritten.map(|path| claim_output(path, source.size)).transpose()?;
        Ok(Self { source, output, claim })
    }

    pub fn overwrites_disk(&self) -> bool {
        self.claim.as_ref().is_some_and(|claim| matches!(claim.id, FileId::Block { .. }))
    }

    /// `progress` is told the bytes done so far.
    pub fn run(self, key: VolumeKey, progress: impl Fn(u64)) -> Result<()> {
        let volume = self.source.unlock(key)?;
        let path = match self.output {
            PlainFile::Standard(file) => return write_in_place(&volume, &file, progress),
            PlainFile::Named(path) => path,
        };
        let creating = format!("cannot create {}", path.display());
        let Some(name) = name_to_replace(path).doing(&creating)? else {
            let file = File::options().write(true).truncate(true).open(path).doing(creating)?;
            return write_in_place(&volume, &file, progress);
        };
        let file = create_unnamed(&name).doing(creating)?;
        file.set_len(self.source.size).doing(WRITING)?;
        copy(&volume, &file, |data, offset| write_sparsely(&file, data, offset), progress)?;
        Ok(file.commit().doing(FLUSHING)?)
    }
}

fn claim_output(path: &Path, size: u64) -> Result<Store> {
    let claim = Store::claim(path, false)?;
    check_not_abandoned(path, None)?;
    match claim.id {
        _ if header::is_luks(path) => Err(Error::OutputIsLuks(path.into())),
        FileId::Block { .. } if claim.size()? < size => Err(Error::OutputTooSmall(path.into())),
        _ => Ok(claim),
    }
}

/// Where links lead. `None` for a device, a pipe, or a descriptor such as /dev/stdout.
fn name_to_replace(path: &Path) -> io::Result<Option<PathBuf>> {
    match path.metadata() {
        Ok(found) if !found.is_file() => return Ok(None),
        // This includes links that go round in a circle.
        Err(error) if error.kind() != io::ErrorKind::NotFound => return Err(error),
        _ => {}
    }
    let mut path = std::path::absolute(path)?;
    while let Ok(link) = path.read_link() {
        path.pop();
        if statfs(&path)?.filesystem_type() == PROC_SUPER_MAGIC {
            return Ok(None);
        }
        path.push(link);
    }
    Ok(Some(path))
}

fn write_in_place(volume: &Volume, output: &File, progress: impl Fn(u64)) -> Result<()> {
    widen_pipe(output);
    copy(volume, output, |data, _| { output }.write_all(data), progress)?;
    if holds_data(&output.metadata()?) {
        output.sync_all().doing(FLUSHING)?;
    }
    Ok(())
}

fn copy(
    volume: &Volume,
    output: &File,
    write: impl Fn(&[u8], u64) -> io::Result<()>,
    progress: impl Fn(u64),
) -> Result<()> {
    let mut writeback = Writeback::default();
    let deliver = |data: &[u8], offset| {
        write(data, offset).doing(WRITING)?;
        let done = offset + data.len() as u64;
        writeback.advance(output, done);
        progress(done);
        Ok(())
    };
    Ok(on_locked_stack(|| stream::export(volume, deliver))??)
}
