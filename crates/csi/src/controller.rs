//! Creating and deleting volumes.
//!
//! A claim needs no key. Its volume stays blank until kubelet stages it and brings the Secret, so
//! that nothing of ours needs the right to read Secrets.

use ublk_crypt::volumes::{self, Catalog, Label, Settings};

use crate::bind;
use crate::driver::{Driver, lock};
use crate::error::{Error, Result};
use crate::proto::volume_content_source::{SnapshotSource, Type, VolumeSource};
use crate::proto::*;
use crate::request::{self, Access, Parameters, least_size};

/// The tags for what a volume was made from.
const FROM_SNAPSHOT: &str = "from-snapshot";
pub const FROM_VOLUME: &str = "from-volume";

struct Source<'a> {
    catalog: &'a Catalog,
    tag: &'static str,
    id: Label,
}

impl Driver {
    pub(crate) fn create_volume(
        &self,
        request: CreateVolumeRequest,
    ) -> Result<CreateVolumeResponse> {
        let id = request::id(&request.name, "name")?;
        let accesses = Access::each(&request.volume_capabilities)?;
        let parameters = Parameters::parse(&request.parameters)?;
        let range = request.capacity_range.unwrap_or_default();
        let source = self.source(request.volume_content_source)?;
        let tags = source.iter().map(|it| (it.tag.to_owned(), it.id.to_string())).collect();
        let key = request::key(&request.secrets)?;
        let nodes = request.accessibility_requirements.unwrap_or_default().requisite;
        if !nodes.is_empty() && !nodes.iter().any(|node| self.is_within(node)) {
            return Err(Error::OtherNode);
        }
        let suits =
            |settings: &Settings| accesses.iter().try_for_each(|it| it.check(&id, settings));

        let volume = lock(&self.volumes, &id)?;
        if self.volumes.contains(&id) {
            let settings = volume.metadata()?.settings;
            let is_same = suits(&settings).is_ok()
                && parameters.describe(&settings)
                && settings.tags == tags
                && range.contains(volume.size()?);
            is_same.then_some(()).ok_or(volumes::Error::Exists(id.clone()))?;
        } else {
            let source = source.map(Source::lock).transpose()?;
            let (fs, least) = match &source {
                Some(source) => (source.metadata()?.settings.filesystem(), source.size()?),
                None => (accesses[0].filesystem(), least_size(accesses[0].filesystem())),
            };
            let size = range.choose(least)?;
            let settings = Settings { tags, ..parameters.settings(size, fs) };
            suits(&settings)?;
            self.check_can_serve(size)?;
            match (&source, &key) {
                (Some(source), key) => volume.snapshot_of(source, settings, key.as_ref()),
                (None, Some(key)) => volume.create(settings, key),
                (None, None) => volume.create_blank(settings),
            }?;
        }
        Ok(CreateVolumeResponse { volume: Some(self.describe_volume(&id)?) })
    }

    pub(crate) fn delete_volume(
        &self,
        request: DeleteVolumeRequest,
    ) -> Result<DeleteVolumeResponse> {
        let volume = lock(&self.volumes, &request::id(&request.volume_id, "volume ID")?)?;
        bind::check_node_unbound(&volume)?;
        volume.remove()?;
        Ok(DeleteVolumeResponse {})
    }

    pub(crate) fn validate_volume_capabilities(
        &self,
        request: ValidateVolumeCapabilitiesRequest,
    ) -> Result<ValidateVolumeCapabilitiesResponse> {
        let id = request::id(&request.volume_id, "volume ID")?;
        let accesses = match Access::each(&request.volume_capabilities) {
            Err(error @ Error::Missing(_)) => return Err(error),
            other => other,
        };
        let settings = self.volumes.metadata(&id)?.settings;
        let checked =
            accesses.and_then(|all| all.iter().try_for_each(|it| it.check(&id, &settings)));
        let confirmed = validate_volume_capabilities_response::Confirmed {
            volume_capabilities: request.volume_capabilities,
            ..Default::default()
        };
        Ok(ValidateVolumeCapabilitiesResponse {
            confirmed: checked.is_ok().then_some(confirmed),
            message: checked.err().map(|error| error.to_string()).unwrap_or_default(),
        })
    }

    pub(crate) fn list_volumes(&self, request: ListVolumesRequest) -> Result<ListVolumesResponse> {
        let entry = |id: &Label| {
            // One that is damaged still exists.
            let bare = |_| Volume { volume_id: id.to_string(), ..Volume::default() };
            let volume = self.describe_volume(id).unwrap_or_else(bare);
            Some(list_volumes_response::Entry { volume: Some(volume), status: None })
        };
        let (entries, next_token) =
            request::page(&self.volumes, &request.starting_token, request.max_entries, entry)?;
        Ok(ListVolumesResponse { entries, next_token })
    }

    pub(crate) fn get_capacity(&self, request: GetCapacityRequest) -> Result<GetCapacityResponse> {
        let is_here = request.accessible_topology.is_none_or(|it| self.is_within(&it));
        let available_capacity = if is_here { self.capacity()? as i64 } else { 0 };
        Ok(GetCapacityResponse { available_capacity, ..Default::default() })
    }

    fn is_within(&self, topology: &Topology) -> bool {
        let mut own = self.topology.segments.iter();
        own.all(|(key, value)| topology.segments.get(key).is_none_or(|wanted| wanted == value))
    }

    fn source(&self, source: Option<VolumeContentSource>) -> Result<Option<Source<'_>>> {
        let (catalog, tag, id) = match source.and_then(|source| source.r#type) {
            Some(Type::Snapshot(it)) => (&self.snapshots, FROM_SNAPSHOT, it.snapshot_id),
            Some(Type::Volume(it)) => (&self.volumes, FROM_VOLUME, it.volume_id),
            None => return Ok(None),
        };
        Ok(Some(Source { catalog, tag, id: request::id(&id, "source ID")? }))
    }

    fn describe_volume(&self, id: &Label) -> Result<Volume> {
        let mut tags = self.volumes.metadata(id)?.settings.tags;
        let snapshot = tags.remove(FROM_SNAPSHOT).map(|snapshot_id| SnapshotSource { snapshot_id });
        let volume = tags.remove(FROM_VOLUME).map(|volume_id| VolumeSource { volume_id });
        let source = snapshot.map(Type::Snapshot).or(volume.map(Type::Volume));
        Ok(Volume {
            volume_id: id.to_string(),
            capacity_bytes: self.volumes.size(id)?.0 as i64,
            content_source: source.map(|source| VolumeContentSource { r#type: Some(source) }),
            accessible_topology: vec![self.topology.clone()],
            volume_context: Default::default(),
        })
    }
}

impl<'a> Source<'a> {
    fn lock(self) -> Result<volumes::VolumeLock<'a>> {
        match self.catalog.contains(&self.id) {
            true => lock(self.catalog, &self.id),
            false => Err(Error::NoSource(self.id)),
        }
    }
}
