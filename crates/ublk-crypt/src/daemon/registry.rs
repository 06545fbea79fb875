//! The runtime directory: one private folder for each open volume.
//!
//! | File | Holds |
//! |---|---|
//! | `lock` | One byte locked by the keeper and one by the server, for as long as each lives |
//! | `record.json` | The [`Record`] |
//! | `counters` | The [`Shared`] state |
//! | `control` | The keeper's socket |

use std::fs::{self, DirBuilder, File};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::time::Duration;

use nix::unistd::geteuid;
use serde::{Deserialize, Serialize};

use super::channel::{VERSION, other_version};
use super::{Name, Phase, Record};
use crate::failure::{Context, Exit, Failure, Result};
use crate::sys::file::{ByteLock, FileId, is_still_at, path_of};
use crate::sys::{ExactPath, Fd, retry_for};
use crate::volume::{Location, Shared};

pub(super) const SYSTEM_DIRECTORY: &str = "/run/ublk-crypt";
const KEEPER_ALIVE: ByteLock = ByteLock { start: 0, len: 1 };
const SERVER_ALIVE: ByteLock = ByteLock { start: 1, len: 1 };

fn root() -> Result<PathBuf> {
    let variable =
        |name| std::env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
    let own = || match geteuid().is_root() {
        true => Some(SYSTEM_DIRECTORY.into()),
        false => Some(variable("XDG_RUNTIME_DIR")?.join("ublk-crypt")),
    };
    variable("UBLK_CRYPT_RUNTIME_DIR").or_else(own).ok_or_else(|| {
        Exit::Invalid
            .because("there is no runtime directory; set XDG_RUNTIME_DIR or UBLK_CRYPT_RUNTIME_DIR")
    })
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Folder(ExactPath);

impl Folder {
    fn of(name: &Name) -> Result<Self> {
        let folder = ExactPath::absolute(&root()?.join(&**name))?;
        match fs::symlink_metadata(&*folder) {
            Ok(found)
                if !found.is_dir()
                    || (found.uid() != geteuid().as_raw() && !geteuid().is_root()) =>
            {
                Err(Exit::Denied.because(format_args!(
                    "{} is not your folder; choose another name",
                    folder.display()
                )))
            }
            _ => Ok(Self(folder)),
        }
    }

    fn open(&self, file: &str, create: bool) -> io::Result<File> {
        File::options()
            .read(true)
            .write(true)
            .create(create)
            .truncate(false)
            .open(self.0.join(file))
    }

    /// Goes through a descriptor, because a socket's path is limited to 108 bytes.
    fn at_control_socket<T>(&self, action: impl FnOnce(&Path) -> io::Result<T>) -> io::Result<T> {
        action(&path_of(&File::open(&*self.0)?).join("control"))
    }

    pub(super) fn connect(&self) -> io::Result<UnixStream> {
        self.at_control_socket(|path| UnixStream::connect(path))
    }

    pub fn shared(&self) -> Result<Shared> {
        self.open("counters", false)
            .and_then(|file| Shared::map(&file))
            .context("cannot read the volume's counters")
    }
}

/// A volume as another process sees it.
pub struct VolumeInfo {
    pub folder: Folder,
    pub record: Record,
    pub keeper_alive: bool,
    pub server_alive: bool,
}

/// What `status` calls a volume's state.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum State {
    Opening,
    Active,
    Recovering,
    Suspended,
    Closing,
    Failed,
    Unsupervised,
    Dead,
}

impl std::fmt::Display for State {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.pad(&format!("{self:?}").to_lowercase())
    }
}

impl VolumeInfo {
    pub fn state(&self) -> State {
        match (self.record.phase, self.keeper_alive, self.server_alive) {
            (Phase::Failed, ..) => State::Failed,
            (_, false, true) => State::Unsupervised,
            (_, false, false) => State::Dead,
            (Phase::Opening, ..) => State::Opening,
            (Phase::Suspended, ..) => State::Suspended,
            (Phase::Active, _, true) if self.record.server_pid.is_some() => State::Active,
            (Phase::Active, ..) => State::Recovering,
        }
    }

    pub fn name(&self) -> &Name {
        &self.record.name
    }

    /// What a client opens.
    pub fn path(&self) -> PathBuf {
        self.record.path()
    }

    pub fn store(&self) -> FileId {
        self.record.store
    }

    pub fn location(&self) -> &Location {
        &self.record.location
    }

    pub fn size(&self) -> u64 {
        self.record.properties.size
    }

    /// The N of /dev/ublkbN.
    pub fn device_number(&self) -> Option<u32> {
        self.record.disk().map(|disk| disk.id)
    }

    /// Requests completed since the volume was opened.
    pub fn requests(&self) -> Result<u64> {
        Ok(self.folder.shared()?.requests())
    }
}

pub fn find(name: &Name) -> Result<Option<VolumeInfo>> {
    let folder = Folder::of(name)?;
    let (lock, json) = match folder
        .open("lock", false)
        .and_then(|lock| Ok((lock, fs::read(folder.0.join("record.json"))?)))
    {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
        other => other.context(folder.0.display())?,
    };
    let unreadable = |error| {
        Exit::Invalid
            .because(format_args!("cannot read the record in {}: {error}", folder.0.display()))
    };
    let (version, record): (u32, serde_json::Value) =
        serde_json::from_slice(&json).map_err(unreadable)?;
    if version != VERSION {
        return Err(Exit::Invalid.because(other_version(version)));
    }
    Ok(Some(VolumeInfo {
        record: serde_json::from_value(record).map_err(unreadable)?,
        keeper_alive: KEEPER_ALIVE.is_held_by_another(&lock)?,
        server_alive: SERVER_ALIVE.is_held_by_another(&lock)?,
        folder,
    }))
}

pub fn get(name: &Name) -> Result<VolumeInfo> {
    find(name)?.ok_or_else(|| {
        Exit::WrongDevice
            .because(format_args!("{name} is not open; `ublk-crypt status` lists what is"))
    })
}

/// Every volume that can be read, by name.
pub fn all() -> Result<Vec<VolumeInfo>> {
    let entries = match fs::read_dir(root()?) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Vec::new()),
        other => other.context("cannot list the runtime directory")?,
    };
    let mut names: Vec<Name> =
        entries.flatten().filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect();
    names.sort();
    Ok(names.iter().filter_map(|name| find(name).ok()?).collect())
}

pub(super) fn name_taken(name: &Name) -> Failure {
    Exit::Busy.because(format_args!("{name} is open already; close it or choose another name"))
}

/// The right to change a volume's folder. It is the keeper's while there is one.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Entry {
    pub folder: Folder,
    lock: Fd,
}

impl Entry {
    pub fn take(name: &Name) -> Result<Self> {
        let folder = Folder::of(name)?;
        loop {
            DirBuilder::new()
                .recursive(true)
                .mode(0o700)
                .create(&*folder.0)
                .context(folder.0.display())?;
            // The last owner may be removing the folder at this moment.
            let lock = match folder.open("lock", true) {
                Err(error) if error.kind() == ErrorKind::NotFound => continue,
                other => other.context(folder.0.display())?,
            };
            if !KEEPER_ALIVE.try_take(&lock, true)? {
                return Err(name_taken(name));
            }
            if is_still_at(&folder.0.join("lock"), &lock)? {
                return Ok(Self { folder, lock: Fd::new(lock) });
            }
        }
    }

    pub fn save(&self, record: &Record) -> io::Result<()> {
        let draft = self.folder.0.join("record.new");
        fs::write(&draft, serde_json::to_vec(&(VERSION, record))?)?;
        fs::rename(draft, self.folder.0.join("record.json"))
    }

    pub fn reset_counters(&self) -> io::Result<()> {
        // Written out, so that a full runtime directory is an error now and not a fault later.
        fs::write(self.folder.0.join("counters"), vec![0; Shared::FILE_SIZE as usize])
    }

    pub fn counters_file(&self) -> io::Result<Fd> {
        self.folder.open("counters", false).map(Fd::new)
    }

    pub fn listen(&self) -> io::Result<UnixListener> {
        let _ = fs::remove_file(self.folder.0.join("control"));
        let listener = self.folder.at_control_socket(|path| UnixListener::bind(path))?;
        listener.set_nonblocking(true)?;
        Ok(listener)
    }

    /// A lock for a new server to hold.
    pub fn server_token(&self) -> io::Result<Fd> {
        let token = self.folder.open("lock", false)?;
        // The kernel can close the last server's files a moment after it has ended.
        retry_for(Duration::from_secs(5), || {
            SERVER_ALIVE.try_take(&token, true).ok()?.then_some(())
        })
        .ok_or_else(|| {
            io::Error::new(ErrorKind::ResourceBusy, "an earlier server is still running")
        })?;
        Ok(Fd::new(token))
    }

    pub fn has_server(&self) -> bool {
        SERVER_ALIVE.is_held_by_another(&self.lock).unwrap_or(false)
    }

    pub fn remove(&self) {
        for file in ["record.json", "record.new", "counters", "control", "lock"] {
            let _ = fs::remove_file(self.folder.0.join(file));
        }
        let _ = fs::remove_dir(&*self.folder.0);
    }
}
