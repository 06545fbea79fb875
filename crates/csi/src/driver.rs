//! What all calls share: this node's catalogs, and the room that is left for them.

use std::fs::File;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use clap::{Args, value_parser};
use nix::sys::statvfs::statvfs;
use ublk_crypt::daemon::copy_to_memory;
use ublk_crypt::error::IoContext;
use ublk_crypt::frontend::{self, ublk::check_driver};
use ublk_crypt::sys::file::path_of;
use ublk_crypt::sys::retry_for;
use ublk_crypt::volumes::{
    Catalog, Config, Cryptsetup, HEADER_SIZE, Label, Linux, Size, VolumeLock,
};

use crate::error::{Error, Result};
use crate::proto::Topology;
use crate::request;

const TOPOLOGY_KEY: &str = "topology.ublk-crypt/node";
/// Long enough for pods that start together. A caller that is refused tries again.
const LOCK_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Args)]
pub struct Options {
    /// This node's name in the cluster
    #[arg(long, value_name = "NODE")]
    pub(crate) node_id: String,
    /// Where volumes and snapshots are kept
    #[arg(long, value_name = "DIR")]
    data_dir: PathBuf,
    /// For locks and mount points; it must outlast the driver, but not a reboot
    #[arg(long, value_name = "DIR", default_value = "/run/ublk-crypt-csi")]
    runtime_dir: PathBuf,
    /// Give no volume this share of the data folder's filesystem
    #[arg(long, value_name = "PERCENT", default_value_t = 0, value_parser = value_parser!(u64).range(..100))]
    keep_free: u64,
    /// The largest inline volume, which any pod may ask for
    #[arg(long, value_name = "SIZE", default_value = "10G")]
    pub(crate) max_inline_size: Size,
    /// The memory that a new keyslot takes to open
    #[arg(long, value_name = "MIB", default_value_t = 64, value_parser = value_parser!(u32).range(1..=4096))]
    kdf_memory: u32,
}

pub struct Driver {
    pub(crate) options: Options,
    pub(crate) topology: Topology,
    pub(crate) volumes: Catalog,
    /// These are never unlocked.
    pub(crate) snapshots: Catalog,
    pub(crate) inline: Catalog,
    pub(crate) host: Arc<Linux>,
    /// The one copy of `ublk-crypt` that all volumes run. It outlives our container's files.
    _program: File,
}

impl Driver {
    pub fn new(options: Options) -> anyhow::Result<Self> {
        let node = request::id(&options.node_id, "node ID").context("--node-id is empty")?;
        let topology = Topology { segments: [(TOPOLOGY_KEY.into(), node.to_string())].into() };
        let beside_us = std::env::current_exe()?.with_file_name("ublk-crypt");
        let program = copy_to_memory(&beside_us).doing(beside_us.display())?;
        let host = Arc::new(Linux { program: path_of(&program) });
        let catalog = |folder, [device_prefix, draft_prefix]: [_; 2], kdf_mib| {
            let config = Config {
                data_dir: options.data_dir.join(folder),
                runtime_dir: options.runtime_dir.join(folder),
                device_prefix,
                draft_prefix,
                cryptsetup: Cryptsetup { program: "cryptsetup".into(), kdf_mib },
            };
            Catalog::new(config, host.clone())
        };
        Ok(Self {
            volumes: catalog("volumes", ["csi-", "csi.draft-"], options.kdf_memory)?,
            snapshots: catalog("snapshots", ["csi.snapshot-", "csi.snapshot.draft-"], 1)?,
            // A random key cannot be guessed, however cheap a guess is.
            inline: catalog("inline", ["csi.inline-", "csi.inline.draft-"], 1)?,
            options,
            topology,
            host,
            _program: program,
        })
    }

    /// The catalog that has, or would have, the volume that kubelet calls `id`.
    pub(crate) fn catalog_of(&self, id: &Label) -> &Catalog {
        if self.inline.contains(id) { &self.inline } else { &self.volumes }
    }

    /// The bytes that may still be given out.
    fn room(&self) -> Result<u64> {
        let space = statvfs(&self.options.data_dir).doing("cannot measure the free space")?;
        let kept = space.blocks() * self.options.keep_free / 100;
        Ok(space.blocks_available().saturating_sub(kept) * space.fragment_size())
    }

    /// The largest volume that fits, with a little left for its folder and its extents.
    pub(crate) fn capacity(&self) -> Result<u64> {
        let room = self.room()?;
        Ok(room.saturating_sub(HEADER_SIZE + (1 << 20) + (room >> 14)) >> 20 << 20)
    }

    pub(crate) fn check_room(&self, needed: u64) -> Result<()> {
        match self.room()? {
            available if needed > available => Err(Error::Full { needed, available }),
            _ => Ok(()),
        }
    }

    /// Before anything is made of a new volume.
    pub(crate) fn check_can_serve(&self, size: Size) -> Result<()> {
        check_kernel()?;
        self.check_room(HEADER_SIZE + size.0)
    }
}

pub fn check_kernel() -> Result<()> {
    check_driver().map_err(|error| match error {
        frontend::Error::NoDriver => Error::NoUblk,
        error => Error::Kernel(error),
    })
}

/// Calls that waited for as long as it took would pile up, and run long after they were given up.
pub fn lock<'a>(catalog: &'a Catalog, id: &Label) -> Result<VolumeLock<'a>> {
    let taken = retry_for(LOCK_TIMEOUT, || catalog.try_lock(id).transpose());
    Ok(taken.ok_or_else(|| Error::Pending(id.clone()))??)
}
