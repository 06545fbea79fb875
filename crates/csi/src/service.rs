//! The gRPC and HTTP servers. Each call gets a thread, and is finished even if its caller gives up.

use std::fs::{self, Permissions};
use std::net::SocketAddr;
use std::os::unix::fs::{FileTypeExt, PermissionsExt};
use std::path::Path;
use std::sync::Arc;
use std::time::Instant;

use anyhow::Context;
use axum::http::{StatusCode, header};
use tokio::net::{TcpListener, UnixListener};
use tokio::task::spawn_blocking;
use tonic::codegen::tokio_stream::wrappers::UnixListenerStream;
use tonic::transport::Server;
use tonic::{Code, Request, Response, Status};

use crate::driver::Driver;
use crate::error::{Result, log};
use crate::metrics::{CONTENT_TYPE, Metrics};
use crate::proto::controller_server::{Controller, ControllerServer};
use crate::proto::identity_server::{Identity, IdentityServer};
use crate::proto::node_server::{Node, NodeServer};
use crate::proto::*;

#[derive(Clone)]
struct Service {
    driver: Arc<Driver>,
    metrics: Arc<Metrics>,
}

pub fn serve(driver: Driver, socket: &Path, metrics: Option<SocketAddr>) -> anyhow::Result<()> {
    let service = Service { driver: Arc::new(driver), metrics: Arc::new(Metrics::new()) };
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(async {
        if let Some(address) = metrics {
            let listener = TcpListener::bind(address).await;
            let listener = listener.with_context(|| format!("cannot listen on {address}"))?;
            let page = axum::routing::get(Service::metrics_page).with_state(service.clone());
            tokio::spawn(
                axum::serve(listener, axum::Router::new().route("/metrics", page)).into_future(),
            );
        }
        let listener =
            listen(socket).with_context(|| format!("cannot listen on {}", socket.display()))?;
        let driver = service.driver.clone();
        std::thread::spawn(move || driver.take_over());
        let server = Server::builder()
            .add_service(IdentityServer::new(service.clone()))
            .add_service(ControllerServer::new(service.clone()))
            .add_service(NodeServer::new(service));
        Ok(server.serve_with_incoming(UnixListenerStream::new(listener)).await?)
    })
}

fn listen(socket: &Path) -> std::io::Result<UnixListener> {
    if fs::symlink_metadata(socket).is_ok_and(|found| found.file_type().is_socket()) {
        fs::remove_file(socket)?;
    }
    let listener = UnixListener::bind(socket)?;
    fs::set_permissions(socket, Permissions::from_mode(0o600))?;
    Ok(listener)
}

impl Service {
    /// `subject` names what the call changes. Such calls are logged, and any that fails.
    async fn run<T: Send + 'static>(
        &self,
        method: &'static str,
        subject: Option<String>,
        work: impl FnOnce(&Driver) -> Result<T> + Send + 'static,
    ) -> Result<Response<T>, Status> {
        let Self { driver, metrics } = self.clone();
        let call = spawn_blocking(move || {
            let start = Instant::now();
            let outcome =
                work(&driver).map_err(|error| Status::new(error.code(), error.to_string()));
            let took = start.elapsed();
            metrics.count_call(
                method,
                outcome.as_ref().map_or_else(Status::code, |_| Code::Ok),
                took,
            );
            match (&outcome, subject) {
                (Ok(_), None) => {}
                (Ok(_), Some(subject)) => {
                    log(format_args!("{method} {subject}: done in {took:.2?}"))
                }
                (Err(status), subject) => {
                    log(format_args!(
                        "{method} {}: {}",
                        subject.unwrap_or_default(),
                        status.message()
                    ));
                }
            }
            outcome
        });
        call.await.map_err(|panic| Status::internal(panic.to_string()))?.map(Response::new)
    }

    async fn metrics_page(
        axum::extract::State(this): axum::extract::State<Self>,
    ) -> Result<impl axum::response::IntoResponse, (StatusCode, String)> {
        let failed = |message| (StatusCode::INTERNAL_SERVER_ERROR, message);
        let text = spawn_blocking(move || this.metrics.render(&this.driver)).await;
        let text = text.map_err(|panic| failed(panic.to_string()))?;
        Ok((
            [(header::CONTENT_TYPE, CONTENT_TYPE)],
            text.map_err(|error| failed(error.to_string()))?,
        ))
    }
}

/// Hands each method to the [`Driver`]'s of the same name. Any other answers "unimplemented".
macro_rules! forward {
    ($service:ident: $($method:ident($request:ty $(, $subject:ident)?) -> $response:ty;)*) => {
        #[tonic::async_trait]
        impl $service for Service {
            $(async fn $method(&self, request: Request<$request>) -> Result<Response<$response>, Status> {
                let request = request.into_inner();
                let subject = None $(.or(Some(request.$subject.clone())))?;
                self.run(stringify!($method), subject, move |driver| driver.$method(request)).await
            })*
        }
    };
}

forward! { Identity:
    get_plugin_info(GetPluginInfoRequest) -> GetPluginInfoResponse;
    get_plugin_capabilities(GetPluginCapabilitiesRequest) -> GetPluginCapabilitiesResponse;
    probe(ProbeRequest) -> ProbeResponse;
}

forward! { Controller:
    controller_get_capabilities(ControllerGetCapabilitiesRequest) -> ControllerGetCapabilitiesResponse;
    create_volume(CreateVolumeRequest, name) -> CreateVolumeResponse;
    delete_volume(DeleteVolumeRequest, volume_id) -> DeleteVolumeResponse;
    validate_volume_capabilities(ValidateVolumeCapabilitiesRequest) -> ValidateVolumeCapabilitiesResponse;
    list_volumes(ListVolumesRequest) -> ListVolumesResponse;
    get_capacity(GetCapacityRequest) -> GetCapacityResponse;
    create_snapshot(CreateSnapshotRequest, name) -> CreateSnapshotResponse;
    delete_snapshot(DeleteSnapshotRequest, snapshot_id) -> DeleteSnapshotResponse;
    list_snapshots(ListSnapshotsRequest) -> ListSnapshotsResponse;
}

forward! { Node:
    node_get_capabilities(NodeGetCapabilitiesRequest) -> NodeGetCapabilitiesResponse;
    node_get_info(NodeGetInfoRequest) -> NodeGetInfoResponse;
    node_stage_volume(NodeStageVolumeRequest, volume_id) -> NodeStageVolumeResponse;
    node_unstage_volume(NodeUnstageVolumeRequest, volume_id) -> NodeUnstageVolumeResponse;
    node_publish_volume(NodePublishVolumeRequest, volume_id) -> NodePublishVolumeResponse;
    node_unpublish_volume(NodeUnpublishVolumeRequest, volume_id) -> NodeUnpublishVolumeResponse;
    node_expand_volume(NodeExpandVolumeRequest, volume_id) -> NodeExpandVolumeResponse;
    node_get_volume_stats(NodeGetVolumeStatsRequest) -> NodeGetVolumeStatsResponse;
}
