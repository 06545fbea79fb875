//! Plaintext from a file, disk or pipe, into a volume. A hole in the input is written like any
//! zeros, because a sector that was never written decrypts to noise.

use std::fs::File;
use std::io::{Read, Seek, SeekFrom};
use std::path::Path;

use super::error::{Error, Result};
use super::formats::{FOOTER, Format};
use super::plain_file::{PlainFile, holds_data, widen_pipe};
use crate::daemon::open::check_not_abandoned;
use crate::error::IoContext;
use crate::frontend::stream;
use crate::luks::{Source, VolumeKey};
use crate::secret::{Secret, on_locked_stack};
use crate::sys::file::FileId;
use crate::volume::{Claimed, Location, PartitionTable, header};

const READING: &str = "cannot read the input";

pub struct Import {
    pub target: Claimed,
    /// Unknown for a pipe.
    pub len: Option<u64>,
    /// What has been read from the input in order to tell what it is.
    start: Secret,
    rest: File,
}

impl Import {
    /// `raw` takes the input's bytes whatever they look like.
    pub fn new(input: PlainFile, location: &Location, read_only: bool, raw: bool) -> Result<Self> {
        let name = input.path().map_or("FILE".into(), quoted);
        let mut input = match input {
            PlainFile::Standard(file) => file,
            PlainFile::Named(path) => {
                File::open(path).doing(format_args!("cannot read {}", path.display()))?
            }
        };
        check_not_abandoned(&location.device, None)?;
        let target = Claimed::open(location, read_only)?;
        let metadata = input.metadata()?;
        match () {
            _ if target.store.read_only => Err(Error::ReadOnly),
            _ if target.geometry.data_offset == 0 && header::is_luks(&location.device) => {
                Err(Error::OverwritesHeader)
            }
            _ if metadata.is_dir() => Err(Error::InputIsFolder),
            _ if FileId::of(&input)? == target.store.id => Err(Error::InputIsVolume),
            _ => Ok(()),
        }?;

        let (mut len, mut footer) = (None, Secret::zeroed(FOOTER)?);
        if holds_data(&metadata) {
            let (position, end) = (input.stream_position()?, input.size()?);
            input.seek(SeekFrom::Start(position))?;
            len = Some(end.saturating_sub(position));
            if len >= Some(FOOTER as u64) {
                input.fill(end - FOOTER as u64, &mut footer).doing(READING)?;
            }
        }
        widen_pipe(&input);
        let (start, _) = Secret::read(&input, PartitionTable::SPAN, None).doing(READING)?;
        if let Some(format) = Format::of(&start, &footer).filter(|_| !raw) {
            let header = location.header.iter().map(|path| format!(" --header {}", quoted(path)));
            let volume = quoted(&location.device) + &header.collect::<String>();
            let remedy = format.remedy(&name, &volume);
            return Err(Error::InputNotRaw { format: format.name, remedy });
        }
        if let Some(len) = len.filter(|&len| len > target.size) {
            let remedy = how_to_make_room(&target, location, len);
            return Err(Error::InputTooLarge { len, room: target.size, remedy });
        }
        Ok(Self { target, len, start, rest: input })
    }

    /// `progress` is told the bytes done so far. Success may come with something to know.
    pub fn run(self, key: VolumeKey, progress: impl Fn(u64)) -> Result<Option<String>> {
        let volume = self.target.unlock(key)?;
        on_locked_stack(|| stream::import(&volume, self.start.chain(&self.rest), progress))??;
        let sector_size = volume.geometry.sector_size;
        let is_ambiguous = PartitionTable::parse(&self.start) == Some(PartitionTable::Mbr);
        Ok((is_ambiguous && sector_size != 512).then(|| {
            format!(
                "the disk has an MBR, which does not say its block size, and the volume's is \
                 {sector_size}; if the disk had 512-byte blocks, as most do, open it with \
                 --logical-block-size 512"
            )
        }))
    }
}

fn how_to_make_room(target: &Claimed, location: &Location, len: u64) -> String {
    let geometry = target.geometry;
    let needed = geometry.data_offset + len.next_multiple_of(geometry.sector_size.into());
    match (geometry.fixed_size, target.store.id) {
        (None, FileId::File { .. }) => {
            format!("grow it with `truncate -s {needed} {}`", quoted(&location.device))
        }
        (None, FileId::Block { .. }) => format!("grow its device to {needed} bytes"),
        (Some(_), _) => format!("its header fixes its size, so format one of {needed} bytes"),
    }
}

/// Absolute, so that no program takes it for an option or a protocol.
fn quoted(path: &Path) -> String {
    let path = std::path::absolute(path).unwrap_or(path.into());
    shlex::try_quote(&path.to_string_lossy()).expect("a path has no NUL").into_owned()
}
