//! One open volume's private folder in the runtime directory.
//!
//! | File | Holds |
//! |---|---|
//! | `lock` | Byte 0 is the right to change the folder. The server locks byte 1, and the keeper byte 2 |
//! | `record.json`, `record.new` | The [`Record`], and room for the next one |
//! | `counters` | The [`Shared`] state |
//! | `control`, `snapshot` | The keeper's socket, and the server's |

use std::fs::{self, DirBuilder, File};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{DirBuilderExt, FileExt, MetadataExt};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::Path;
use std::time::Duration;

use memmap2::MmapRaw;
use nix::unistd::geteuid;
use rustix::fs::{CWD, RenameFlags, renameat_with};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::channel::VERSION;
use super::error::{Error, Result};
use super::name::Name;
use super::record::Record;
use crate::error::IoContext;
use crate::sys::file::{ByteLock, FileId, LockHolder, is_still_at, path_of, pin_in_memory};
use crate::sys::process::Process;
use crate::sys::{ExactPath, Fd, retry_until_ok};
use crate::volume::Shared;

const OWNER: ByteLock = ByteLock { start: 0, len: 1 };
pub(super) const SERVER: ByteLock = ByteLock { start: 1, len: 1 };
pub(super) const KEEPER: ByteLock = ByteLock { start: 2, len: 1 };

pub(super) const CONTROL_SOCKET: &str = "control";
pub(super) const SNAPSHOT_SOCKET: &str = "snapshot";
const RECORD: &str = "record.json";
const SPARE_RECORD: &str = "record.new";
/// Room for reasons, so that a full runtime directory cannot keep them from being told.
const RECORD_SLACK: usize = 4096;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct VolumeDirectory(ExactPath);

impl VolumeDirectory {
    pub fn within(root: &Path, name: &Name) -> Result<Self> {
        let folder = ExactPath::absolute(&root.join(&**name))?;
        let is_ours = |found: fs::Metadata| {
            found.is_dir() && (found.uid() == geteuid().as_raw() || geteuid().is_root())
        };
        match fs::symlink_metadata(&*folder).map_or(true, is_ours) {
            true => Ok(Self(folder)),
            false => Err(Error::ForeignFolder(folder.to_path_buf())),
        }
    }

    fn open(&self, file: &str, create: bool) -> io::Result<File> {
        let path = self.0.join(file);
        let mut options = File::options();
        options
            .read(true)
            .write(true)
            .create(create)
            .truncate(false)
            .open(&path)
            .doing(path.display())
    }

    pub fn lock_file(&self) -> io::Result<File> {
        self.open("lock", false)
    }

    pub fn counters(&self) -> io::Result<File> {
        self.open("counters", false)
    }

    /// The runtime directory is in memory that can be swapped out, and replacing a server writes to it.
    pub fn pin_files(&self) -> io::Result<Vec<MmapRaw>> {
        let pin = |file| pin_in_memory(&self.open(file, false)?);
        [RECORD, SPARE_RECORD, "counters"].into_iter().map(pin).collect()
    }

    pub fn shared(&self) -> io::Result<Shared> {
        Shared::map(&self.counters()?)
    }

    /// The record, and the version of the program that wrote it.
    pub fn read_record(&self) -> Result<(u32, Record)> {
        let path = self.0.join(RECORD);
        let read = || {
            let file = File::open(&path).doing(path.display())?;
            let json = io::read_to_string(&file)?;
            Ok((is_still_at(&path, &file)?, json))
        };
        // Once it has been swapped out, it is overwritten.
        let current = std::iter::repeat_with(read).find(|read| !matches!(read, Ok((false, _))));
        let (_, json) = current.unwrap_or_else(|| io::Result::Err(ErrorKind::NotFound.into()))?;
        let unreadable = |version, store| {
            move |source| Error::UnreadableRecord {
                folder: self.0.to_path_buf(),
                version,
                store,
                source,
            }
        };
        let (version, record): (_, Value) =
            serde_json::from_str(&json).map_err(unreadable(0, None))?;
        let store = FileId::deserialize(&record["store"]).ok();
        Ok((version, serde_json::from_value(record).map_err(unreadable(version, store))?))
    }

    /// Goes through a descriptor, because a socket's path is limited to 108 bytes.
    fn at_socket<T>(
        &self,
        socket: &str,
        action: impl FnOnce(&Path) -> io::Result<T>,
    ) -> io::Result<T> {
        action(&path_of(&File::open(&*self.0)?).join(socket))
    }

    pub fn connect(&self, socket: &str) -> io::Result<UnixStream> {
        self.at_socket(socket, |path| UnixStream::connect(path))
    }

    pub fn listen(&self, socket: &str) -> io::Result<UnixListener> {
        let _ = fs::remove_file(self.0.join(socket));
        let listener = self.at_socket(socket, |path| UnixListener::bind(path))?;
        listener.set_nonblocking(true)?;
        Ok(listener)
    }
}

pub(super) fn has_owner(lock_file: &File) -> io::Result<bool> {
    OWNER.is_held_by_another(lock_file)
}

/// The process that holds `role`, which is [`SERVER`] or [`KEEPER`], named by the kernel.
///
/// The first release's locks name nobody, and its record has a number, which may be from another
/// PID namespace. That is believed only if it leads to the very command line that it should.
pub(super) fn process_holding(
    role: ByteLock,
    lock_file: &File,
    record: &Record,
) -> Result<Option<Process>> {
    let (held, command, recorded) = match role.start == SERVER.start {
        true => (SERVER, "server", record.server_pid),
        false if record.keeper_pid.is_some() => (OWNER, "keeper", record.keeper_pid),
        false => (KEEPER, "keeper", None),
    };
    let is_that_command = |pid| {
        let ending = format!("\0{command}\0{}\0", record.name);
        fs::read(format!("/proc/{pid}/cmdline")).is_ok_and(|line| line.ends_with(ending.as_bytes()))
    };
    let identify = || {
        let holder = held.holder(lock_file)?;
        let process = match holder {
            None => return Ok(None),
            Some(LockHolder::Process(pid)) => Process::open(pid).ok(),
            Some(LockHolder::Description) => recorded
                .and_then(|pid| Process::open(pid).ok())
                .filter(|it| is_that_command(it.pid)),
            Some(LockHolder::OutOfSight) => None,
        };
        // While the lock is held, the number has not passed to another process.
        match process {
            Some(process) if held.holder(lock_file)? == holder => Ok(Some(process)),
            _ => Err(Error::ServerOutOfReach),
        }
    };
    // It may be ending at this moment.
    retry_until_ok(Duration::from_millis(20), identify)
}

/// The right to change a volume's folder. It is the keeper's while there is one.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct VolumeLock {
    #[serde(rename = "folder")]
    pub directory: VolumeDirectory,
    #[serde(rename = "lock")]
    pub file: Fd,
}

impl VolumeLock {
    pub fn take(directory: VolumeDirectory, name: &Name) -> Result<Self> {
        let path = &*directory.0;
        loop {
            DirBuilder::new().recursive(true).mode(0o700).create(path).doing(path.display())?;
            // The last owner may be removing the folder at this moment.
            let file = match directory.open("lock", true) {
                Err(error) if error.kind() == ErrorKind::NotFound => continue,
                other => other?,
            };
            if !OWNER.try_take(&file, true)? {
                return Err(Error::NameTaken(name.clone()));
            }
            if is_still_at(&path.join("lock"), &file)? {
                return Ok(Self { directory, file: Fd::new(file) });
            }
        }
    }

    /// The server of an earlier keeper.
    pub fn running_server(&self, record: &Record) -> Result<Option<Process>> {
        process_holding(SERVER, &self.file, record)
    }

    /// Two files of one size take turns, so that after the first time this needs no free space.
    pub fn save(&self, record: &Record) -> io::Result<()> {
        let json = serde_json::to_vec(&(VERSION, record))?;
        let write_spare = || {
            let spare = self.directory.open(SPARE_RECORD, true)?;
            let room = spare.metadata()?.len() as usize;
            let mut padded = json.clone();
            padded.resize(if room < json.len() { json.len() + RECORD_SLACK } else { room }, b' ');
            spare.write_all_at(&padded, 0)
        };
        let [spare, current] = [SPARE_RECORD, RECORD].map(|file| self.directory.0.join(file));
        write_spare()?;
        if current.exists() {
            return Ok(renameat_with(CWD, &spare, CWD, &current, RenameFlags::EXCHANGE)?);
        }
        fs::rename(spare, current).and_then(|()| write_spare())
    }

    pub fn reset_counters(&self, size: u64) -> io::Result<()> {
        // Written out, so that a full runtime directory is an error now and not a fault later.
        let zeros = vec![0; Shared::FILE_SIZE as usize];
        fs::write(self.directory.0.join("counters"), zeros).doing(self.directory.0.display())?;
        self.directory.shared()?.size.store(size, std::sync::atomic::Ordering::Relaxed);
        Ok(())
    }

    /// Does nothing if the folder has been removed already, since the name may be another's by now.
    pub fn remove(&self) {
        let path = &*self.directory.0;
        if is_still_at(&path.join("lock"), &self.file).unwrap_or(false) {
            for file in [RECORD, SPARE_RECORD, "counters", CONTROL_SOCKET, SNAPSHOT_SOCKET, "lock"]
            {
                let _ = fs::remove_file(path.join(file));
            }
            let _ = fs::remove_dir(path);
        }
    }
}
