//! Docker's volume plugin protocol, which Podman speaks too: JSON over HTTP on a Unix socket.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use axum::body::Bytes;
use axum::extract::State;
use axum::http::{StatusCode, Uri};
use axum::{Json, Router};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::daemon::{log, systemd};
use crate::failure::{Exit, Result};
use crate::frontend::vhost_user::SocketSpec;
use crate::sys::ExactPath;
use crate::volumes::{Label, Volumes, private_folder};

const RECONCILE_INTERVAL: Duration = Duration::from_secs(10);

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

pub fn serve(volumes: Volumes, socket: &Path) -> Result<()> {
    let path = ExactPath::absolute(socket)?;
    path.parent().map(private_folder).transpose()?;
    let listener = SocketSpec { path, owner: None, group: None, mode: 0o600 }.listen()?;
    let volumes = Arc::new(volumes);
    let tended = volumes.clone();
    std::thread::spawn(move || {
        tended.discard_drafts().unwrap_or_else(log);
        let mut requests = BTreeMap::new();
        loop {
            tended.reconcile(&mut requests).unwrap_or_else(log);
            std::thread::sleep(RECONCILE_INTERVAL);
        }
    });
    systemd::notify_ready();
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(async {
        let listener = tokio::net::UnixListener::from_std(listener)?;
        Ok(axum::serve(listener, Router::new().fallback(handle).with_state(volumes)).await?)
    })
}

/// Content types differ between engines, so none is required. Podman takes any 200 as success.
async fn handle(
    State(volumes): State<Arc<Volumes>>,
    uri: Uri,
    body: Bytes,
) -> (StatusCode, Json<Value>) {
    // The work goes on to its end even if the engine gives up waiting.
    let answered = tokio::task::spawn_blocking(move || answer(&volumes, uri.path(), &body)).await;
    match answered.unwrap_or_else(|panic| Err(Exit::Invalid.because(panic))) {
        Ok(Some(reply)) => (StatusCode::OK, Json(reply)),
        Ok(None) => (StatusCode::NOT_FOUND, Json(json!({ "Err": "unknown method" }))),
        Err(failure) => {
            (StatusCode::INTERNAL_SERVER_ERROR, Json(json!({ "Err": failure.to_string() })))
        }
    }
}

fn answer(volumes: &Volumes, method: &str, body: &[u8]) -> Result<Option<Value>> {
    let call = match body.trim_ascii() {
        b"" | b"null" => Call::default(),
        json => serde_json::from_slice(json)
            .map_err(|error| Exit::Invalid.because(format_args!("malformed request: {error}")))?,
    };
    let name = || {
        call.name
            .parse::<Label>()
            .map_err(|rule| Exit::Invalid.because(format_args!("no such volume can exist: {rule}")))
    };
    let path = |name: &Label| volumes.path(name).unwrap_or_default();
    let done = |()| json!({});
    Ok(Some(match method {
        "/Plugin.Activate" => json!({ "Implements": ["VolumeDriver"] }),
        "/VolumeDriver.Capabilities" => json!({ "Capabilities": { "Scope": "local" } }),
        "/VolumeDriver.Create" => {
            done(volumes.create(&name()?, call.options.clone().unwrap_or_default())?)
        }
        "/VolumeDriver.Remove" => done(volumes.remove(&name()?)?),
        "/VolumeDriver.Mount" => json!({ "Mountpoint": volumes.mount(&name()?, &call.id)? }),
        "/VolumeDriver.Unmount" => done(volumes.unmount(&name()?, &call.id)?),
        "/VolumeDriver.Path" => volumes
            .describe(&name()?)
            .and(name())
            .map(|name| json!({ "Mountpoint": path(&name) }))?,
        "/VolumeDriver.Get" => {
            let name = name()?;
            json!({ "Volume": { "Name": name, "Mountpoint": path(&name), "Status": volumes.describe(&name)? } })
        }
        "/VolumeDriver.List" => {
            let entry = |name: &Label| json!({ "Name": name, "Mountpoint": path(name) });
            json!({ "Volumes": volumes.list()?.iter().map(entry).collect::<Value>() })
        }
        _ => return Ok(None),
    }))
}
