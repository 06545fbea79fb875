//! Opening a volume, or resuming one whose keeper has died.

use std::path::{Path, PathBuf};
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use super::messages::Handoff;
use super::registry::{self, Entry, VolumeInfo};
use super::{Endpoint, Name, Phase, Record, Tuning, launch, teardown};
use crate::failure::{Exit, Result};
use crate::frontend::Properties;
use crate::frontend::ublk::{self, DiskState, Shape};
use crate::frontend::vhost_user::SocketSpec;
use crate::luks::{Header, VolumeKey};
use crate::queue::SECTOR;
use crate::sys::file::FileId;
use crate::sys::retry_until_ok;
use crate::volume::{Claimed, Location, MAX_THREADS, Policy, header};

pub enum Frontend {
    Ublk { id: Option<u32>, max_request: Option<u32>, recovery: bool },
    VhostUser(SocketSpec),
}

pub struct Plan {
    pub name: Name,
    pub location: Location,
    pub policy: Policy,
    pub logical_block_size: Option<u32>,
    pub tuning: Tuning,
    pub frontend: Frontend,
    /// This process becomes the keeper.
    pub foreground: bool,
}

/// Returns the path that clients open, once it works.
pub fn open(plan: Plan, unlock: impl FnOnce(&Header) -> Result<VolumeKey>) -> Result<PathBuf> {
    plan.tuning.check()?;
    let (mut handoff, key) = match abandoned(&plan)? {
        Some(found) => resume(&plan, found.record, unlock)?,
        None => fresh(&plan, unlock)?,
    };
    handoff.key_checksum = Some(key.checksum());
    if plan.foreground {
        return Err(launch::become_keeper(launch::THIS_PROGRAM.as_ref(), &handoff, &mut Some(key)));
    }
    let path = handoff.record.path();
    // Dropped last, so that its file goes if the keeper does not start.
    let _guard = handoff.guard.clone();
    launch::keeper(handoff, &key)?;
    Ok(path)
}

/// Refuses a store whose volume, other than `except`, has lost its processes and so its claim. The
/// requests that it had in flight would be replayed over whatever was written meanwhile.
pub fn check_not_abandoned(device: &Path, except: Option<&Name>) -> Result<()> {
    let store = FileId::at(device);
    // With no runtime directory there is no such volume.
    for VolumeInfo { record, keeper_alive, .. } in registry::all().unwrap_or_default() {
        if Some(&record.name) != except
            && Some(record.store) == store
            && !keeper_alive
            && awaited(&record)?
        {
            let name = &record.name;
            return Err(Exit::Busy.because(format_args!(
                "the device is in use by {name}, whose keeper died; open it under that name, or `close --force {name}`"
            )));
        }
    }
    Ok(())
}

/// The volume of this name, if its keeper is dead and clients may still be waiting for it.
fn abandoned(plan: &Plan) -> Result<Option<VolumeInfo>> {
    check_not_abandoned(&plan.location.device, Some(&plan.name))?;
    match registry::find(&plan.name)? {
        Some(found) if found.keeper_alive => Err(registry::name_taken(&plan.name)),
        Some(found) if awaited(&found.record)? => Ok(Some(found)),
        _ => Ok(None),
    }
}

fn awaited(record: &Record) -> Result<bool> {
    Ok(match record.disk() {
        Some(disk) => disk.state()? == DiskState::Started,
        None => record.phase != Phase::Opening,
    })
}

fn fresh(
    plan: &Plan,
    unlock: impl FnOnce(&Header) -> Result<VolumeKey>,
) -> Result<(Handoff, VolumeKey)> {
    let claimed = Claimed::open(&plan.location, plan.policy.read_only)?;
    let mut record = describe(plan, &claimed)?;
    let key = unlock(&claimed.header)?;
    record.key_bits = 8 * key.len();
    if let Frontend::Ublk { .. } = plan.frontend {
        ublk::check_driver()?;
    }
    let entry = Entry::take(&plan.name)?;
    if let Some(remains) = registry::find(&plan.name)? {
        if awaited(&remains.record)? {
            return Err(registry::name_taken(&plan.name));
        }
        teardown::remove_endpoint(
            &remains.record,
            teardown::orphan(&entry, &remains.record).as_ref(),
            None,
        )?;
    }
    entry.reset_counters()?;
    entry.folder.shared()?.size.store(claimed.size, Relaxed);
    Ok((handoff(record, entry, claimed), key))
}

fn describe(plan: &Plan, claimed: &Claimed) -> Result<Record> {
    let Claimed { store, header, geometry, size, .. } = claimed;
    let logical_block_size = plan.logical_block_size.unwrap_or(geometry.sector_size);
    if !size.is_multiple_of(logical_block_size.into()) {
        return Err(Exit::Invalid
            .because("the volume is not a whole number of blocks; change --logical-block-size"));
    }
    let (endpoint, granularity) = match &plan.frontend {
        Frontend::Ublk { .. }
            if plan.tuning.queues.is_some_and(|queues| usize::from(queues) > MAX_THREADS) =>
        {
            return Err(Exit::Invalid.because(format_args!(
                "a ublk device has at most {MAX_THREADS} queues; lower --queues"
            )));
        }
        Frontend::Ublk { id, max_request, .. } => {
            let shape = Shape::plan(
                plan.tuning.queues,
                plan.tuning.depth,
                *max_request,
                &plan.tuning.cpus()?,
            );
            (Endpoint::NewUblk { id: *id, shape }, logical_block_size)
        }
        // A client may ignore the block size.
        Frontend::VhostUser(socket) => (Endpoint::VhostUser(socket.clone()), SECTOR as u32),
    };
    let access = store.best_access(geometry.data_offset, granularity);
    let fingerprint = header.check_supported()?.value.clone();
    let on_store = || header::describe(&plan.location.device).ok()?.fingerprints.into_iter().next();
    Ok(Record {
        name: plan.name.clone(),
        location: plan.location.clone(),
        store: store.id,
        uuid: header.uuid.clone(),
        store_fingerprint: if plan.location.header.is_some() {
            on_store()
        } else {
            Some(fingerprint.clone())
        },
        fingerprint,
        key_bits: 0,
        geometry: *geometry,
        properties: Properties {
            size: *size,
            logical_block_size,
            physical_block_size: logical_block_size.max(geometry.sector_size),
            volatile_cache: store.has_volatile_cache(access),
            policy: Policy {
                read_only: store.read_only,
                allow_discards: plan.policy.allow_discards
                    || header.flags.iter().any(|flag| flag == "allow-discards"),
            },
        },
        access,
        tuning: plan.tuning.clone(),
        engine: String::new(),
        endpoint,
        phase: Phase::Opening,
        trouble: None,
        recovering: false,
        keeper_pid: 0,
        server_pid: None,
    })
}

fn resume(
    plan: &Plan,
    mut record: Record,
    unlock: impl FnOnce(&Header) -> Result<VolumeKey>,
) -> Result<(Handoff, VolumeKey)> {
    let name = &plan.name;
    let refuse = |why: &str| {
        Exit::Busy.because(format_args!(
            "{name} lost its keeper, and {why}; `close --force {name}` removes it"
        ))
    };
    let header = header::read(plan.location.header_path())?;
    let same_key = header.check_supported()?.value == record.fingerprint;
    if !same_key || FileId::at(&plan.location.device) != Some(record.store) {
        return Err(refuse(&format!(
            "it was another volume, on {}",
            record.location.device.display()
        )));
    }
    let same_endpoint = match (&plan.frontend, &record.endpoint) {
        (Frontend::VhostUser(new), Endpoint::VhostUser(old)) => new.path == old.path,
        (Frontend::Ublk { .. }, Endpoint::Ublk(_)) => true,
        _ => false,
    };
    if !same_endpoint || plan.policy.read_only && !record.properties.policy.read_only {
        return Err(refuse("it was opened with other options"));
    }
    if record.phase == Phase::Failed {
        return Err(refuse("it had failed"));
    }
    let key = unlock(&header)?;

    let entry = Entry::take(name)?;
    match teardown::orphan(&entry, &record) {
        Some(_) if record.disk().is_none() => {
            return Err(refuse("its server still has a client, which would be cut off"));
        }
        Some(server) => teardown::end_server(&server),
        None => {}
    }
    let claim = || Claimed::open(&plan.location, record.properties.policy.read_only);
    // The kernel can close the server's files a moment after it has ended.
    let claimed = retry_until_ok(Duration::from_secs(1), claim)?;
    if claimed.geometry != record.geometry || claimed.size < record.properties.size {
        return Err(refuse("its data has moved or shrunk"));
    }
    record.tuning = plan.tuning.clone().over(record.tuning);
    if let Frontend::VhostUser(socket) = &plan.frontend {
        record.endpoint = Endpoint::VhostUser(socket.clone());
    }
    (record.location, record.phase, record.server_pid) =
        (plan.location.clone(), Phase::Active, None);
    Ok((handoff(record, entry, claimed), key))
}

fn handoff(record: Record, entry: Entry, claimed: Claimed) -> Handoff {
    let Claimed { store, guard, .. } = claimed;
    Handoff {
        record,
        entry,
        store,
        guard,
        listener: None,
        connection: None,
        requester: None,
        terminating: false,
        key_checksum: None,
    }
}
