//! What the keeper holds of its volume. A task takes a copy to its thread.

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use memmap2::MmapRaw;

use crate::daemon::directory::VolumeLock;
use crate::daemon::error::{Error, Result};
use crate::daemon::lifecycle::Shutdown;
use crate::daemon::log::log;
use crate::daemon::record::Record;
use crate::daemon::{container, server, systemd};
use crate::error::IoContext;
use crate::frontend::Activity;
use crate::volume::{self, ForeignWrites, ReencryptionGuard, Shared, Store};

#[derive(Clone)]
pub struct OpenVolume {
    pub record: Record,
    pub lock: VolumeLock,
    pub store: Store,
    pub guard: Option<ReencryptionGuard>,
    pub shared: Arc<Shared>,
    pub foreign_writes: Arc<ForeignWrites>,
    /// The files in the runtime directory, while the volume holds swap.
    pub pinned: Option<Arc<Vec<MmapRaw>>>,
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

    /// Ends in an error while the turn is still this volume's.
    pub fn offer_write_turn(&self, activity: Activity) -> Result<()> {
        let given_up = server::offer_write_turn(&self.store, &self.shared, activity, || {})?;
        given_up.then_some(()).ok_or(Error::TryAgain)
    }

    /// Nothing else stops an array or a logical volume until every unit has stopped, ours included.
    pub fn dismantle(&self) -> Option<Shutdown> {
        if !self.record.endpoint.serves_kernel() {
            return Some(Shutdown::NotBegun);
        }
        let (shutdown, stack) = (systemd::shutdown()?, self.record.endpoint.stack());
        if shutdown == Shutdown::AwaitsVolumes {
            // systemd tries once, and fails if a loop device was still using a file there.
            stack.unmount_unused();
        }
        if shutdown != Shutdown::NotBegun {
            stack.remove_unused_layers();
        }
        Some(shutdown)
    }

    pub fn release_server(&self, server: u32) -> Result<()> {
        let synced = self.record.endpoint.stack().sync(Path::to_owned);
        Ok(container::leave_control_groups(server).and(synced)?)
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
