//! `volume-plugin` and `volume`.

use std::path::PathBuf;

use clap::{Args, Subcommand, value_parser};

use super::output::tell;
use crate::docker;
use crate::failure::Result;
use crate::volumes::{Label, Settings, Size, Volumes};

#[derive(Args)]
struct Folders {
    /// Where volumes are kept
    #[arg(long, global = true, value_name = "DIR", default_value = "/var/lib/ublk-crypt/volumes")]
    data_dir: PathBuf,
    /// Where key files are kept
    #[arg(long, global = true, value_name = "DIR", default_value = "/etc/ublk-crypt/keys")]
    key_dir: PathBuf,
    /// The memory that a new keyslot takes to open
    #[arg(long, global = true, value_name = "MIB", default_value_t = 64, value_parser = value_parser!(u32).range(1..=4096))]
    kdf_memory: u32,
}

impl Folders {
    fn volumes(self, default_key: Option<Label>, adoptable: Vec<PathBuf>) -> Result<Volumes> {
        let Self { data_dir, key_dir, kdf_memory: kdf_mib } = self;
        Volumes::new(Settings {
            data_dir: std::path::absolute(data_dir)?,
            key_dir: std::path::absolute(key_dir)?,
            kdf_mib,
            default_key,
            adoptable,
        })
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
    #[arg(long, value_name = "PATH")]
    allow_adopt: Vec<PathBuf>,
    /// Where to listen
    #[arg(long, default_value = "/run/docker/plugins/ublk-crypt.sock")]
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
}

pub fn serve(arguments: PluginArgs) -> Result<()> {
    docker::serve(
        arguments.folders.volumes(arguments.default_key, arguments.allow_adopt)?,
        &arguments.socket,
    )
}

pub fn change(arguments: VolumeArgs) -> Result<()> {
    let volumes = arguments.folders.volumes(None, Vec::new())?;
    let note = match arguments.change {
        Change::Grow { name, size } => volumes.grow(&name, size),
        Change::Rekey { name, key } => volumes.rekey(&name, key),
    }?;
    note.as_deref().map(tell);
    Ok(())
}
