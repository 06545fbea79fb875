//! What the keeper holds of its volume. A task takes a copy to its thread.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use crate::daemon::directory::VolumeLock;
use crate::daemon::error::{Error, Result};
use crate::daemon::log::log;
use crate::daemon::record::Record;
use crate::error::IoContext;
use crate::volume::{self, ReencryptionGuard, Shared, Store};

#[derive(Clone)]
pub struct OpenVolume {
    pub record: Record,
    pub lock: VolumeLock,
    pub store: Store,
    pub guard: Option<ReencryptionGuard>,
    pub shared: Arc<Shared>,
}

impl OpenVolume {
    pub fn log(&self, message: impl std::fmt::Display) {
        log(format_args!("{}: {message}", self.record.name));
    }

    /// No server may be running.
    pub fn flush(&self) -> Result<()> {
        let flushed = self.store.flush();
        self.shared.flush_failed.fetch_or(flushed.is_err(), Relaxed);
        Ok(flushed.doing("its last writes did not reach the backing store")?)
    }

    /// The size that the store has room for.
    pub fn possible_size(&self) -> Result<u64> {
        let Record { geometry, properties, location, .. } = &self.record;
        let size =
            geometry.size_in(self.store.size()?).map_err(volume::Error::at(&location.device))?;
        let size = size - size % u64::from(properties.logical_block_size);
        match size.min(self.shared.size()) < properties.size {
            true => Err(Error::Shrunk),
            false => Ok(size),
        }
    }

    pub fn grow_to(&self, size: u64) -> Result<()> {
        // Requests past the old end may come as soon as anyone is told.
        let old = self.shared.size.swap(size, Relaxed);
        Ok(self
            .record
            .endpoint
            .resize(size)
            .inspect_err(|_| self.shared.size.store(old, Relaxed))?)
    }
}
