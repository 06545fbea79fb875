//! A copy of a live volume's store, as it was at the instant when the copy was complete.
//!
//! The command does the copying, so nothing that befalls it or its destination reaches the volume.
//! The server only tells it of writes: see [`WriteLogReader`].

use std::fs::File;
use std::io::{self, Read};
use std::os::fd::OwnedFd;
use std::path::Path;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::thread::sleep;
use std::time::{Duration, Instant};

use atomic_write_file::AtomicWriteFile;

use super::channel::Channel;
use super::container::Host;
use super::directory::SNAPSHOT_SOCKET;
use super::error::{Error, NO_KEYSLOT, Reply, Result};
use super::messages::Answer;
use super::name::Name;
use super::record::Record;
use super::registry;
use super::volume_info::{State, VolumeInfo};
use crate::error::IoContext;
use crate::luks::Header;
use crate::sys::file::{FileId, path_of};
use crate::sys::output::create_unnamed;
use crate::sys::{Fd, retry_for};
use crate::volume::{Kind, Shared, StoreCopy, WriteLogReader, header, network, open_disk};

/// Busy clients get this many times the copy's own time.
const CLIENTS_SHARE: u32 = 3;
/// A step that takes much longer is waiting for the destination, and not in the clients' way.
const LONGEST_PAUSE: Duration = Duration::from_millis(100);
/// The fastest clients take several times as long to fill the log.
const REPLAY_INTERVAL: Duration = Duration::from_micros(300);

/// `header_target` is for a copy of a detached header. `progress` is told the bytes done, and in all.
pub fn snapshot(
    name: &Name,
    target: &Path,
    header_target: Option<&Path>,
    mut progress: impl FnMut(u64, u64),
) -> Reply {
    let volume = registry::get(name)?;
    let detached = volume.location().header.as_deref().map(Host::view_of);
    let header_copy = match (header_target, &detached) {
        (Some(path), _) if std::path::absolute(path)? == std::path::absolute(target)? => {
            return Err(Error::TargetExists(path.into()));
        }
        (Some(path), Some(source)) => Some(copy_detached_header(&volume, source, path)?),
        (Some(_), None) => return Err(Error::HeaderNotDetached),
        (None, _) => None,
    };
    let file = create(target)?;
    let (mut log, store) = attach(name)?;
    let (record, shared) = (&volume.record, volume.shared()?);
    let (size, migrations) = (shared.size(), shared.migrations.load(SeqCst));
    check_can_be_whole(record, &shared)?;
    let synced = record.endpoint.stack().sync(Host::view_of);
    synced.doing("cannot write out what is cached for the volume")?;
    let mut copy = StoreCopy::new(&store, record.access, &file)?;

    let mut done = 0;
    let mut copy_up_to = |end: u64| {
        while done < end {
            let range = copy.next_range(done, end);
            done = range.end;
            shared.copied_up_to.fetch_max(done, SeqCst);
            let resume_at = give_way(&shared, || copy.copy(range))?;
            replay_until(&mut log, &copy, || Instant::now() >= resume_at)?;
            progress(done, copy.size());
        }
        Ok::<_, Error>(())
    };
    let store_size = crate::luks::Source::size(&store)?.min(file.metadata()?.len());
    // cryptsetup may be changing a key.
    header::locked(&store, header::TIMEOUT, || {
        copy_up_to(record.geometry.data_offset.min(store_size))
    })??;
    copy_up_to(store_size)?;
    // The copy may have read half of a write that is still in flight. The log will have all of it.
    let writes = || shared.threads.iter().map(|thread| thread.progress(Kind::Write));
    let begun: Vec<_> = writes().map(|it| it.finished + it.in_flight).collect();
    replay_until(&mut log, &copy, || writes().zip(&begun).all(|(now, &it)| now.finished >= it))?;
    drop(log);
    if shared.halted.load(Relaxed) || shared.size() != size {
        return Err(Error::SnapshotBroken("the volume failed or was resized"));
    }
    if shared.migrations.load(SeqCst) != migrations {
        return Err(Error::SnapshotBroken("the volume's VM migrated or was saved"));
    }
    check_can_be_whole(record, &shared)?;
    let has_keyslot = match (&header_copy, &detached) {
        (_, None) => check_header(&volume, &file, target)?.has_keyslot(),
        (Some(copy), _) => Header::describe(&**copy)?.has_keyslot(),
        (None, Some(_)) => true,
    };
    for part in copy.parts() {
        sleep(give_way(&shared, || copy.settle(part))?.saturating_duration_since(Instant::now()));
    }
    // Flushed first, so that the header does not appear without its data.
    file.sync_all().doing("cannot flush the snapshot")?;
    header_target.into_iter().chain([target]).try_for_each(check_absent)?;
    header_copy
        .into_iter()
        .chain([file])
        .try_for_each(AtomicWriteFile::commit)
        .doing("cannot put the snapshot in place")?;
    if !has_keyslot {
        return Ok(Some(format!(
            "{NO_KEYSLOT}, so the copy opens only with a header backup or the volume key"
        )));
    }
    let left_out = detached.filter(|_| header_target.is_none());
    Ok(left_out.map(|path| {
        format!("it opens only with the header {}; --header copies that too", path.display())
    }))
}

fn check_can_be_whole(record: &Record, shared: &Shared) -> Result<()> {
    let shares_locks =
        matches!(record.store, FileId::File { .. }) && network::local_locks(record.store).is_none();
    if shared.flush_failed.load(Relaxed) {
        let why = "a flush has failed, so the store may lack writes that were acknowledged";
        return Err(Error::SnapshotUnsafe(why));
    }
    // Where hosts share locks, the turn to write tells instead.
    if shared.is_client_away() && !shares_locks {
        let why = "the volume's VM may be writing to the store from another host; take it there";
        return Err(Error::SnapshotUnsafe(why));
    }
    Ok(())
}

fn check_absent(path: &Path) -> Result<()> {
    if let Some(FileId::Block { .. }) = FileId::at(path) {
        return Err(Error::TargetIsDevice(path.into()));
    }
    path.symlink_metadata().map_or(Ok(()), |_| Err(Error::TargetExists(path.into())))
}

fn create(path: &Path) -> Result<AtomicWriteFile> {
    check_absent(path)?;
    Ok(create_unnamed(path).doing(format_args!("cannot create {}", path.display()))?)
}

/// Does one step, and returns when the next is due. Clients that are busy get the disk to
/// themselves for most of the time.
fn give_way(shared: &Shared, step: impl FnOnce() -> io::Result<()>) -> io::Result<Instant> {
    let requests = || shared.progress().map(|it| it.finished).sum::<u64>();
    let (start, before) = (Instant::now(), requests());
    step()?;
    let share = if requests() == before { 0 } else { CLIENTS_SHARE };
    Ok(Instant::now() + (start.elapsed() * share).min(LONGEST_PAUSE))
}

/// Replays all that was logged by the time that `done` held.
fn replay_until(log: &mut WriteLogReader, copy: &StoreCopy, done: impl Fn() -> bool) -> Result<()> {
    loop {
        let is_last = done();
        if !log.replay(|position, change| copy.apply(position, change))? {
            let why = "the server ended, or the destination kept its clients waiting";
            return Err(Error::SnapshotBroken(why));
        }
        if is_last {
            return Ok(());
        }
        sleep(REPLAY_INTERVAL);
    }
}

fn check_header(volume: &VolumeInfo, copy: &File, path: &Path) -> Result<Header> {
    let header = Header::read(copy)?;
    match header.fingerprints.contains(&volume.record.fingerprint) {
        true => Ok(header),
        false => Err(Error::WrongHeader { path: path.into(), name: volume.name().clone() }),
    }
}

fn copy_detached_header(
    volume: &VolumeInfo,
    source: &Path,
    target: &Path,
) -> Result<AtomicWriteFile> {
    let (file, mut copy) = (open_disk(source, false, false)?, create(target)?);
    let read =
        || Ok::<_, Error>(io::copy(&mut (&file).take(Header::describe(&file)?.end), &mut copy)?);
    header::locked(&file, header::TIMEOUT, read)??;
    check_header(volume, &copy, source)?;
    Ok(copy)
}

/// Has the server log its writes, and returns that log and the store.
fn attach(name: &Name) -> Result<(WriteLogReader, File)> {
    let connect = || -> Result<Option<_>> {
        let volume = registry::get(name)?;
        match (volume.state(), volume.directory.connect(SNAPSHOT_SOCKET)) {
            (State::Active | State::Unsupervised, Ok(socket)) => Ok(Some(socket)),
            // One server is making way for another.
            (State::Active | State::Recovering | State::Opening, _) => Ok(None),
            (state, _) => Err(Error::CannotSnapshot(state.to_string())),
        }
    };
    let socket = retry_for(Duration::from_secs(10), || connect().transpose());
    let socket = socket.unwrap_or(Err(Error::CannotSnapshot(
        "without a server that can take one; try `refresh`".into(),
    )))?;
    let (channel, (log, writer)) = (Channel::from(OwnedFd::from(socket)), WriteLogReader::new()?);
    channel.send(&Fd::new(writer))?;
    let claim = channel.receive::<Answer<Fd>>().doing("the server did not answer")??;
    // Holding the claim itself would keep the store from being freed.
    Ok((log, File::open(path_of(&*claim))?))
}
