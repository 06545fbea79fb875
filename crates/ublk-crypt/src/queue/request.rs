//! What a front end may ask for, and the checks that keep it inside the data segment.

use std::sync::atomic::Ordering::Relaxed;

use nix::errno::Errno;

use crate::volume::{Kind, Volume};

/// Requests are counted in these, whatever the volume's sector size.
pub const SECTOR: u64 = 512;

/// Names a request while it is in flight. The front end picks it, below the queue's depth.
pub type Tag = u16;

pub type Outcome = Result<(), Errno>;

/// Nothing that the store had has been lost, and the same write can succeed later.
pub fn is_out_of_space(error: Errno) -> bool {
    matches!(error, Errno::ENOSPC | Errno::EDQUOT)
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Op {
    #[default]
    Read,
    Write,
    WriteZeroes,
    Flush,
    Discard,
}

impl Op {
    pub(super) fn kind(self) -> Kind {
        match self {
            Self::Read => Kind::Read,
            Self::Write | Self::WriteZeroes => Kind::Write,
            Self::Flush => Kind::Flush,
            Self::Discard => Kind::Discard,
        }
    }
}

/// A request as a client made it. Nothing in it is trusted.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Request {
    pub op: Op,
    pub sector: u64,
    /// In bytes.
    pub len: u64,
    /// A write that must be durable when it completes.
    pub durable: bool,
}

/// A position inside the data segment. Only [`Request::check`] makes one.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct DataOffset(u64);

impl DataOffset {
    /// Moves on within the checked request.
    pub fn after(self, bytes: u64) -> Self {
        Self(self.0 + bytes)
    }

    pub fn for_cipher(self) -> u64 {
        self.0
    }

    pub fn in_store(self, volume: &Volume) -> u64 {
        volume.geometry.data_offset + self.0
    }
}

impl Request {
    pub const FLUSH: Self = Self { op: Op::Flush, sector: 0, len: 0, durable: false };

    #[inline]
    pub(super) fn check(&self, volume: &Volume) -> Result<DataOffset, Errno> {
        let offset = self.sector.checked_mul(SECTOR).ok_or(Errno::EINVAL)?;
        let inside = offset.checked_add(self.len).is_some_and(|end| end <= volume.shared.size());
        match self.op {
            _ if volume.shared.halted.load(Relaxed) => Err(Errno::EIO),
            _ if !inside || !self.len.is_multiple_of(SECTOR) => Err(Errno::EINVAL),
            Op::Write | Op::WriteZeroes | Op::Discard if volume.policy.read_only => {
                Err(Errno::EROFS)
            }
            Op::Discard if !volume.policy.allow_discards => Err(Errno::EOPNOTSUPP),
            _ => Ok(DataOffset(offset)),
        }
    }
}
