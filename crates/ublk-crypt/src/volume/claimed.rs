//! A volume that is ours alone and fit to serve, but not yet unlocked.

use std::borrow::Borrow;
use std::path::Path;
use std::sync::atomic::Ordering::Relaxed;

use serde::{Deserialize, Serialize};
use xts_engine::Backend;

use super::error::{Error, Result};
use super::geometry::Geometry;
use super::guard::ReencryptionGuard;
use super::header;
use super::shared::Shared;
use super::store::{Store, locate};
use super::unlocked::{Policy, Volume};
use crate::luks::{Header, Reencryption, VolumeKey};
use crate::sys::ExactPath;
use crate::sys::file::FileId;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Location {
    pub device: ExactPath,
    /// Only if it is not on the device.
    pub header: Option<ExactPath>,
}

impl Location {
    pub fn new(device: &Path, header: Option<&Path>) -> Result<Self> {
        let resolve = |path| ExactPath::absolute(&locate(path));
        let device = resolve(device)?;
        let elsewhere = |header: &ExactPath| {
            FileId::at(header).is_none_or(|id| Some(id) != FileId::at(&device))
        };
        Ok(Self { header: header.map(resolve).transpose()?.filter(elsewhere), device })
    }

    pub fn header_path(&self) -> &Path {
        self.header.as_ref().unwrap_or(&self.device)
    }

    /// Where the data is and how large, in a store of `store_size` bytes.
    pub fn measure(&self, header: &Header, store_size: u64) -> Result<(Geometry, u64)> {
        let geometry =
            Geometry::new(header, self.header.is_some()).map_err(Error::at(self.header_path()))?;
        Ok((geometry, geometry.size_in(store_size).map_err(Error::at(&self.device))?))
    }
}

pub struct Claimed {
    pub store: Store,
    pub guard: Option<ReencryptionGuard>,
    pub header: Header,
    pub geometry: Geometry,
    pub size: u64,
}

impl Claimed {
    /// Also waits for the writes of any earlier server.
    pub fn open(location: &Location, read_only: bool) -> Result<Self> {
        let claimed = Self::of(Store::claim(&location.device, read_only)?, location)?;
        claimed.store.fence()?;
        Ok(claimed)
    }

    pub fn of(store: Store, location: &Location) -> Result<Self> {
        // The header names the guard, and can be trusted not to start moving only once we hold it.
        let guard = ReencryptionGuard::take(&header::describe(location.header_path())?)?;
        let header = header::read(location.header_path())?;
        let (geometry, size) = location.measure(&header, store.size()?)?;
        if header.reencryption == Some(Reencryption::Pending) && guard.is_none() {
            return Err(Error::UnguardedReencryption);
        }
        Ok(Self { store, guard, header, geometry, size })
    }

    /// For use in this process alone.
    pub fn unlock(&self, key: impl Borrow<VolumeKey>) -> Result<Volume> {
        let shared = Shared::private()?;
        shared.size.store(self.size, Relaxed);
        let policy = Policy { read_only: self.store.read_only, allow_discards: false };
        let store = self.store.clone();
        Volume::new(store, self.geometry, policy, shared, key.borrow(), Backend::fastest())
    }
}
