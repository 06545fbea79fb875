//! The file or block device underneath, and our exclusive claim on it.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::{FileExt, FileTypeExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use nix::fcntl::{FcntlArg, OFlag, PosixFadviseAdvice, fcntl, posix_fadvise};
use nix::sys::statfs::{TMPFS_MAGIC, fstatfs};
use nix::sys::statvfs::{FsFlags, fstatvfs};
use serde::{Deserialize, Serialize};

use super::error::{Error, Result};
use super::locks::{self, ASKING, CLAIM, FENCE, LOST_WRITES, PAST_PRESENCE, PRESENCE, TURN};
use super::loop_devices::{busy_alias, loop_device_on};
use super::network;
use crate::error::IoContext;
use crate::luks::Source;
use crate::sys::file::{self, ByteLock, FileId};
use crate::sys::process::Process;
use crate::sys::{Fd, wait_until};

/// How queues reach the store.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Access {
    /// Through the ring, with O_DIRECT.
    Direct,
    /// Through the ring and the page cache.
    Buffered,
    /// With plain system calls, where the ring would only hand each one to a kernel worker.
    Inline,
}

impl Access {
    /// For requests whose offsets and lengths are multiples of `granularity`.
    pub fn through_ring(direct_alignment: Option<u32>, data_offset: u64, granularity: u32) -> Self {
        let fits = |alignment| {
            granularity.is_multiple_of(alignment) && data_offset.is_multiple_of(alignment.into())
        };
        if direct_alignment.is_some_and(fits) { Self::Direct } else { Self::Buffered }
    }
}

/// The claim lasts until the last copy is dropped, in any process.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Store {
    claim: Fd,
    pub id: FileId,
    pub read_only: bool,
    #[serde(default)]
    mandatory_locks: bool,
}

/// Turns `UUID=` and its kin into a path, as cryptsetup does.
pub fn locate(device: &Path) -> PathBuf {
    let Some((kind @ ("UUID" | "LABEL" | "PARTUUID" | "PARTLABEL"), value)) =
        device.to_str().and_then(|text| text.split_once('='))
    else {
        return device.to_owned();
    };
    let unquoted = value.strip_prefix('"').and_then(|rest| rest.strip_suffix('"')).unwrap_or(value);
    let mut link = format!("/dev/disk/by-{}/", kind.to_lowercase());
    for character in unquoted.chars() {
        if character.is_ascii()
            && !character.is_ascii_alphanumeric()
            && !"#+-.:=@_".contains(character)
        {
            link += &format!("\\x{:02x}", character as u8);
        } else {
            link.push(if kind.ends_with("UUID") {
                character.to_ascii_lowercase()
            } else {
                character
            });
        }
    }
    link.into()
}

/// Opens a regular file or block device, and refuses anything else before it could block.
pub fn open_disk(path: &Path, write: bool, exclusive: bool) -> Result<File> {
    let kind = match fs::metadata(path) {
        Err(error)
            if matches!(error.kind(), io::ErrorKind::NotFound | io::ErrorKind::NotADirectory) =>
        {
            return Err(Error::Missing(path.into()));
        }
        other => other.doing(path.display())?.file_type(),
    };
    if !kind.is_file() && !kind.is_block_device() {
        return Err(Error::NotADisk(path.into()));
    }
    let flags = if exclusive && kind.is_block_device() { libc::O_EXCL } else { 0 };
    let opened = File::options().read(true).write(write).custom_flags(flags).open(path);
    opened.map_err(|error| match error.kind() {
        io::ErrorKind::ResourceBusy => in_use(path, "is mounted, mapped or open elsewhere"),
        io::ErrorKind::ReadOnlyFilesystem | io::ErrorKind::PermissionDenied if write => {
            Error::NotWritable { path: path.into(), source: error }
        }
        kind => {
            let advice = format!("cannot open {}: check that you may read it", path.display());
            io::Error::new(kind, advice).into()
        }
    })
}

/// A description of its own, which holds none of `store`'s locks.
pub(super) fn reopen_for_reading(store: &File, access: Access) -> io::Result<File> {
    let flags = if access == Access::Direct { libc::O_DIRECT } else { 0 };
    File::options().read(true).custom_flags(flags).open(file::path_of(store))
}

fn in_use(path: &Path, how: &str) -> Error {
    Error::InUse { path: path.into(), how: how.into() }
}

impl Store {
    /// As with cryptsetup, a write-protected device is claimed read-only whatever was asked.
    pub fn claim(path: &Path, read_only: bool) -> Result<Self> {
        Self::take(path, read_only, false)
    }

    /// For a migration's destination, which may open beside its source.
    pub fn claim_incoming(path: &Path, read_only: bool) -> Result<Self> {
        Self::take(path, read_only, true)
    }

    fn take(path: &Path, read_only: bool, incoming: bool) -> Result<Self> {
        let probe = open_disk(path, false, false)?;
        let on_read_only_mount = probe.metadata()?.is_file()
            && fstatvfs(&probe).doing(path.display())?.flags().contains(FsFlags::ST_RDONLY);
        let read_only = read_only || on_read_only_mount || file::is_write_protected(&probe);
        let store = Self::through(open_disk(path, !read_only, true)?, read_only)?;
        let (claim, id) = (store.file(), store.id);
        if let Some(option) = network::local_locks(id).filter(|_| incoming && !read_only) {
            return Err(Error::LocalLocks { path: path.into(), option });
        }
        let lock = || match (incoming && !read_only, locks::has_migratable_volume(claim)?) {
            (true, true) => PRESENCE.try_take(claim, false),
            (false, true) => Ok(false),
            (_, false) => store.place(CLAIM).try_take(claim, !read_only),
        };
        if !lock().doing(format_args!("cannot lock {}", path.display()))? {
            return Err(in_use(path, "is open in ublk-crypt, QEMU or another program"));
        }
        // cryptsetup reaches a file through a loop device, and takes no lock on it.
        if let Some(device) = loop_device_on(id, false) {
            return Err(in_use(path, &format!("backs {}", device.display())));
        }
        if let Some(alias) = busy_alias(id, read_only) {
            let how = format!("has the same bytes as {}, which is open", alias.display());
            return Err(in_use(path, &how));
        }
        Ok(store)
    }

    fn through(file: File, read_only: bool) -> io::Result<Self> {
        let (id, mandatory_locks) = (FileId::of(&file)?, network::has_mandatory_locks(&file));
        Ok(Self { claim: Fd::new(file), id, read_only, mandatory_locks })
    }

    fn place(&self, lock: ByteLock) -> ByteLock {
        locks::placed(lock, self.mandatory_locks)
    }

    /// Otherwise it is always this volume's turn to write.
    fn takes_turns(&self) -> bool {
        !self.read_only && !self.mandatory_locks
    }

    /// Whether any volume has claimed the file, on any host that shares its locks.
    pub fn is_claimed(file: &File) -> io::Result<bool> {
        locks::placed(CLAIM, network::has_mandatory_locks(file)).is_held_by_another(file)
    }

    /// Shares the claim that `holder` has, so that it never lapses.
    pub fn claimed_by(holder: &Process, id: FileId, read_only: bool) -> io::Result<Self> {
        let is_claim = |file: &File| {
            FileId::of(file).ok() == Some(id)
                && locks::placed(CLAIM, network::has_mandatory_locks(file)).is_held_through(file)
        };
        let claim = holder.copy_descriptors()?.into_iter().find(is_claim);
        let claim = claim.ok_or_else(|| io::Error::other("it does not hold the backing store"))?;
        Self::through(claim, read_only)
    }

    pub fn descriptor(&self) -> &Fd {
        &self.claim
    }

    pub fn file(&self) -> &File {
        &self.claim
    }

    pub fn size(&self) -> io::Result<u64> {
        self.claim.size()
    }

    /// The fastest way to serve requests whose offsets and lengths are multiples of `granularity`.
    pub fn best_access(&self, data_offset: u64, granularity: u32) -> Access {
        let in_memory =
            fstatfs(self.file()).is_ok_and(|status| status.filesystem_type() == TMPFS_MAGIC);
        match self.id {
            FileId::File { .. } if in_memory => Access::Inline,
            _ => Access::through_ring(self.direct_alignment(), data_offset, granularity),
        }
    }

    pub fn direct_alignment(&self) -> Option<u32> {
        file::direct_io_alignment(&self.claim)
    }

    pub fn set_access(&self, description: &File, access: Access) -> io::Result<()> {
        let mut flags = OFlag::from_bits_retain(fcntl(description, FcntlArg::F_GETFL)?);
        flags.set(OFlag::O_DIRECT, access == Access::Direct);
        Ok(fcntl(description, FcntlArg::F_SETFL(flags)).map(drop)?)
    }

    /// A description for one queue. Linux reports a writeback error once per description, so a
    /// shared one would let one queue's flush succeed while another's takes the error.
    pub fn open_for_queue(&self, access: Access) -> io::Result<File> {
        let flags = if access == Access::Direct { libc::O_DIRECT } else { 0 };
        let mut options = File::options();
        let own = options
            .read(true)
            .write(!self.read_only)
            .custom_flags(flags)
            .open(file::path_of(self.file()))?;
        // Saves a clock reading on every request. Only the file's owner may ask for it.
        let _ = fcntl(&own, FcntlArg::F_SETFL(OFlag::from_bits_retain(flags | libc::O_NOATIME)));
        Ok(own)
    }

    /// Keeps a successor at the fence until a queue lets go, or its description is closed.
    pub fn hold_fence(&self, description: &File, hold: bool) -> io::Result<()> {
        let attempt = || match hold {
            true => Ok(self.read_only || self.place(FENCE).try_take(description, false)?),
            false => self.place(FENCE).release(description).map(|()| true),
        };
        // A lock server that is busy or restarting is no reason to drop a client.
        wait_until(|| match attempt() {
            Ok(false) => Err(io::ErrorKind::ResourceBusy.into()),
            Err::<_, io::Error>(error) if error.raw_os_error() == Some(libc::ENOLCK) => Ok(false),
            outcome => outcome,
        })
    }

    /// Whether the store's server can take the claim back.
    pub fn is_claim_leased(&self) -> bool {
        matches!(self.id, FileId::File { .. }) && network::has_leased_locks(self.file())
    }

    /// For a leased claim. Linux fails all I/O through a description that has lost a lock, which is
    /// its only sign of the loss. `other` is a newer description, which shows that the store works.
    ///
    /// Taking the claim again would not do: another host may have written and left meanwhile.
    pub fn has_lost_claim(&self, other: &File) -> bool {
        let read = |description: &File| description.read_at(&mut [0], 0);
        // The page cache would answer without asking the server.
        self.set_access(self.file(), Access::Direct).is_ok()
            && read(self.file()).is_err_and(|it| it.raw_os_error() == Some(libc::EIO))
            && read(other).is_ok()
    }

    /// Waits until no earlier queue of this volume can still write, for as long as the store takes.
    pub fn fence(&self) -> io::Result<()> {
        // Another volume gets the turn only after ours have ended, and then the fence is its own.
        wait_until(|| {
            Ok(self.is_fence_clear()?
                || self.takes_turns() && TURN.is_held_by_another(&self.claim)?)
        })
    }

    pub fn is_fence_clear(&self) -> io::Result<bool> {
        Ok(!self.place(FENCE).is_held_by_another(&self.claim)?)
    }

    pub fn try_take_write_turn(&self) -> io::Result<bool> {
        Ok(!self.takes_turns() || TURN.try_take(&self.claim, true)?)
    }

    /// After [`declare_presence`](Self::declare_presence).
    pub fn give_up_write_turn(&self) -> io::Result<()> {
        match self.takes_turns() {
            true => ASKING.release(&self.claim).and_then(|()| TURN.release(&self.claim)),
            false => Ok(()),
        }
    }

    /// Lets a migration's destination open the store, and tells it whether a flush has failed.
    pub fn declare_presence(&self, has_lost_writes: bool) -> io::Result<()> {
        if !self.takes_turns() {
            return Ok(());
        }
        PRESENCE.try_take(&self.claim, false)?;
        if !has_lost_writes {
            return PAST_PRESENCE.release(&self.claim);
        }
        LOST_WRITES.try_take(&self.claim, false)?;
        let gap = ByteLock { len: LOST_WRITES.start - PAST_PRESENCE.start, ..PAST_PRESENCE };
        gap.release(&self.claim)
    }

    /// A whole claim covers the same bytes, but starts earlier.
    pub fn has_another_lost_writes(&self) -> io::Result<bool> {
        Ok(self.takes_turns()
            && LOST_WRITES.start_of_conflict(&self.claim)? == Some(LOST_WRITES.start))
    }

    pub fn ask_for_write_turn(&self, asking: bool) -> io::Result<()> {
        match asking {
            _ if !self.takes_turns() => Ok(()),
            true => ASKING.try_take(&self.claim, false).map(drop),
            false => ASKING.release(&self.claim),
        }
    }

    pub fn is_write_turn_wanted(&self) -> io::Result<bool> {
        Ok(!self.mandatory_locks && ASKING.is_held_by_another(&self.claim)?)
    }

    /// Another host may have written to the store.
    pub fn drop_cache(&self) -> io::Result<()> {
        Ok(posix_fadvise(self.file(), 0, 0, PosixFadviseAdvice::POSIX_FADV_DONTNEED)?)
    }

    /// Flushes a store that is no longer claimed, if `path` still leads to it.
    pub fn flush_unclaimed(path: &Path, id: FileId) -> Result<io::Result<()>> {
        let file = open_disk(path, false, false)?;
        if FileId::of(&file)? != id {
            return Err(io::Error::other(format!("{} is another file now", path.display())).into());
        }
        Ok(Self::through(file, false)?.flush())
    }

    /// Makes durable all that any queue has written. No queue may be running.
    pub fn flush(&self) -> io::Result<()> {
        if !self.read_only {
            self.fence()?;
            self.claim.sync_data()?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn tags_become_udev_links() {
        for (device, path) in [
            ("UUID=AB-cd", "/dev/disk/by-uuid/ab-cd"),
            ("LABEL=\"My d/sk é\"", "/dev/disk/by-label/My\\x20d\\x2fsk\\x20é"),
            ("PARTUUID=01-02", "/dev/disk/by-partuuid/01-02"),
            ("./UUID=x", "./UUID=x"),
        ] {
            assert_eq!(locate(device.as_ref()), Path::new(path));
        }
    }

    #[test]
    fn the_fence_waits_for_a_queue_to_close_its_description() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let store = Store::claim(file.path(), false).unwrap();
        let writer = store.open_for_queue(Access::Buffered).unwrap();
        store.hold_fence(&writer, true).unwrap();
        std::thread::scope(|scope| {
            let fence = scope.spawn(|| store.fence());
            std::thread::sleep(std::time::Duration::from_millis(100));
            assert!(!fence.is_finished());
            drop(writer);
            fence.join().unwrap().unwrap();
        });
    }
}
