//! A host for testing the order of steps without root. It refuses what the kernel would refuse.
//! Files and LUKS headers are real; a filesystem is a folder, and a mount is a link to it.

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::symlink;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::{Arc, Mutex, MutexGuard};

use nix::sys::stat::makedev;
use tempfile::TempDir;

use super::catalog::{Catalog, Config};
use super::cryptsetup::{Cryptsetup, HEADER_SIZE};
use super::error::{Error, Result};
use super::host::{Device, Host};
use super::key::Key;
use super::mount_table::MountTable;
use super::settings::Filesystem;
use crate::daemon::{Name, State};
use crate::error::Category;
use crate::sys::file::FileId;
use crate::volume::header;

pub struct TestHost {
    folder: TempDir,
    kernel: Mutex<Kernel>,
}

#[derive(Default)]
pub struct Kernel {
    pub devices: BTreeMap<Name, Device>,
    /// Ours and containers'.
    pub mounts: BTreeMap<PathBuf, u64>,
    pub steps: Vec<String>,
    pub cannot_resize: bool,
    opened: u64,
    /// How many more starts and ends of steps the caller survives.
    life: Option<usize>,
}

struct Killed;

impl TestHost {
    pub fn new() -> Arc<Self> {
        Arc::new(Self { folder: TempDir::new().unwrap(), kernel: Mutex::default() })
    }

    pub fn catalog(self: &Arc<Self>) -> Catalog {
        self.catalog_with("/usr/sbin/cryptsetup".into())
    }

    pub fn catalog_with(self: &Arc<Self>, cryptsetup: PathBuf) -> Catalog {
        let config = Config {
            data_dir: self.path("volumes"),
            runtime_dir: self.path("run"),
            device_prefix: "volume-",
            draft_prefix: "draft-",
            cryptsetup: Cryptsetup { program: cryptsetup, kdf_mib: 1 },
        };
        Catalog::new(config, self.clone()).unwrap()
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    pub fn kernel(&self) -> MutexGuard<'_, Kernel> {
        self.kernel.lock().unwrap()
    }

    /// Runs a script in the host's folder, and returns its output.
    #[track_caller]
    pub fn shell(&self, script: &str) -> String {
        let mut shell = Command::new("sh");
        shell.args(["-ec", &format!("PATH=$PATH:/usr/sbin; {script}")]).current_dir(&self.folder);
        let output = shell.output().unwrap();
        assert!(output.status.success(), "{script}: {output:?}");
        String::from_utf8_lossy(&output.stdout).trim().to_owned()
    }

    /// A LUKS file with an empty filesystem, which the key `prod` opens.
    pub fn foreign_image(&self, name: &str, options: &str) -> PathBuf {
        self.shell(&format!(
            "truncate -s 20M {name}; printf prod | cryptsetup luksFormat -q -d- --offset 4096 {options} {name}"
        ));
        fs::create_dir(self.files_of(&self.path(name))).unwrap();
        self.path(name)
    }

    /// A copy of the image leads to the same folder.
    pub fn files_of(&self, image: &Path) -> PathBuf {
        self.path(&format!("filesystem-{}", header::describe(image).unwrap().uuid))
    }

    /// Ends `work` at the `nth` start or end of a step. Returns whether it got that far.
    pub fn kill_at(&self, nth: usize, work: impl FnOnce()) -> bool {
        self.kernel().life = Some(nth);
        let outcome = catch_unwind(AssertUnwindSafe(work));
        self.kernel().life = None;
        match outcome {
            Err(panic) if !panic.is::<Killed>() => resume_unwind(panic),
            outcome => outcome.is_err(),
        }
    }

    pub fn is_idle(&self) -> bool {
        let kernel = self.kernel();
        kernel.devices.is_empty() && kernel.mounts.is_empty()
    }

    fn step(&self, what: String, act: impl FnOnce(&mut Kernel) -> Result<()>) -> Result<()> {
        let age = || {
            let life = self.kernel().life;
            if life == Some(0) {
                resume_unwind(Box::new(Killed));
            }
            self.kernel().life = life.map(|life| life - 1);
        };
        age();
        self.kernel().steps.push(what);
        act(&mut self.kernel())?;
        age();
        Ok(())
    }
}

impl Kernel {
    fn at(&self, path: &Path) -> &Device {
        self.devices.values().find(|device| device.path == path).expect("the device exists")
    }
}

fn refused(category: Category, message: &str) -> Result<()> {
    Err(Error::Device { category, message: message.into() })
}

fn data_size(image: &Path) -> u64 {
    fs::metadata(image).unwrap().len() - HEADER_SIZE
}

impl Host for TestHost {
    fn device(&self, name: &Name) -> Result<Option<Device>> {
        Ok(self.kernel().devices.get(name).cloned())
    }

    fn open(&self, image: &Path, name: &Name, key: &Key, _: bool) -> Result<()> {
        self.step(format!("open {name}"), |kernel| {
            crate::luks::unlock(&header::read(image)?.candidates(None)?, key.bytes(), |_| ())?;
            match kernel.devices.get_mut(name) {
                Some(device) if device.needs_key() => device.state = State::Active,
                Some(_) => return refused(Category::Busy, "open already"),
                None => {
                    kernel.opened += 1;
                    let device = Device {
                        name: name.clone(),
                        path: format!("/dev/{name}").into(),
                        number: Some(makedev(259, kernel.opened)),
                        image: image.into(),
                        store: FileId::at(image).unwrap(),
                        size: data_size(image),
                        state: State::Active,
                        requests: 0,
                    };
                    kernel.devices.insert(name.clone(), device);
                }
            }
            Ok(())
        })
    }

    fn close(&self, name: &Name, force: bool) -> Result<()> {
        self.step(format!("close {name}"), |kernel| {
            let number = kernel.devices[name].number;
            if !force && kernel.mounts.values().any(|mounted| Some(*mounted) == number) {
                return refused(Category::Busy, "mounted");
            }
            kernel.devices.remove(name);
            Ok(())
        })
    }

    fn resize(&self, name: &Name) -> Result<()> {
        self.step(format!("resize {name}"), |kernel| {
            let device = kernel.devices.get_mut(name).unwrap();
            if !kernel.cannot_resize {
                device.size = data_size(&device.image);
            }
            Ok(())
        })
    }

    fn snapshot(&self, name: &Name, target: &Path) -> Result<()> {
        self.step(format!("snapshot {name}"), |kernel| {
            Ok(fs::copy(&kernel.devices[name].image, target).map(drop)?)
        })
    }

    fn make_filesystem(&self, _: Filesystem, device: &Path) -> Result<()> {
        self.step("mkfs".into(), |kernel| {
            let files = self.files_of(&kernel.at(device).image);
            let _ = fs::remove_dir_all(&files);
            Ok(fs::create_dir_all(files.join("lost+found"))?)
        })
    }

    fn grow_filesystem(&self, _: Filesystem, device: &Path, mount_point: &Path) -> Result<()> {
        self.step("growfs".into(), |kernel| {
            let device = kernel.at(device);
            assert_eq!(kernel.mounts.get(mount_point), device.number.as_ref());
            Ok(fs::write(self.files_of(&device.image).join("size"), device.size.to_string())?)
        })
    }

    fn mount(
        &self,
        device: &Path,
        mount_point: &Path,
        _: Option<Filesystem>,
        options: &[&str],
    ) -> Result<()> {
        self.step(format!("mount {}", options.join(",")).trim().into(), |kernel| {
            let device = kernel.at(device);
            if options.contains(&"nonsense") {
                return refused(Category::Invalid, "bad option");
            }
            symlink(self.files_of(&device.image), mount_point)?;
            kernel.mounts.insert(mount_point.into(), device.number.unwrap());
            Ok(())
        })
    }

    fn unmount(&self, mount_point: &Path, _: bool) -> Result<()> {
        if self.mounted(mount_point)?.is_none() {
            return Ok(());
        }
        self.step("unmount".into(), |kernel| {
            kernel.mounts.remove(mount_point);
            Ok(fs::remove_file(mount_point)?)
        })
    }

    fn mounted(&self, mount_point: &Path) -> Result<Option<u64>> {
        Ok(self.kernel().mounts.get(mount_point).copied())
    }

    fn mount_table(&self) -> MountTable {
        self.kernel().mounts.iter().map(|(place, number)| (*number, place.clone())).collect()
    }
}
