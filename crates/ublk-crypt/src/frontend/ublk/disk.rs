//! The life of a ublk disk in the kernel, from adding it to deleting it.

use std::fs::File;
use std::hash::{BuildHasher, RandomState};
use std::io::{self, Write};
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;

use libublk_rs_sys as ublk;
use nix::errno::Errno;
use serde::{Deserialize, Serialize};

use super::control::{ANY_ID, despite_shortage, driver_features, exchange, order, outlasting};
use super::shape::Shape;
use crate::error::IoContext;
use crate::frontend::error::{Error, Result};
use crate::frontend::properties::Properties;
use crate::queue::SECTOR;
use crate::sys::cpus::Cpus;
use crate::sys::device_filter::refuse_to_read_block_devices;
use crate::sys::file::scan_partitions;
use crate::sys::process::{Process, has_own_pid_namespace, in_own_process};
use crate::sys::wait_until;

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
    /// The kernel removes the disk when its server ends, rather than hold its requests.
    #[serde(default)]
    pub(super) without_recovery: bool,
    /// The server copies each request's data. The first release had the kernel do that.
    #[serde(default)]
    pub(super) user_copy: bool,
    /// It has a link in /dev/mapper too, for a script that ran us as `cryptsetup`.
    #[serde(default)]
    pub(crate) in_mapper: bool,
}

impl Disk {
    pub fn add(
        id: Option<u32>,
        shape: Shape,
        properties: Properties,
        recovery: bool,
    ) -> Result<Self> {
        let features = driver_features()?;
        let replay = ublk::UBLK_F_USER_RECOVERY | ublk::UBLK_F_USER_RECOVERY_REISSUE;
        let required = ublk::UBLK_F_CMD_IOCTL_ENCODE
            | ublk::UBLK_F_USER_COPY
            | if recovery { replay } else { 0 };
        let quiesce = if recovery { ublk::UBLK_F_QUIESCE } else { 0 };
        let optional = ublk::UBLK_F_UPDATE_SIZE | ublk::UBLK_F_NO_AUTO_PART_SCAN | quiesce;
        let mut info = ublk::ublksrv_ctrl_dev_info {
            nr_hw_queues: shape.queues,
            queue_depth: shape.depth,
            max_io_buf_bytes: shape.max_request,
            dev_id: id.unwrap_or(ANY_ID),
            flags: u64::from(required) | features & u64::from(optional),
            // ublksrv gives the low bits a meaning.
            ublksrv_flags: RandomState::new().hash_one(()) << 16,
            ..Default::default()
        };
        match exchange(ublk::UBLK_U_CMD_ADD_DEV, info.dev_id, 0, &mut info) {
            Err(Errno::EEXIST) => return Err(Error::NumberTaken),
            other => other
                .doing("cannot add a ublk device; check the ublks_max parameter of ublk_drv")?,
        }
        // The kernel allows no more queues than CPUs.
        let shape = Shape { queues: info.nr_hw_queues, ..shape };
        let (id, cookie) = (info.dev_id, info.ublksrv_flags);
        let disk = Self {
            id,
            shape,
            cookie,
            features,
            without_recovery: !recovery,
            user_copy: true,
            in_mapper: false,
        };
        disk.set_properties(properties).inspect_err(|_| drop(disk.delete()))?;
        Ok(disk)
    }

    fn set_properties(&self, properties: Properties) -> io::Result<()> {
        let Properties {
            size,
            logical_block_size,
            physical_block_size,
            volatile_cache,
            policy,
            hints,
        } = properties;
        let rotational = if hints.rotational { ublk::UBLK_ATTR_ROTATIONAL } else { 0 };
        // The driver takes only powers of two, so a stripe of three disks shows as one disk's part.
        let shift = |size: u32| size.max(physical_block_size).trailing_zeros() as u8;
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
                attrs: rotational
                    | if policy.read_only { ublk::UBLK_ATTR_READ_ONLY } else { cache },
                logical_bs_shift: logical_block_size.ilog2() as u8,
                physical_bs_shift: physical_block_size.ilog2() as u8,
                io_min_shift: shift(hints.minimum_io),
                io_opt_shift: shift(hints.optimal_io),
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
            .doing("cannot configure the ublk device")
    }

    pub fn block_path(&self) -> PathBuf {
        format!("/dev/ublkb{}", self.id).into()
    }

    /// Whoever opens this becomes the server.
    pub fn open_for_serving(&self) -> io::Result<File> {
        let path = format!("/dev/ublkc{}", self.id);
        File::options().read(true).write(true).open(&path).doing(path)
    }

    /// The CPUs whose requests go to this queue.
    pub fn cpus_of(&self, queue: u16) -> Result<Cpus> {
        let mut mask = Cpus::default().mask();
        exchange(ublk::UBLK_U_CMD_GET_QUEUE_AFFINITY, self.id, queue.into(), &mut mask)
            .doing("cannot ask for a ublk queue's CPUs")?;
        Ok(Cpus::from_mask(&mask))
    }

    pub fn state(&self) -> nix::Result<DiskState> {
        let mut info = ublk::ublksrv_ctrl_dev_info::default();
        match exchange(ublk::UBLK_U_CMD_GET_DEV_INFO, self.id, 0, &mut info) {
            Err(Errno::ENODEV | Errno::ENOENT) => Ok(DiskState::Gone),
            Err(error) => Err(error),
            Ok(()) if info.ublksrv_flags != self.cookie => Ok(DiskState::Gone),
            Ok(()) if u32::from(info.state) == ublk::UBLK_S_DEV_DEAD => Ok(DiskState::Stopped),
            Ok(()) => Ok(DiskState::Started),
        }
    }

    fn order_for(&self, op: u32, server: &Process) -> nix::Result<()> {
        despite_shortage(|| order(op, self.id, server.pid.into(), Some(server.as_fd()), None))
    }

    /// Makes the block device appear, with no partitions yet. The server must have fetched on every queue.
    pub fn start(&self, server: &Process) -> io::Result<()> {
        // Older kernels scan for partitions inside the command, under a lock that recovery and removal
        // need too. If the server died then, the disk would stay for good. They skip the scan if they
        // cannot open the disk. Where no filter can be had, the disk is still worth starting.
        let scans = self.features & u64::from(ublk::UBLK_F_NO_AUTO_PART_SCAN) == 0;
        let filter = (scans && !self.without_recovery).then(refuse_to_read_block_devices);
        let start = || self.order_for(ublk::UBLK_U_CMD_START_DEV, server);
        // A command that is abandoned for a dead server may still reach the scan.
        let outcome = if let Some(Ok(_)) = &filter { outlasting(start) } else { start() };
        match outcome {
            Err(Errno::EINVAL) if has_own_pid_namespace() => Err(io::Error::other(
                "Linux 6.17 and 6.18 cannot start a ublk disk from a PID namespace; share the \
                 host's (--pid=host)",
            )),
            outcome => outcome.doing("cannot start the ublk device"),
        }
    }

    /// Each step waits for the disk's requests. None is needed for it to work, and each fails
    /// somewhere: /sys is read-only in many containers, and a disk may be mounted by now.
    pub fn tune_and_scan(&self) {
        let run = |path: &Path, write: bool, step| {
            let file = File::options().read(!write).write(write).open(path);
            _ = file.and_then(|file| in_own_process(&file, step));
        };
        let queue = PathBuf::from(format!("/sys/block/ublkb{}/queue", self.id));
        // A timeout fails nothing: it is how Linux 6.12 notices that a server died with a whole queue
        // in its hands.
        run(&queue.join("io_timeout"), true, |mut file| file.write_all(b"2000"));
        // The store has its own scheduler.
        run(&queue.join("scheduler"), true, |mut file| file.write_all(b"none"));
        run(&self.block_path(), false, scan_partitions);
    }

    /// Has the kernel hold new requests for the next server. Linux 6.15 to 6.18.2 warn, and leak a
    /// reference, if a server ends with requests that it has fetched. Returns false before Linux 6.16.
    pub fn stop_sending_requests(&self) -> bool {
        /// The command then waits this long for a free tag, only to wake the server.
        const WAIT_MS: u64 = 1;
        let quiesce = || order(ublk::UBLK_U_CMD_QUIESCE_DEV, self.id, WAIT_MS, None, None);
        self.can_repeat_recovery()
            && self.state() == Ok(DiskState::Started)
            && matches!(quiesce(), Ok(()) | Err(Errno::EBUSY))
    }

    /// Waits until the kernel has let go of the last server, and readies the disk for `server`.
    /// `begun` is set for as long as the kernel may be in the middle of a recovery.
    pub fn begin_recovery(&self, server: &Process, begun: &AtomicBool) -> io::Result<()> {
        let attempt = || {
            if server.has_ended() {
                return Err(Errno::ESRCH);
            }
            let earlier = begun.swap(true, SeqCst);
            let outcome = order(ublk::UBLK_U_CMD_START_USER_RECOVERY, self.id, 0, None, None);
            begun.store(earlier || outcome.is_ok(), SeqCst);
            match outcome {
                Err(Errno::EBUSY) if self.state()? == DiskState::Started => Ok(false),
                outcome => outcome.map(|()| true),
            }
        };
        wait_until(|| despite_shortage(attempt)).doing("cannot begin recovery of the ublk device")
    }

    pub fn end_recovery(&self, server: &Process, begun: &AtomicBool) -> io::Result<()> {
        self.order_for(ublk::UBLK_U_CMD_END_USER_RECOVERY, server)
            .doing("cannot end recovery of the ublk device")?;
        begun.store(false, SeqCst);
        Ok(())
    }

    /// Linux 6.12 crashes if recovery is begun again after a server died partway through one.
    /// The driver has no flag for the fix, but QUIESCE came after it.
    pub fn can_repeat_recovery(&self) -> bool {
        self.features & u64::from(ublk::UBLK_F_QUIESCE) != 0
    }

    /// Linux 6.16 allows several threads on a queue, but until 7.1, which brought SHMEM_ZC, a server
    /// that died between their fetches would never finish dying.
    pub(super) fn can_divide_queue(&self) -> bool {
        let needed = u64::from(ublk::UBLK_F_PER_IO_DAEMON | ublk::UBLK_F_SHMEM_ZC);
        self.features & needed == needed
    }

    pub fn update_size(&self, size: u64) -> Result<()> {
        if self.features & u64::from(ublk::UBLK_F_UPDATE_SIZE) == 0 {
            return Err(Error::CannotResize);
        }
        Ok(order(ublk::UBLK_U_CMD_UPDATE_SIZE, self.id, size / SECTOR, None, None)
            .doing("cannot resize the ublk device")?)
    }

    /// Removes the block device. Requests that are waiting for a server fail.
    pub fn stop(&self) -> io::Result<()> {
        // A disk that never started stops only when its server lets go of it.
        let stop = || match self.state()? {
            DiskState::Started => order(ublk::UBLK_U_CMD_STOP_DEV, self.id, 0, None, None),
            _ => Ok(()),
        };
        match despite_shortage(stop) {
            Err(Errno::ENODEV) => Ok(()),
            outcome => outcome.doing("cannot stop the ublk device"),
        }
    }

    /// The server must be gone.
    pub fn delete(&self) -> io::Result<()> {
        // The command deletes at once, and then only waits for the last user to close the disk.
        const LAST_USER: Option<Duration> = Some(Duration::from_secs(2));
        let delete = || match self.state()? {
            DiskState::Gone => Ok(()),
            _ => order(ublk::UBLK_U_CMD_DEL_DEV, self.id, 0, None, LAST_USER),
        };
        match despite_shortage(delete) {
            Err(Errno::ENODEV | Errno::ETIMEDOUT) => Ok(()),
            outcome => outcome.doing("cannot delete the ublk device"),
        }
    }
}
