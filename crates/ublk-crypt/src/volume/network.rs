//! How locks differ on network filesystems.

use std::fs::File;

use nix::sys::stat::major;
use nix::sys::statfs::fstatfs;

use crate::sys::file::FileId;
use crate::sys::mounts::Mount;

const NFS: u32 = 0x6969;
const SMB: [u32; 2] = [0xff53_4d42, 0xfe53_4d42];

/// Mount options with which the server never hears of a lock on bytes.
const LOCAL_LOCKS: [&str; 4] = ["nolock", "local_lock=all", "local_lock=posix", "nobrl"];

fn is_one_of(file: &File, kinds: &[u32]) -> bool {
    fstatfs(file).is_ok_and(|status| kinds.contains(&(status.filesystem_type().0 as u32)))
}

/// SMB's locks also keep other descriptions from reading and writing, and cannot be split.
pub(super) fn has_mandatory_locks(file: &File) -> bool {
    is_one_of(file, &SMB)
}

/// An NFS server takes back the locks of a host that it has not heard from for a while.
pub(super) fn has_leased_locks(file: &File) -> bool {
    is_one_of(file, &[NFS])
}

/// The mount of a file that is not on a block device.
fn mount_of(file: FileId) -> Option<Mount> {
    match file {
        FileId::File { device, .. } if major(device) == 0 => {
            Mount::all_of("self").ok()?.into_iter().find(|mount| mount.device == device)
        }
        _ => None,
    }
}

/// Whether a flock, as cryptsetup takes, locks all bytes, and so waits for a volume's claim.
pub fn flock_meets_claim(file: &File) -> bool {
    let Ok(id @ FileId::File { .. }) = FileId::of(file) else { return false };
    // `statfs` on 9p gives the type of the server's own filesystem.
    is_one_of(file, &[NFS, SMB[0], SMB[1]]) || mount_of(id).is_some_and(|it| it.filesystem == "9p")
}

/// The mount option that keeps other hosts from seeing our locks on a file, if it has one.
pub fn local_locks(store: FileId) -> Option<&'static str> {
    let options = mount_of(store)?.options;
    LOCAL_LOCKS.into_iter().find(|option| options.iter().any(|it| it == option))
}

/// What to tell the user of [`local_locks`].
pub fn local_locks_warning(store: FileId) -> Option<String> {
    Some(format!(
        "the backing file is mounted with {}, so nothing keeps another host from opening it too",
        local_locks(store)?
    ))
}
