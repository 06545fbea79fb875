//! `status`.

use std::sync::atomic::Ordering::Relaxed;

use serde_json::{Value, json};

use super::cryptsetup;
use super::failure::Result;
use super::output::{field_lines, plain, print, print_json, print_rows, tell};
use crate::daemon::{Name, State, VolumeInfo, registry};
use crate::frontend::ublk::{LINKS, MAPPER_LINKS};
use crate::queue::SECTOR;

/// An open volume may be named by its link or its block device too.
pub fn volume_name(text: &str) -> Result<Name, &'static str> {
    let number = text.strip_prefix("/dev/ublkb").and_then(|number| number.parse().ok());
    let Some(number) = number else {
        let linked =
            [LINKS, MAPPER_LINKS].iter().find_map(|it| text.strip_prefix(it)?.strip_prefix('/'));
        return linked.unwrap_or(text).parse();
    };
    let volumes = registry::all().unwrap_or_default();
    match volumes.iter().find(|volume| volume.device_number() == Some(number)) {
        Some(volume) => Ok(volume.name().clone()),
        None => Err("that is not one of our volumes; `ublk-crypt list` shows them"),
    }
}

pub fn show(name: &Name, json: bool) -> Result<()> {
    if json {
        return print_json(&describe(&registry::get(name)?));
    }
    // Scripts written for cryptsetup read its first line, and sizes in sectors.
    if registry::find(name)?.is_none() {
        let folder = if cryptsetup::is_our_name() { MAPPER_LINKS } else { LINKS };
        print(format_args!("{folder}/{name} is inactive.\n"))?;
    }
    let volume = registry::get(name)?;
    let mut fields = describe(&volume);
    let state = match volume.state() {
        state @ (State::Opening | State::Closing | State::Failed | State::Dead | State::Active) => {
            state.to_string()
        }
        // cryptsetup calls these active, and scripts look for that.
        state => format!("active but {state}"),
    };
    let used = if volume.record.endpoint.is_in_use() { " and is in use" } else { "" };
    for field in ["size", "pending_size", "offset"] {
        fields[field] =
            json!(fields[field].as_u64().map(|bytes| format!("{} sectors", bytes / SECTOR)));
    }
    let mode = if volume.record.properties.policy.read_only { "readonly" } else { "read/write" };
    fields["keysize"] = json!(format!("{} bits", fields["key_bits"].take()));
    let suspended = if volume.state() == State::Suspended { " (suspended)" } else { "" };
    fields["mode"] = json!(format!("{mode}{suspended}"));
    fields["read_only"].take();
    print(format_args!("{} is {state}{used}.\n{}", plain(&fields["path"]), field_lines(&fields)))
}

pub fn list(json: bool) -> Result<()> {
    let readable = |volume: Result<_, crate::daemon::Error>| {
        volume.inspect_err(|error| tell(&error.to_string())).ok()
    };
    let volumes: Vec<_> = registry::each()?.into_iter().filter_map(readable).collect();
    match json {
        true => print_json(&volumes.iter().map(describe).collect()),
        false => table(&volumes, ["name", "state", "size", "path", "device"]),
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

fn describe(volume: &VolumeInfo) -> Value {
    let record = &volume.record;
    let tuning = record.endpoint.effective(&record.tuning);
    json!({
        "name": record.name,
        "state": volume.state().to_string(),
        "reason": volume.reason(),
        "path": record.path().to_string_lossy(),
        "frontend": record.endpoint.kind(),
        "block_device": volume.device_number().map(|number| format!("/dev/ublkb{number}")),
        "device": record.location.device.to_string_lossy(),
        "header": record.location.header.as_ref().map(|header| header.to_string_lossy()),
        "uuid": record.uuid,
        "size": record.properties.size,
        "pending_size": record.pending_size,
        "offset": record.geometry.data_offset,
        "sector_size": record.geometry.sector_size,
        "logical_block_size": record.properties.logical_block_size,
        "cipher": record.geometry.cipher(),
        "key_bits": record.key_bits,
        "engine": record.engine,
        "read_only": record.properties.policy.read_only,
        "allow_discards": record.properties.policy.allow_discards,
        "access": volume.access(),
        "queues": tuning.queues,
        "queue_depth": tuning.depth,
        "cpus": record.tuning.cpus.as_ref().map(ToString::to_string),
        "poll": record.tuning.poll_micros,
        "client_pid": volume.clients().next(),
        "waiting_pids": volume.clients().skip(1).collect::<Vec<_>>(),
        "recovery": record.endpoint.has_recovery(),
        "standby": record.standby,
        "deferred_close": record.deferred_close,
        "restarts": volume.shared().ok().map(|shared| shared.restarts.load(Relaxed)),
        "keeper_pid": volume.keeper().map(|keeper| keeper.pid),
        "server_pid": volume.server().map(|server| server.pid),
    })
}
