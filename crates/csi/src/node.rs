//! Giving volumes to pods. Staging unlocks and mounts a volume, and publishing binds it for one pod.
//!
//! The catalog has its own mount point, so kubelet's staging folder stays empty.

use ublk_crypt::volumes::{Key, VolumeLock};

use crate::bind;
use crate::driver::{Driver, check_kernel, lock};
use crate::error::{Error, Result, log};
use crate::proto::*;
use crate::request::{self, Access};

impl Driver {
    pub(crate) fn node_stage_volume(
        &self,
        request: NodeStageVolumeRequest,
    ) -> Result<NodeStageVolumeResponse> {
        let id = request::id(&request.volume_id, "volume ID")?;
        request::path(&request.staging_target_path, "staging path")?;
        let access = Access::of(request.volume_capability.as_ref())?;
        let volume = lock(&self.volumes, &id)?;
        access.check(&id, &volume.metadata()?.settings)?;
        let was_locked = volume.device()?.is_none();
        stage(&volume, &access, request::key(&request.secrets)?).inspect_err(|_| {
            // Kubelet does not unstage what it failed to stage.
            if was_locked && let Err(error) = volume.detach() {
                log(format_args!("cannot lock {id} again: {error}"));
            }
        })?;
        Ok(NodeStageVolumeResponse {})
    }

    /// The claim may have been deleted first, and kubelet would repeat a failure for ever.
    pub(crate) fn node_unstage_volume(
        &self,
        request: NodeUnstageVolumeRequest,
    ) -> Result<NodeUnstageVolumeResponse> {
        let id = request::id(&request.volume_id, "volume ID")?;
        request::path(&request.staging_target_path, "staging path")?;
        let volume = lock(&self.volumes, &id)?;
        bind::check_node_unbound(&volume)?;
        volume.detach()?;
        Ok(NodeUnstageVolumeResponse {})
    }

    pub(crate) fn node_publish_volume(
        &self,
        request: NodePublishVolumeRequest,
    ) -> Result<NodePublishVolumeResponse> {
        let id = request::id(&request.volume_id, "volume ID")?;
        let target = request::path(&request.target_path, "target path")?;
        let mut access = Access::of(request.volume_capability.as_ref())?;
        bind::check_seen_by_kubelet(target)?;
        access.read_only |= request.readonly;
        if request.volume_context.get("csi.storage.k8s.io/ephemeral").is_some_and(|it| it == "true")
        {
            self.publish_inline(&id, target, &access, request.volume_context)?;
            return Ok(NodePublishVolumeResponse {});
        }
        let volume = lock(&self.volumes, &id)?;
        access.check(&id, &volume.metadata()?.settings)?;
        let device = volume.device()?.ok_or_else(|| Error::NotStaged(id.clone()))?;
        // Kubelet does not stage again for another pod, so this is when a lost keeper can come back.
        if device.needs_key()
            && let Some(key) = request::key(&request.secrets)?
        {
            volume.unlock(&key)?;
        }
        match access.raw {
            true => bind::bind_node(&volume, target, access.read_only),
            false => bind::bind(&volume.mount(&access.options)?, target, access.read_only),
        }?;
        Ok(NodePublishVolumeResponse {})
    }

    pub(crate) fn node_unpublish_volume(
        &self,
        request: NodeUnpublishVolumeRequest,
    ) -> Result<NodeUnpublishVolumeResponse> {
        let id = request::id(&request.volume_id, "volume ID")?;
        let target = request::path(&request.target_path, "target path")?;
        // An inline volume is in no catalog while it is being made.
        let (_persistent, inline) = (lock(&self.volumes, &id)?, lock(&self.inline, &id)?);
        bind::unbind(target)?;
        self.remove_inline(&inline)?;
        Ok(NodeUnpublishVolumeResponse {})
    }

    /// All of it is done here, because only this node has the file.
    pub(crate) fn node_expand_volume(
        &self,
        request: NodeExpandVolumeRequest,
    ) -> Result<NodeExpandVolumeResponse> {
        let id = request::id(&request.volume_id, "volume ID")?;
        request::path(&request.volume_path, "volume path")?;
        let volume = lock(&self.volumes, &id)?;
        let current = volume.size()?;
        let mut range = request.capacity_range.unwrap_or_default();
        range.required_bytes = range.required_bytes.max(current.0 as i64);
        let size = range.choose(current)?;
        self.check_room(size.0 - current.0)?;
        volume.device()?.ok_or_else(|| Error::NotStaged(id.clone()))?;
        match volume.grow(size)? {
            true => Ok(NodeExpandVolumeResponse { capacity_bytes: size.0 as i64 }),
            false => Err(Error::GrowsLater(id)),
        }
    }

    pub(crate) fn node_get_info(&self, _: NodeGetInfoRequest) -> Result<NodeGetInfoResponse> {
        Ok(NodeGetInfoResponse {
            node_id: self.options.node_id.clone(),
            accessible_topology: Some(self.topology.clone()),
            max_volumes_per_node: 0,
        })
    }
}

fn stage(volume: &VolumeLock, access: &Access, key: Option<Key>) -> Result<()> {
    if volume.needs_key()? {
        let key = key.ok_or(Error::NoKey)?;
        check_kernel()?;
        volume.format(&key)?;
        volume.unlock(&key)?;
    }
    match access.raw {
        true => volume.working_device().map(drop),
        false => volume.mount(&access.options).map(drop),
    }?;
    Ok(())
}
