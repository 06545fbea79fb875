//! `volume-plugin` and `volume`.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use clap::{Args, Subcommand, value_parser};

use super::failure::{Exit, Result};
use super::file_name::file_name;
use super::output::tell;
use crate::daemon::THIS_PROGRAM;
use crate::docker::{self, Engine, Keys, Plugin, Policy};
use crate::volumes::{Catalog, Config, Cryptsetup, Label, Linux, Size};

const RUNTIME_DIR: &str = "/run/ublk-crypt-plugin";
/// Where `ublk-crypt volume` finds the credentials of the running plugin.
const UNIT_CREDENTIALS: &str = "/run/credentials/ublk-crypt-plugin.service";

#[derive(Args)]
struct Folders {
    /// Where volumes are kept
    #[arg(long, global = true, value_name = "DIR", default_value = "/var/lib/ublk-crypt/volumes", value_parser = file_name())]
    data_dir: PathBuf,
    /// Where the volumes' names are kept too, in case the data folder's filesystem does not mount
    #[arg(long, global = true, value_name = "DIR", default_value = "/var/lib/ublk-crypt-names", value_parser = file_name())]
    names_dir: PathBuf,
    /// Where key files and sockets are kept
    #[arg(long, global = true, value_name = "DIR", default_value = "/etc/ublk-crypt/keys", value_parser = file_name())]
    key_dir: PathBuf,
    /// The memory that a new keyslot takes to open
    #[arg(long, global = true, value_name = "MIB", default_value_t = 64, value_parser = value_parser!(u32).range(1..=4096))]
    kdf_memory: u32,
}

impl Folders {
    fn plugin(self, policy: Policy) -> Result<Plugin> {
        if !nix::unistd::geteuid().is_root() {
            return Err(Exit::Denied.because("container volumes need root; use sudo"));
        }
        let config = Config {
            data_dir: self.data_dir,
            runtime_dir: RUNTIME_DIR.into(),
            device_prefix: "volume-",
            draft_prefix: "draft-",
            cryptsetup: Cryptsetup { program: "cryptsetup".into(), kdf_mib: self.kdf_memory },
        };
        let catalog = Catalog::new(config, Arc::new(Linux { program: THIS_PROGRAM.into() }))?;
        let credentials = std::env::var_os("CREDENTIALS_DIRECTORY");
        let keys = Keys {
            folder: std::path::absolute(self.key_dir)?,
            credentials: credentials.unwrap_or(UNIT_CREDENTIALS.into()).into(),
        };
        let users_dir = Path::new(RUNTIME_DIR).join("users");
        Ok(Plugin::new(catalog, keys, users_dir, self.names_dir, policy)?)
    }
}

#[derive(Args)]
pub struct PluginArgs {
    #[command(flatten)]
    folders: Folders,
    /// The key of volumes that name none
    #[arg(long, value_name = "KEY")]
    default_key: Option<Label>,
    /// Let `-o adopt=` name this LUKS file or device, or any in this folder; may be repeated
    #[arg(long, value_name = "PATH", value_parser = file_name())]
    allow_adopt: Vec<PathBuf>,
    /// Where to listen, unless systemd passes a socket
    #[arg(long, default_value = "/run/docker/plugins/ublk-crypt.sock", value_parser = file_name())]
    socket: PathBuf,
}

#[derive(Args)]
pub struct VolumeArgs {
    #[command(subcommand)]
    change: Change,
    #[command(flatten)]
    folders: Folders,
}

#[derive(Subcommand)]
enum Change {
    /// Extend a volume and its filesystem to SIZE, such as 20G
    Grow { name: Label, size: Size },
    /// Add the key named KEY, test it, and then remove the old one
    Rekey { name: Label, key: Label },
    /// Make the volume NEW-NAME a copy of another, which may be in use
    Snapshot {
        name: Label,
        #[arg(value_name = "NEW-NAME")]
        new_name: Label,
    },
    /// Say which ENGINE owns a volume, and so may remove it: docker or podman
    Assign { name: Label, engine: Engine },
}

pub fn serve(arguments: PluginArgs) -> Result<()> {
    let policy = Policy { default_key: arguments.default_key, adoptable: arguments.allow_adopt };
    Ok(docker::serve(arguments.folders.plugin(policy)?, &arguments.socket)?)
}

pub fn change(arguments: VolumeArgs) -> Result<()> {
    let plugin = arguments.folders.plugin(Policy::default())?;
    match arguments.change {
        Change::Grow { name, size } => {
            if !plugin.grow(&name, size)? {
                tell(
                    "this kernel cannot resize a live ublk device; the volume will grow when it is next mounted",
                );
            }
        }
        Change::Rekey { name, key } => {
            for old in plugin.rekey(&name, key)? {
                tell(&format!(
                    "{name} has a new key, and the old key {old} may still open it, but is not \
                     available; use cryptsetup luksKillSlot"
                ));
            }
        }
        Change::Snapshot { name, new_name } => {
            if let Some(key) = plugin.snapshot(&name, &new_name)? {
                tell(&format!(
                    "the key {key} is not available, so {new_name} will replay its journal when it \
                     is first mounted"
                ));
            }
        }
        Change::Assign { name, engine } => plugin.assign(&name, engine)?,
    }
    Ok(())
}
