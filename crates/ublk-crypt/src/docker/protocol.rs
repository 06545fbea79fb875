//! The calls and replies of Docker's volume plugin protocol, which Podman speaks too.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde_json::{Value, json};

use super::engine::Engine;
use super::error::{Error, Result};
use super::plugin::Plugin;
use crate::volumes::Label;

#[derive(Default, Deserialize)]
#[serde(default)]
struct Call {
    #[serde(rename = "Name")]
    name: String,
    #[serde(rename = "ID")]
    id: String,
    #[serde(rename = "Opts")]
    options: Option<BTreeMap<String, String>>,
}

pub(super) fn answer(
    plugin: &Plugin,
    method: &str,
    body: &[u8],
    caller: Option<Engine>,
    is_awaited: &dyn Fn() -> bool,
) -> Result<Value> {
    let call = match body.trim_ascii() {
        b"" | b"null" => Call::default(),
        json => serde_json::from_slice(json).map_err(Error::Malformed)?,
    };
    let name = || call.name.parse::<Label>().map_err(Error::InvalidName);
    let existing = || name().and_then(|name| plugin.check_exists(&name).map(|()| name));
    let path = |name: &Label| {
        plugin.catalog.path(name).ok().flatten().unwrap_or_default().to_string_lossy().into_owned()
    };
    let done = |()| json!({});
    Ok(match method {
        "/Plugin.Activate" => json!({ "Implements": ["VolumeDriver"] }),
        "/VolumeDriver.Capabilities" => json!({ "Capabilities": { "Scope": "local" } }),
        "/VolumeDriver.Create" => {
            done(plugin.create(&name()?, call.options.unwrap_or_default(), caller)?)
        }
        "/VolumeDriver.Remove" => done(plugin.remove(&name()?, caller)?),
        "/VolumeDriver.Mount" => {
            json!({ "Mountpoint": plugin.mount(&name()?, &call.id, caller, is_awaited)? })
        }
        "/VolumeDriver.Unmount" => done(plugin.unmount(&name()?, &call.id)?),
        "/VolumeDriver.Path" => json!({ "Mountpoint": path(&existing()?) }),
        // Docker takes any error here for a free name, and makes an unencrypted volume under it.
        "/VolumeDriver.Get" => {
            let name = existing()?;
            let status =
                status(plugin, &name).unwrap_or_else(|error| json!({ "error": error.to_string() }));
            json!({ "Volume": { "Name": name, "Mountpoint": path(&name), "Status": status } })
        }
        "/VolumeDriver.List" => {
            let entry = |name: &Label| json!({ "Name": name, "Mountpoint": path(name) });
            json!({ "Volumes": plugin.list(caller)?.iter().map(entry).collect::<Value>() })
        }
        _ => return Err(Error::UnknownMethod),
    })
}

/// What `docker volume inspect` shows. It never unlocks, and waits for no lock.
fn status(plugin: &Plugin, name: &Label) -> Result<Value> {
    plugin.check_not_missing(name)?;
    let metadata = plugin.catalog.metadata(name)?;
    Ok(json!({
        "file": plugin.catalog.image(name)?.to_string_lossy(),
        "key": metadata.settings.key,
        "size": metadata.filesystem_size,
        "adopted": metadata.settings.is_adopted(),
        "owner": Engine::owning(&metadata.settings).map(|owner| owner.to_string()),
        "unlocked": plugin.catalog.device(name)?.is_some(),
    }))
}
