//! A crypttab on disk.

use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use super::crypttab::{self, Line};
use super::entry::Entry;
use super::error::{Error, Fault};
use super::units;
use crate::daemon::Name;
use crate::error::IoContext;
use crate::sys::file::FileId;

const SYSTEMDS_TABLE: &str = "/etc/crypttab";

pub struct Table {
    path: PathBuf,
    /// By line number.
    entries: Vec<(usize, Result<Entry, Fault>)>,
}

impl Table {
    pub fn read(path: &Path) -> Result<Self, Error> {
        let systemds = read_lines(SYSTEMDS_TABLE.as_ref())?;
        let interpret = |line| {
            let mut entry = Entry::new(line);
            let mut others = systemds.iter().flat_map(|(_, other)| other);
            if let Some(other) = others.find(|other| is_same(&other.device, &entry.device)) {
                entry.fault = Some(Fault::ListedBySystemd(other.name.clone()));
            }
            entry
        };
        let lines = read_lines(path)?.into_iter();
        let entries = lines.map(|(number, line)| (number, line.map(interpret))).collect();
        Ok(Self { path: path.to_owned(), entries })
    }

    /// Every entry that is not refused, and why each other line is.
    pub fn entries(&self) -> impl Iterator<Item = Result<(usize, &Entry), Error>> {
        self.entries.iter().map(|(number, entry)| self.checked(*number, entry))
    }

    /// The entry, and its line number.
    pub fn find(&self, name: &Name) -> Result<(usize, &Entry), Error> {
        let is_named = |entry: &Entry| entry.name == *name;
        match self.entries.iter().find(|(_, entry)| entry.as_ref().is_ok_and(is_named)) {
            Some((number, entry)) => self.checked(*number, entry),
            None => Err(Error::NotListed { table: self.path.clone(), name: name.clone() }),
        }
    }

    /// Returns what went wrong, since one volume's trouble must not cost the others their units.
    pub fn write_units(&self, directory: &Path) -> Vec<Error> {
        let write = |entry: &Entry| {
            let written = units::write(directory, entry);
            written.doing(format_args!("cannot write the unit for {}", entry.name)).err()
        };
        let template =
            units::write_template(directory).doing("cannot write the template unit").err();
        let entries = self.entries.iter().flat_map(|(_, entry)| entry);
        template.into_iter().chain(entries.filter_map(write)).map(Error::Io).collect()
    }

    fn checked<'a>(
        &self,
        number: usize,
        entry: &'a Result<Entry, Fault>,
    ) -> Result<(usize, &'a Entry), Error> {
        match entry {
            Err(fault) | Ok(Entry { fault: Some(fault), .. }) => {
                Err(Error::Line { table: self.path.clone(), number, fault: fault.clone() })
            }
            Ok(entry) => Ok((number, entry)),
        }
    }
}

/// A file that does not exist lists nothing.
fn read_lines(path: &Path) -> io::Result<Vec<(usize, Result<Line, Fault>)>> {
    match std::fs::read(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(Vec::new()),
        text => Ok(crypttab::parse(&text.doing(path.display())?)),
    }
}

fn is_same(one: &Path, other: &Path) -> bool {
    one == other || FileId::at(one).is_some_and(|id| Some(id) == FileId::at(other))
}
