//! A volume's usage and health. Neither takes a lock or waits for I/O.

use nix::sys::statvfs::statvfs;
use ublk_crypt::daemon::{State, VolumeInfo, registry};
use ublk_crypt::error::IoContext;
use ublk_crypt::volumes::{Catalog, Label};

use crate::bind;
use crate::driver::Driver;
use crate::error::{Error, Result};
use crate::proto::volume_usage::Unit;
use crate::proto::*;
use crate::request;

/// `None` if the volume is locked.
pub fn unlocked(catalog: &Catalog, id: &Label) -> Result<Option<VolumeInfo>> {
    Ok(catalog.device(id)?.map(|device| registry::find(&device.name)).transpose()?.flatten())
}

/// Why its I/O waits or fails, or whatever else is wrong.
pub fn trouble(volume: &VolumeInfo) -> Option<String> {
    match (volume.state(), volume.reason()) {
        (State::Active, reason) => reason,
        (state, Some(reason)) => Some(format!("{state}: {reason}")),
        (state, None) => Some(state.to_string()),
    }
}

impl Driver {
    pub(crate) fn node_get_volume_stats(
        &self,
        request: NodeGetVolumeStatsRequest,
    ) -> Result<NodeGetVolumeStatsResponse> {
        let id = request::id(&request.volume_id, "volume ID")?;
        let path = request::path(&request.volume_path, "volume path")?;
        let catalog = self.catalog_of(&id);
        let is_raw = catalog.metadata(&id)?.settings.is_raw();
        if !bind::is_mount_point(path)? {
            return Err(Error::NotPublished(path.into()));
        }
        let usage = |unit: Unit, [total, used, available]: [u64; 3]| VolumeUsage {
            unit: unit.into(),
            total: total as i64,
            used: used as i64,
            available: available as i64,
        };
        let volume = unlocked(catalog, &id)?;
        let usage = match is_raw {
            true => vec![usage(Unit::Bytes, [volume.as_ref().map_or(0, VolumeInfo::size), 0, 0])],
            false => {
                let it = statvfs(path).doing(path.display())?;
                let blocks = [it.blocks(), it.blocks() - it.blocks_free(), it.blocks_available()];
                let inodes = [it.files(), it.files() - it.files_free(), it.files_available()];
                let bytes = blocks.map(|count| count * it.fragment_size());
                vec![usage(Unit::Bytes, bytes), usage(Unit::Inodes, inodes)]
            }
        };
        let closed = || Some("it was closed by force; restart the pod".to_owned());
        let trouble = volume.as_ref().map_or_else(closed, trouble);
        let condition = VolumeCondition {
            abnormal: trouble.is_some(),
            message: trouble.unwrap_or("active".into()),
        };
        Ok(NodeGetVolumeStatsResponse { usage, volume_condition: Some(condition) })
    }

    /// Every volume that is unlocked.
    pub(crate) fn open_volumes(&self) -> Result<Vec<(Label, VolumeInfo)>> {
        let mut open = Vec::new();
        for catalog in [&self.volumes, &self.inline] {
            // One that is being closed or is damaged must not hide the others.
            let find = |id| unlocked(catalog, &id).ok().flatten().map(|volume| (id, volume));
            open.extend(catalog.list()?.into_iter().filter_map(find));
        }
        Ok(open)
    }
}
