//! The locks on a store. They belong to descriptions, so processes share them, and NFS enforces them.
//!
//! ```text
//! byte    0        1        2         3 to 2^39    2^40 and on
//!         FENCE    |------------------- CLAIM -------------------|
//!                  TURN     ASKING    PRESENCE     LOST_WRITES
//! ```
//!
//! A volume starts with all of the claim, which proves it alone. One that can migrate then keeps only
//! a shared presence, which still keeps out all but its destination, and holds the turn as it writes.

use std::fs::File;
use std::io;

use crate::sys::file::ByteLock;

/// Held by every description that a ring writes to. The kernel keeps those open until the last
/// write has landed, which can be well after their process is gone.
pub(super) const FENCE: ByteLock = ByteLock { start: 0, len: 1 };
/// Held shared by readers. QEMU's image locks fall in this range too.
pub(super) const CLAIM: ByteLock = ByteLock { start: 1, len: 0 };
pub(super) const TURN: ByteLock = ByteLock { start: 1, len: 1 };
pub(super) const ASKING: ByteLock = ByteLock { start: 2, len: 1 };
pub(super) const PRESENCE: ByteLock = ByteLock { start: 3, len: 1 << 39 };
pub(super) const PAST_PRESENCE: ByteLock =
    ByteLock { start: PRESENCE.start + PRESENCE.len, len: 0 };
/// Held shared by a volume whose flush has failed, so that its destination's flushes fail too.
pub(super) const LOST_WRITES: ByteLock = ByteLock { start: 1 << 40, len: 0 };

/// Where locks are mandatory they all lie far past the data, and a volume keeps its whole claim.
pub(super) fn placed(lock: ByteLock, mandatory: bool) -> ByteLock {
    ByteLock { start: lock.start + (i64::from(mandatory) << 62), ..lock }
}

/// Whether another volume, which can migrate, has the store open for writing.
pub(super) fn has_migratable_volume(file: &File) -> io::Result<bool> {
    let first_of_presence = ByteLock { len: 1, ..PRESENCE };
    Ok(first_of_presence.start_of_conflict(file)?.is_some_and(|start| start > CLAIM.start))
}
