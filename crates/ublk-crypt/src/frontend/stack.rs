//! The block devices that stand on a disk: partitions, LVM, RAID, caches and loop devices.

use std::fs::{self, File};
use std::io;
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};

use nix::mount::umount;
use nix::sys::stat::makedev;

use crate::error::IoContext;
use crate::sys::file::{FileId, sync_block_device};
use crate::sys::mounts::Mount;
use crate::sys::unescape_octal;
use crate::volume::loop_devices;

struct Layer {
    number: u64,
    /// Its name under /dev and /sys/class/block.
    name: PathBuf,
}

impl Layer {
    fn named(name: &Path) -> Option<Self> {
        let name = PathBuf::from(name.file_name()?);
        let number =
            fs::read_to_string(Path::new("/sys/class/block").join(&name).join("dev")).ok()?;
        let (major, minor) = number.trim().split_once(':')?;
        Some(Self { number: makedev(major.parse().ok()?, minor.parse().ok()?), name })
    }

    fn node(&self) -> PathBuf {
        Path::new("/dev").join(&self.name)
    }

    fn in_sysfs(&self, file: &str) -> PathBuf {
        Path::new("/sys/class/block").join(&self.name).join(file)
    }

    fn entries(&self, folder: &str) -> impl Iterator<Item = PathBuf> + use<> {
        fs::read_dir(self.in_sysfs(folder)).into_iter().flatten().flatten().map(|it| it.path())
    }

    fn holds(&self, file: FileId) -> bool {
        let (FileId::Block { device } | FileId::File { device, .. }) = file;
        device == self.number
    }

    /// Btrfs gives a filesystem a number of its own, so there only the source tells.
    fn is_mounted_at(&self, mount: &Mount) -> bool {
        mount.device == self.number
            || mount.source.starts_with("/dev")
                && FileId::at(&mount.source) == Some(FileId::Block { device: self.number })
    }

    /// The kernel refuses each of these for a device that is in use, or puts it off until it is not.
    fn remove(&self) -> io::Result<()> {
        if self.in_sysfs("md").exists() {
            fs::write(self.in_sysfs("md/array_state"), "clear")
        } else if self.in_sysfs("dm").exists() {
            remove_mapping(self.number)
        } else if self.in_sysfs("loop").exists() {
            nix::ioctl_none_bad!(detach_loop, 0x4c01);
            let device = File::open(self.node())?;
            // SAFETY: LOOP_CLR_FD takes no argument.
            Ok(unsafe { detach_loop(device.as_raw_fd()) }.map(drop)?)
        } else {
            Ok(())
        }
    }
}

fn remove_mapping(number: u64) -> io::Result<()> {
    /// `struct dm_ioctl`.
    #[repr(C)]
    struct Request {
        version: [u32; 3],
        size: u32,
        unused: [u32; 6],
        device: u64,
        names: [u8; 264],
    }
    nix::ioctl_readwrite!(remove, 0xfd, 4, Request);
    let size = size_of::<Request>() as u32;
    let mut request =
        Request { version: [4, 0, 0], size, unused: [0; _], device: number, names: [0; _] };
    let control = File::open("/dev/mapper/control")?;
    // SAFETY: DM_DEV_REMOVE reads and writes no more than `size` bytes of the request.
    Ok(unsafe { remove(control.as_raw_fd(), &raw mut request) }.map(drop)?)
}

/// All devices and files that the kernel swaps to.
pub fn swap_areas() -> Vec<PathBuf> {
    let table = fs::read("/proc/swaps").unwrap_or_default();
    let lines = table.split(|&byte| byte == b'\n').filter(|line| line.starts_with(b"/"));
    let names = lines.filter_map(|line| line.split(u8::is_ascii_whitespace).next());
    names.map(|name| unescape_octal(name).into()).collect()
}

/// A disk and all that is above it. Each layer comes before those that it stands on.
#[derive(Default)]
pub struct Stack(Vec<Layer>);

impl Stack {
    pub(super) fn on(disk: &Path) -> Self {
        let mut stack = Self::default();
        stack.add(disk, &loop_devices());
        stack
    }

    fn add(&mut self, name: &Path, loops: &[(PathBuf, FileId)]) {
        let is_new = |layer: &Layer| self.0.iter().all(|known| known.number != layer.number);
        let Some(layer) = Layer::named(name).filter(is_new) else { return };
        let partitions = layer.entries("").filter(|child| child.join("partition").exists());
        let on_it =
            loops.iter().filter(|(_, backing)| layer.holds(*backing)).map(|(it, _)| it.clone());
        for above in partitions.chain(layer.entries("holders")).chain(on_it) {
            self.add(&above, loops);
        }
        self.0.push(layer);
    }

    /// Whether this device is a layer, or this file lies on one.
    pub fn holds(&self, file: FileId) -> bool {
        self.0.iter().any(|layer| layer.holds(file))
    }

    fn is_mounted_at(&self, mount: &Mount) -> bool {
        self.0.iter().any(|layer| layer.is_mounted_at(mount))
    }

    /// In our own mount namespace, the latest first.
    fn mount_points(&self) -> Vec<PathBuf> {
        let mounts = Mount::all_of("self").unwrap_or_default().into_iter().rev();
        mounts.filter(|mount| self.is_mounted_at(mount)).map(|mount| mount.mount_point).collect()
    }

    /// A device or file of the stack that the kernel swaps to.
    pub fn swap_area(&self) -> Option<PathBuf> {
        let is_ours = |area: &PathBuf| match FileId::at(area) {
            Some(device @ FileId::Block { .. }) => self.holds(device),
            _ => Mount::all_of("self").is_ok_and(|mounts| {
                Mount::holding(&mounts, area).is_some_and(|it| self.is_mounted_at(it))
            }),
        };
        swap_areas().into_iter().find(is_ours)
    }

    /// What in the kernel keeps the disk in use, and what to do about it.
    pub(super) fn describe_user(&self) -> Option<String> {
        if let Some(mount_point) = self.mount_points().last() {
            return Some(format!("it is mounted on {}; unmount it first", mount_point.display()));
        }
        if let Some(area) = self.swap_area() {
            return Some(format!("it holds the swap area {}; run `swapoff` first", area.display()));
        }
        let is_partition = |layer: &&Layer| layer.in_sysfs("partition").exists();
        let holder = self.0.iter().rev().skip(1).find(|layer| !is_partition(layer))?;
        let node = match fs::read_to_string(holder.in_sysfs("dm/name")) {
            Ok(name) => Path::new("/dev/mapper").join(name.trim_end()),
            Err(_) => holder.node(),
        };
        Some(format!("it backs {}; stop or detach that first", node.display()))
    }

    /// Writes out all that is cached, from the top down. `locate` says how to reach a node from here.
    pub fn sync(&self, locate: impl Fn(&Path) -> PathBuf) -> io::Result<()> {
        let mounts = Mount::all_of("self")?;
        for layer in &self.0 {
            // Syncing a device reaches its filesystem in any namespace, unless that is Btrfs.
            let is_btrfs = |it: &&Mount| it.filesystem == "btrfs" && layer.is_mounted_at(it);
            if let Some(mount) = mounts.iter().find(is_btrfs) {
                nix::unistd::syncfs(File::open(&mount.mount_point)?)?;
            }
            let node = locate(&layer.node());
            File::open(&node)
                .and_then(|device| sync_block_device(&device))
                .doing(node.display())?;
        }
        Ok(())
    }

    /// For when the host shuts down. What is in use stays.
    pub fn remove_unused_layers(&self) {
        self.0.iter().for_each(|layer| _ = layer.remove());
    }

    /// Likewise.
    pub fn unmount_unused(&self) {
        self.mount_points().iter().for_each(|mount_point| _ = umount(mount_point));
    }
}
