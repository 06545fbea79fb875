//! Opening a volume, or giving a new keeper to one whose keeper has died.

use std::fs::File;
use std::path::PathBuf;
use std::time::Duration;

use nix::sys::resource::{Resource, getrlimit, setrlimit};

pub use super::abandoned::check_not_abandoned;
use super::container::Host;
use super::directory::VolumeLock;
use super::error::{Error, Result};
use super::lifecycle::Phase;
use super::messages::Handoff;
use super::name::Name;
use super::record::Record;
use super::{abandoned, launch, registry};
use crate::error::IoContext;
pub use crate::frontend::EndpointSpec;
use crate::frontend::{Clients, Properties, Tuning};
use crate::luks::{Header, VolumeKey};
use crate::sys::file::FileId;
use crate::sys::process::has_own_pid_namespace;
use crate::sys::retry_until_ok;
use crate::volume::{
    Access, Claimed, Location, PartitionTable, Policy, Shared, Store, Topology, header,
};

#[derive(Clone)]
pub struct Plan {
    pub name: Name,
    pub location: Location,
    pub policy: Policy,
    pub logical_block_size: Option<u32>,
    pub tuning: Tuning,
    pub endpoint: EndpointSpec,
    /// The destination of a live migration, which opens beside its source.
    pub incoming: bool,
    /// This process becomes the keeper.
    pub foreground: bool,
}

/// Returns the path that clients open, once it works.
pub fn open<E: From<Error>>(
    plan: Plan,
    unlock: impl FnOnce(&Header) -> Result<VolumeKey, E>,
) -> Result<PathBuf, E> {
    plan.tuning.check().map_err(Error::from)?;
    let must_outlive_container = plan.endpoint.can_hang_host();
    if must_outlive_container && has_own_pid_namespace() {
        return Err(Error::TiedToContainer("share the host's PID namespace (--pid=host)").into());
    }
    let Some(host) = Host::around_container() else { return open_here(&plan, None, unlock) };
    let moved = match plan.as_seen_by(&host) {
        Ok(moved) => moved,
        Err(error) if must_outlive_container => return Err(error.into()),
        Err(_) => return open_here(&plan, None, unlock),
    };
    // The key may be in one of the container's files.
    let key = unlock(&header::read(plan.location.header_path()).map_err(Error::from)?)?;
    let unlocked = |header: &Header| Ok::<_, Error>(header.check_volume_key(key.into_secret())?);
    Ok(match abandoned::move_to(&host) {
        Ok(program) => open_here(&moved, Some(program), unlocked),
        Err(error) if must_outlive_container => Err(error),
        Err(_) => open_here(&plan, None, unlocked),
    }?)
}

impl Plan {
    fn claim_store(&self, read_only: bool) -> Result<Store> {
        let device = &self.location.device;
        Ok(match self.incoming {
            // A source that has only just opened has yet to make room.
            true => {
                retry_until_ok(Duration::from_secs(1), || Store::claim_incoming(device, read_only))
            }
            false => Store::claim(device, read_only),
        }?)
    }

    fn as_seen_by(&self, host: &Host) -> Result<Self> {
        if !host.is_within_reach() {
            return Err(Error::TiedToContainer("let it leave the container (--privileged)"));
        }
        let mut plan = self.clone();
        plan.location.device = host.path_to(&self.location.device)?;
        plan.location.header =
            self.location.header.as_deref().map(|it| host.path_to(it)).transpose()?;
        plan.endpoint.map_folder(|folder| host.path_to(folder))?;
        Ok(plan)
    }
}

/// `moved_program` is given by a process that has left its container.
fn open_here<E: From<Error>>(
    plan: &Plan,
    moved_program: Option<File>,
    unlock: impl FnOnce(&Header) -> Result<VolumeKey, E>,
) -> Result<PathBuf, E> {
    check_not_abandoned(&plan.location.device, Some(&plan.name))?;
    let (mut handoff, key) = match registry::find(&plan.name)? {
        Some(volume) if volume.keeper_alive => {
            return Err(Error::NameTaken(plan.name.clone()).into());
        }
        Some(volume) if abandoned::is_awaited(&volume.record)? => {
            let key = unlock(&check_same_volume(plan, &volume.record)?)?;
            (reopen(plan, &volume.record.fingerprint)?, key)
        }
        _ => {
            let claimed = claim(plan)?;
            let key = unlock(&claimed.header)?;
            (create(plan, claimed, &key)?, key)
        }
    };
    let (path, is_new) = (handoff.record.path(), handoff.record.phase == Phase::Opening);
    handoff.leave_control_groups = moved_program.is_some();
    // Dropped last, so that its file goes if the keeper does not start.
    let _guard = handoff.guard.clone();
    let start = || {
        let program = moved_program.map_or_else(|| File::open(launch::THIS_PROGRAM), Ok)?;
        match plan.foreground {
            true => Err(launch::become_keeper(&program, handoff, &mut Some(key))),
            false => launch::keeper(&program, handoff, &key),
        }
    };
    if let Err(error) = start() {
        // A keeper that gives up clears up after itself, but one that is killed cannot.
        if is_new && registry::find(&plan.name)?.is_some_and(|it| it.record.phase == Phase::Opening)
        {
            let _ = abandoned::close(&plan.name, true);
        }
        return Err(error.into());
    }
    Ok(path)
}

/// All that can be refused before a passphrase is typed.
fn claim(plan: &Plan) -> Result<Claimed> {
    let store = plan.claim_store(plan.policy.read_only)?;
    let claimed = Claimed::of(store, &plan.location)?;
    if plan.logical_block_size.is_some_and(|block| !claimed.size.is_multiple_of(block.into())) {
        return Err(Error::PartialBlock);
    }
    lift_file_size_limit(&claimed)?;
    Ok(claimed)
}

/// The volume's processes inherit the limit.
fn lift_file_size_limit(claimed: &Claimed) -> Result<()> {
    let (_, limit) = getrlimit(Resource::RLIMIT_FSIZE)?;
    setrlimit(Resource::RLIMIT_FSIZE, limit, limit)?;
    let is_limited = matches!(claimed.store.id, FileId::File { .. }) && !claimed.store.read_only;
    let written = if is_limited { claimed.geometry.data_offset + claimed.size } else { 0 };
    match limit >= written.max(Shared::FILE_SIZE) {
        true => Ok(()),
        false => Err(Error::FileSizeLimit(limit)),
    }
}

/// With any other block size than its GPT's, a disk shows no partitions.
fn block_size_of(claimed: &Claimed, key: &VolumeKey) -> Result<u32> {
    Ok(match PartitionTable::read(&claimed.unlock(key)?) {
        Some(PartitionTable::Gpt { block_size })
            if claimed.size.is_multiple_of(block_size.into()) =>
        {
            block_size
        }
        _ => claimed.geometry.sector_size,
    })
}

fn create(plan: &Plan, claimed: Claimed, key: &VolumeKey) -> Result<Handoff> {
    let Claimed { store, header, geometry, size, .. } = &claimed;
    let logical_block_size =
        plan.logical_block_size.map_or_else(|| block_size_of(&claimed, key), Ok)?;
    let access = store.best_access(geometry.data_offset, logical_block_size);
    let topology = Topology::of(store.id, geometry.data_offset);
    let wants_discards =
        plan.policy.allow_discards || header.flags.iter().any(|flag| flag == "allow-discards");
    let fingerprint = header.check_supported()?.value.clone();
    let store_fingerprint = match plan.location.header {
        Some(_) => header::describe(&plan.location.device)
            .ok()
            .and_then(|it| it.fingerprints.into_iter().next()),
        None => Some(fingerprint.clone()),
    };
    let properties = Properties {
        size: *size,
        logical_block_size,
        physical_block_size: logical_block_size
            .max(geometry.sector_size)
            .max(topology.physical_block_size),
        volatile_cache: !topology.write_through || access != Access::Direct,
        policy: Policy {
            read_only: store.read_only,
            allow_discards: wants_discards && topology.can_discard,
        },
        hints: topology.hints,
    };

    let lock = registry::lock(&plan.name)?;
    abandoned::clear_remains(&lock, &plan.name)?;
    let prepare = || {
        lock.reset_counters(*size)?;
        lock.directory.shared()?.set_client_away(plan.incoming);
        Ok::<_, Error>((plan.tuning.engine()?, plan.endpoint.create(properties, &plan.tuning)?))
    };
    let (engine, (endpoint, mut clients)) = prepare().inspect_err(|_| lock.remove())?;
    let record = Record {
        name: plan.name.clone(),
        location: plan.location.clone(),
        store: store.id,
        uuid: header.uuid.clone(),
        fingerprint,
        store_fingerprint,
        key_bits: 8 * key.len(),
        geometry: *geometry,
        properties,
        pending_size: None,
        access,
        tuning: plan.tuning.clone(),
        engine: engine.name().to_owned(),
        endpoint,
        phase: Phase::Opening,
        trouble: None,
        clients: Vec::new(),
        deferred_close: false,
        opened_without_keyslot: !header.has_keyslot(),
        standby: None,
        recovering: false,
        keeper_pid: None,
        server_pid: None,
    };
    if let Err(error) = lock.save(&record).doing("cannot write to the runtime directory") {
        clients.close();
        let _ = abandoned::tear_down(&record, None);
        lock.remove();
        return Err(error.into());
    }
    Ok(handoff(record, lock, claimed, clients))
}

fn cannot_reopen(plan: &Plan, why: impl Into<String>) -> Error {
    Error::CannotReopen { name: plan.name.clone(), why: why.into() }
}

fn check_same_volume(plan: &Plan, record: &Record) -> Result<Header> {
    let header = header::read(plan.location.header_path())?;
    let same_key = header.check_supported()?.value == record.fingerprint;
    if !same_key || FileId::at(&plan.location.device) != Some(record.store) {
        let device = record.location.device.display();
        return Err(cannot_reopen(plan, format!("it was another volume, on {device}")));
    }
    if !plan.endpoint.describes(&record.endpoint)
        || plan.policy.read_only && !record.properties.policy.read_only
    {
        return Err(cannot_reopen(plan, "it was opened with other options"));
    }
    record.endpoint.check_servable()?;
    match record.phase {
        Phase::Failed => Err(cannot_reopen(plan, "it had failed")),
        _ => Ok(header),
    }
}

/// A server that still runs is left running. The new keeper replaces it as it would in a refresh.
fn reopen(plan: &Plan, unlocked: &[u8]) -> Result<Handoff> {
    let lock = registry::lock(&plan.name)?;
    // Anything may have happened while the passphrase was typed.
    let mut record = registry::get(&plan.name).inspect_err(|_| lock.remove())?.record;
    if record.fingerprint != unlocked {
        return Err(Error::OtherVolume);
    }
    check_same_volume(plan, &record)?;
    let read_only = record.properties.policy.read_only;
    let store = match lock.running_server(&record)? {
        Some(_) if !record.endpoint.clients_outlive_keeper() => {
            return Err(cannot_reopen(
                plan,
                "its server still has a client, which would be cut off",
            ));
        }
        Some(server) => Store::claimed_by(&server, record.store, read_only).doing(format_args!(
            "cannot share the claim of the running server; kill process {} and try again",
            server.pid
        ))?,
        // The kernel can close a server's files a moment after it has ended.
        None => retry_until_ok(Duration::from_secs(1), || plan.claim_store(read_only))?,
    };
    let claimed = Claimed::of(store, &plan.location)?;
    if claimed.geometry != record.geometry || claimed.size < record.properties.size {
        return Err(cannot_reopen(plan, "its data has moved or shrunk"));
    }
    lift_file_size_limit(&claimed)?;
    let (endpoint, clients) = plan.endpoint.reopen(record.endpoint, record.properties)?;
    record.tuning = plan.tuning.clone().over(record.tuning);
    (record.endpoint, record.location) = (endpoint, plan.location.clone());
    (record.phase, record.deferred_close) = (Phase::Recovering, false);
    Ok(handoff(record, lock, claimed, clients))
}

fn handoff(record: Record, lock: VolumeLock, claimed: Claimed, clients: Clients) -> Handoff {
    let Claimed { store, guard, .. } = claimed;
    Handoff {
        record,
        lock,
        store,
        guard,
        clients,
        requester: None,
        deferred_close: false,
        key_checksum: None,
        leave_control_groups: false,
        refresh: None,
    }
}
