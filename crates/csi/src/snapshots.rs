//! Snapshots: sparse copies of volumes, which need no key and outlive their sources.

use std::time::SystemTime;

use prost_types::Timestamp;
use ublk_crypt::volumes::{self, HEADER_SIZE, Label, Origin};

use crate::controller::FROM_VOLUME;
use crate::driver::{Driver, lock};
use crate::error::Result;
use crate::proto::*;
use crate::request;

/// The tag for when it was begun.
const TIME: &str = "time";

impl Driver {
    pub(crate) fn create_snapshot(
        &self,
        request: CreateSnapshotRequest,
    ) -> Result<CreateSnapshotResponse> {
        let id = request::id(&request.name, "name")?;
        let source_id = request::id(&request.source_volume_id, "source volume ID")?;
        let copy = lock(&self.snapshots, &id)?;
        if !self.snapshots.contains(&id) {
            let source = lock(&self.volumes, &source_id)?;
            let mut settings = source.metadata()?.settings;
            // How much more it takes is not known until it is made.
            self.check_room(HEADER_SIZE)?;
            if let Origin::Created(format) = &mut settings.origin {
                format.sparse = true;
            }
            let now = Timestamp::from(SystemTime::now()).to_string();
            settings.tags =
                [(FROM_VOLUME.into(), source_id.to_string()), (TIME.into(), now)].into();
            copy.snapshot_of(&source, settings, None)?;
        }
        match self.describe_snapshot(&id)? {
            it if it.source_volume_id == *source_id => {
                Ok(CreateSnapshotResponse { snapshot: Some(it) })
            }
            _ => Err(volumes::Error::Exists(id).into()),
        }
    }

    pub(crate) fn delete_snapshot(
        &self,
        request: DeleteSnapshotRequest,
    ) -> Result<DeleteSnapshotResponse> {
        lock(&self.snapshots, &request::id(&request.snapshot_id, "snapshot ID")?)?.remove()?;
        Ok(DeleteSnapshotResponse {})
    }

    pub(crate) fn list_snapshots(
        &self,
        request: ListSnapshotsRequest,
    ) -> Result<ListSnapshotsResponse> {
        let matches = |wanted: &str, found: &str| wanted.is_empty() || wanted == found;
        let entry = |id: &Label| {
            let snapshot = self.describe_snapshot(id).ok()?;
            let is_wanted = matches(&request.snapshot_id, id)
                && matches(&request.source_volume_id, &snapshot.source_volume_id);
            is_wanted.then_some(list_snapshots_response::Entry { snapshot: Some(snapshot) })
        };
        let (entries, next_token) =
            request::page(&self.snapshots, &request.starting_token, request.max_entries, entry)?;
        Ok(ListSnapshotsResponse { entries, next_token })
    }

    fn describe_snapshot(&self, id: &Label) -> Result<Snapshot> {
        let mut tags = self.snapshots.metadata(id)?.settings.tags;
        Ok(Snapshot {
            snapshot_id: id.to_string(),
            source_volume_id: tags.remove(FROM_VOLUME).unwrap_or_default(),
            size_bytes: self.snapshots.size(id)?.0 as i64,
            creation_time: tags.get(TIME).and_then(|time| time.parse().ok()),
            ready_to_use: true,
            group_snapshot_id: String::new(),
        })
    }
}
