//! The life of a ublk disk in the kernel, from adding it to deleting it.

use std::fs::{self, File};
use std::hash::{BuildHasher, RandomState};
use std::os::fd::AsFd;
use std::path::PathBuf;
use std::time::Duration;

use libublk_rs_sys as ublk;
use nix::errno::Errno;
use serde::{Deserialize, Serialize};

use super::control::{ANY_ID, driver_features, exchange, order};
use super::{Shape, users};
use crate::failure::{Context, Exit, Result};
use crate::frontend::Properties;
use crate::queue::SECTOR;
use crate::sys::cpus::Cpus;
use crate::sys::process::Process;
use crate::sys::retry_for;

const PATIENCE: Duration = Duration::from_secs(60);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DiskState {
    /// Deleted, or its number now belongs to another disk.
    Gone,
    /// Not started yet, or stopped for good.
    Stopped,
    /// It has a server, or is holding requests until it gets one.
    Started,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Disk {
    pub id: u32,
    pub shape: Shape,
    /// Kept by the kernel for us, to tell this disk from a later one with its number.
    cookie: u64,
    features: u64,
}

impl Disk {
    pub fn add(id: Option<u32>, shape: Shape) -> Result<Self> {
        let features = driver_features()?;
        let required = ublk::UBLK_F_USER_RECOVERY
            | ublk::UBLK_F_USER_RECOVERY_REISSUE
            | ublk::UBLK_F_CMD_IOCTL_ENCODE;
        let mut info = ublk::ublksrv_ctrl_dev_info {
            nr_hw_queues: shape.queues,
            queue_depth: shape.depth,
            max_io_buf_bytes: shape.max_request,
            dev_id: id.unwrap_or(ANY_ID),
            flags: u64::from(required) | features & u64::from(ublk::UBLK_F_UPDATE_SIZE),
            // ublksrv gives the low bits a meaning.
            ublksrv_flags: RandomState::new().hash_one(()) << 16,
            ..Default::default()
        };
        match exchange(ublk::UBLK_U_CMD_ADD_DEV, info.dev_id, 0, &mut info) {
            Err(Errno::EEXIST) => {
                return Err(Exit::Busy.because("that ublk device number is taken; choose another"));
            }
            other => other
                .context("cannot add a ublk device; check the ublks_max parameter of ublk_drv")?,
        }
        // The kernel allows no more queues than CPUs.
        let shape = Shape { queues: info.nr_hw_queues, ..shape };
        Ok(Self { id: info.dev_id, shape, cookie: info.ublksrv_flags, features })
    }

    pub fn set_properties(&self, properties: Properties) -> Result<()> {
        let Properties { size, logical_block_size, physical_block_size, volatile_cache, policy } =
            properties;
        let cache =
            if volatile_cache { ublk::UBLK_ATTR_VOLATILE_CACHE | ublk::UBLK_ATTR_FUA } else { 0 };
        let discard = if policy.allow_discards && !policy.read_only {
            ublk::UBLK_PARAM_TYPE_DISCARD
        } else {
            0
        };
        let mut parameters = ublk::ublk_params {
            len: size_of::<ublk::ublk_params>() as u32,
            types: ublk::UBLK_PARAM_TYPE_BASIC | discard,
            basic: ublk::ublk_param_basic {
                attrs: if policy.read_only { ublk::UBLK_ATTR_READ_ONLY } else { cache },
                logical_bs_shift: logical_block_size.ilog2() as u8,
                physical_bs_shift: physical_block_size.ilog2() as u8,
                io_min_shift: physical_block_size.ilog2() as u8,
                io_opt_shift: physical_block_size.ilog2() as u8,
                max_sectors: self.shape.max_request / SECTOR as u32,
                dev_sectors: size / SECTOR,
                ..Default::default()
            },
            // With no write-zeroes command, the kernel sends ordinary writes of zeros.
            discard: ublk::ublk_param_discard {
                discard_granularity: physical_block_size,
                max_discard_sectors: 1 << 21,
                max_discard_segments: 1,
                ..Default::default()
            },
            ..Default::default()
        };
        exchange(ublk::UBLK_U_CMD_SET_PARAMS, self.id, 0, &mut parameters)
            .context("cannot configure the ublk device")
    }

    pub fn block_path(&self) -> PathBuf {
        format!("/dev/ublkb{}", self.id).into()
    }

    /// Whoever opens this becomes the server.
    pub fn open_for_serving(&self) -> Result<File> {
        let path = format!("/dev/ublkc{}", self.id);
        File::options().read(true).write(true).open(&path).context(path)
    }

    /// The CPUs whose requests go to this queue.
    pub fn cpus_of(&self, queue: u16) -> Result<Cpus> {
        let mut mask = [0u64; 16];
        exchange(ublk::UBLK_U_CMD_GET_QUEUE_AFFINITY, self.id, queue.into(), &mut mask)
            .context("cannot ask for a ublk queue's CPUs")?;
        Ok(Cpus((0..1024).filter(|cpu| mask[cpu / 64] >> (cpu % 64) & 1 == 1).collect()))
    }

    pub fn state(&self) -> Result<DiskState> {
        let mut info = ublk::ublksrv_ctrl_dev_info::default();
        match exchange(ublk::UBLK_U_CMD_GET_DEV_INFO, self.id, 0, &mut info) {
            Err(Errno::ENODEV | Errno::ENOENT) => Ok(DiskState::Gone),
            Err(error) => Err(error).context("cannot query the ublk device"),
            Ok(()) if info.ublksrv_flags != self.cookie => Ok(DiskState::Gone),
            Ok(()) if u32::from(info.state) == ublk::UBLK_S_DEV_DEAD => Ok(DiskState::Stopped),
            Ok(()) => Ok(DiskState::Started),
        }
    }

    /// Makes the block device appear. The server must have fetched on every queue.
    pub fn start(&self, server: &Process) -> Result<()> {
        order(
            ublk::UBLK_U_CMD_START_DEV,
            self.id,
            server.pid.into(),
            Some(server.as_fd()),
            PATIENCE,
        )
        .context("cannot start the ublk device")?;
        // The store has its own scheduler. A timeout fails nothing: it is how Linux 6.12 notices
        // that a server died with a whole queue in its hands.
        for (setting, value) in [("scheduler", "none"), ("io_timeout", "2000")] {
            // /sys is read-only in many containers, and neither setting is needed for correctness.
            let _ = fs::write(format!("/sys/block/ublkb{}/queue/{setting}", self.id), value);
        }
        Ok(())
    }

    /// Waits until the kernel has let go of the last server, and readies the disk for another.
    pub fn begin_recovery(&self) -> Result<()> {
        retry_for(PATIENCE, || {
            match order(ublk::UBLK_U_CMD_START_USER_RECOVERY, self.id, 0, None, PATIENCE) {
                Err(Errno::EBUSY) if matches!(self.state(), Ok(DiskState::Started)) => None,
                other => Some(other),
            }
        })
        .unwrap_or(Err(Errno::EBUSY))
        .context("cannot begin recovery of the ublk device")
    }

    pub fn end_recovery(&self, server: &Process) -> Result<()> {
        order(
            ublk::UBLK_U_CMD_END_USER_RECOVERY,
            self.id,
            server.pid.into(),
            Some(server.as_fd()),
            PATIENCE,
        )
        .context("cannot end recovery of the ublk device")
    }

    /// Linux 6.12 crashes if recovery is begun again after a server died partway through one.
    /// The driver has no flag for the fix, but QUIESCE came after it.
    pub fn can_repeat_recovery(&self) -> bool {
        self.features & u64::from(ublk::UBLK_F_QUIESCE) != 0
    }

    /// Returns false if this kernel cannot resize a live disk.
    pub fn resize(&self, size: u64) -> Result<bool> {
        if self.features & u64::from(ublk::UBLK_F_UPDATE_SIZE) == 0 {
            return Ok(false);
        }
        order(ublk::UBLK_U_CMD_UPDATE_SIZE, self.id, size / SECTOR, None, PATIENCE)
            .context("cannot resize the ublk device")?;
        Ok(true)
    }

    /// Proves the disk unused. The file returned keeps it from being mounted.
    pub fn claim_if_unused(&self) -> Result<File> {
        users::claim_if_unused(&self.block_path())
    }

    /// Removes the block device. Requests that are waiting for a server fail.
    pub fn stop(&self) -> Result<()> {
        self.unless_gone(ublk::UBLK_U_CMD_STOP_DEV, PATIENCE).context("cannot stop the ublk device")
    }

    /// The server must be gone.
    pub fn delete(&self) -> Result<()> {
        // The command deletes at once, and then only waits for the last user to close the disk.
        match self.unless_gone(ublk::UBLK_U_CMD_DEL_DEV, Duration::from_secs(2)) {
            Err(_) if self.state()? == DiskState::Gone || !self.block_path().exists() => Ok(()),
            other => other.context("cannot delete the ublk device"),
        }
    }

    fn unless_gone(&self, op: u32, limit: Duration) -> Result<()> {
        match self.state()? {
            DiskState::Gone => Ok(()),
            _ => match order(op, self.id, 0, None, limit) {
                Err(Errno::ENODEV) => Ok(()),
                other => Ok(other?),
            },
        }
    }
}
