use std::alloc::System;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Context;
use clap::Parser;
use nix::sys::mman::{MlockAllFlags, mlockall};
use ublk_crypt_csi::{Driver, Options, serve};
use zeroizing_alloc::ZeroAlloc;

/// Keys pass through the buffers of libraries that know nothing of them.
#[global_allocator]
static WIPES_WHAT_IS_FREED: ZeroAlloc<System> = ZeroAlloc(System);

/// Serves this node's encrypted volumes to Kubernetes
#[derive(Parser)]
#[command(version)]
struct Arguments {
    /// Where to listen
    #[arg(long, value_name = "unix://SOCKET", value_parser = socket_path)]
    endpoint: PathBuf,
    /// Serve Prometheus metrics at /metrics on this address, such as 0.0.0.0:9809
    #[arg(long, value_name = "IP:PORT")]
    metrics_address: Option<SocketAddr>,
    #[command(flatten)]
    options: Options,
}

fn socket_path(endpoint: &str) -> Result<PathBuf, &'static str> {
    let path = endpoint.strip_prefix("unix://").filter(|path| !path.is_empty());
    path.map(Into::into).ok_or("expected unix:// and a path")
}

fn run(arguments: Arguments) -> anyhow::Result<()> {
    anyhow::ensure!(nix::unistd::geteuid().is_root(), "the driver needs root");
    ublk_crypt::secret::protect_process()?;
    let on_fault = MlockAllFlags::from_bits_retain(libc::MCL_ONFAULT);
    mlockall(MlockAllFlags::MCL_CURRENT | MlockAllFlags::MCL_FUTURE | on_fault)
        .context("cannot keep keys out of swap; run the driver privileged")?;
    serve(Driver::new(arguments.options)?, &arguments.endpoint, arguments.metrics_address)
}

fn main() -> ExitCode {
    match run(Arguments::parse()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("ublk-crypt-csi: {error:#}");
            ExitCode::FAILURE
        }
    }
}
