//! `status`.

use std::sync::atomic::Ordering::Relaxed;

use serde_json::{Value, json};

use super::output::{plain, print_fields, print_json, print_rows};
use crate::daemon::registry::{self, VolumeInfo};
use crate::daemon::{Name, State};
use crate::failure::Result;

pub fn run(name: Option<Name>, json: bool) -> Result<()> {
    match name {
        Some(name) if json => print_json(&describe(&registry::get(&name)?)),
        Some(name) => print_fields(&describe(&registry::get(&name)?)),
        None if json => print_json(&registry::all()?.iter().map(describe).collect()),
        None => table(&registry::all()?, ["name", "state", "size", "path", "device"]),
    }
}

pub fn table<const N: usize>(volumes: &[VolumeInfo], columns: [&str; N]) -> Result<()> {
    let rows = volumes
        .iter()
        .map(describe)
        .map(|volume| columns.map(|column| plain(&volume[column])).to_vec());
    print_rows(
        &[columns.map(str::to_uppercase).to_vec()].into_iter().chain(rows).collect::<Vec<_>>(),
    )
}

fn describe(found: &VolumeInfo) -> Value {
    let record = &found.record;
    let shared = found.folder.shared().ok();
    let flush_failed = shared.as_ref().is_some_and(|shared| shared.flush_failed.load(Relaxed));
    let reason = match found.state() {
        State::Unsupervised => {
            Some("the keeper has died, so a crash of the server would not be repaired")
        }
        State::Dead => Some(
            "the keeper and the server have died; run the same `open` command again, or `close --force`",
        ),
        _ => record.trouble.as_deref().or(flush_failed
            .then_some("a flush failed, so every flush fails until the volume is reopened")),
    };
    let disk = record.disk();
    json!({
        "name": record.name,
        "state": found.state().to_string(),
        "reason": reason,
        "path": record.path().to_string_lossy(),
        "frontend": if disk.is_some() { "ublk" } else { "vhost-user" },
        "block_device": disk.map(|disk| disk.block_path()),
        "device": record.location.device.to_string_lossy(),
        "header": record.location.header.as_ref().map(|header| header.to_string_lossy()),
        "uuid": record.uuid,
        "size": record.properties.size,
        "offset": record.geometry.data_offset,
        "sector_size": record.geometry.sector_size,
        "logical_block_size": record.properties.logical_block_size,
        "cipher": "aes-xts-plain64",
        "key_bits": record.key_bits,
        "engine": record.engine,
        "read_only": record.properties.policy.read_only,
        "allow_discards": record.properties.policy.allow_discards,
        "access": record.access,
        "queues": disk.map(|disk| disk.shape.queues).or(record.tuning.queues),
        "queue_depth": disk.map(|disk| disk.shape.depth).or(record.tuning.depth),
        "cpus": record.tuning.cpus.as_ref().map(ToString::to_string),
        "poll": record.tuning.poll_micros,
        "restarts": shared.map(|shared| shared.restarts.load(Relaxed)),
        "keeper_pid": found.keeper_alive.then_some(record.keeper_pid),
        "server_pid": record.server_pid.filter(|_| found.server_alive),
    })
}
