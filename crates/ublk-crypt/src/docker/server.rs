//! HTTP on a Unix socket.

use std::fs;
use std::io::{self, ErrorKind};
use std::os::unix::fs::FileTypeExt;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use axum::body::Bytes;
use axum::extract::State;
use axum::http::{HeaderMap, StatusCode, Uri};
use axum::{Json, Router};
use listenfd::ListenFd;
use nix::sys::stat::{Mode, umask};
use serde_json::{Value, json};

use super::engine::Engine;
use super::error::{Error, Result};
use super::plugin::Plugin;
use super::protocol::answer;
use super::reconcile::Activity;
use crate::daemon::{log, systemd};
use crate::error::{IoContext, printable};
use crate::volumes::private_folder;

const RECONCILE_INTERVAL: Duration = Duration::from_secs(10);

/// Serves on the socket that systemd passes, or else on `socket`.
pub fn serve(plugin: Plugin, socket: &Path) -> Result<()> {
    let listener = match ListenFd::from_env().take_unix_listener(0)? {
        Some(listener) => listener,
        None => listen(&std::path::absolute(socket)?)
            .doing(format_args!("cannot listen on {}", socket.display()))?,
    };
    let plugin = Arc::new(plugin);
    let reconciled = plugin.clone();
    std::thread::spawn(move || {
        reconciled.catalog.clear_drafts().unwrap_or_else(log);
        let mut activity = Activity::new();
        loop {
            reconciled.learn_names().unwrap_or_else(log);
            reconciled.reconcile(&mut activity).unwrap_or_else(log);
            std::thread::sleep(RECONCILE_INTERVAL);
        }
    });
    systemd::notify_ready();
    Ok(accept(plugin, listener)?)
}

/// Changes the umask for a moment, so no other thread may be creating files.
fn listen(path: &Path) -> io::Result<UnixListener> {
    path.parent().map(private_folder).transpose()?;
    if fs::symlink_metadata(path).is_ok_and(|found| found.file_type().is_socket())
        && UnixStream::connect(path)
            .is_err_and(|error| error.kind() == ErrorKind::ConnectionRefused)
    {
        fs::remove_file(path)?;
    }
    let usual = umask(Mode::from_bits_truncate(0o177));
    let bound = UnixListener::bind(path);
    umask(usual);
    bound.map_err(|error| match error.kind() {
        ErrorKind::AddrInUse => io::Error::new(
            ErrorKind::ResourceBusy,
            "it is in use; stop ublk-crypt-plugin.socket, or choose another path",
        ),
        _ => error,
    })
}

pub(super) fn accept(plugin: Arc<Plugin>, listener: UnixListener) -> io::Result<()> {
    listener.set_nonblocking(true)?;
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(async {
        let listener = tokio::net::UnixListener::from_std(listener)?;
        axum::serve(listener, Router::new().fallback(handle).with_state(plugin)).await
    })
}

/// Content types differ between engines, so none is required. Podman takes any 200 as success.
async fn handle(
    State(plugin): State<Arc<Plugin>>,
    uri: Uri,
    headers: HeaderMap,
    body: Bytes,
) -> (StatusCode, Json<Value>) {
    // If the engine hangs up, this future is dropped, and `waiting` with it. The work goes on.
    let waiting = Arc::new(());
    let watch = Arc::downgrade(&waiting);
    let answered = tokio::task::spawn_blocking(move || {
        let is_awaited = || watch.strong_count() > 0;
        let reply = answer(&plugin, uri.path(), &body, Engine::calling(&headers), &is_awaited);
        reply.inspect_err(|error| {
            if !is_awaited() {
                log(error);
            }
        })
    });
    match answered.await.unwrap_or_else(|panic| Err(io::Error::from(panic).into())) {
        Ok(reply) => (StatusCode::OK, Json(reply)),
        Err(error) => {
            let status = match error {
                Error::UnknownMethod => StatusCode::NOT_FOUND,
                _ => StatusCode::INTERNAL_SERVER_ERROR,
            };
            (status, Json(json!({ "Err": printable(&error.to_string()) })))
        }
    }
}
