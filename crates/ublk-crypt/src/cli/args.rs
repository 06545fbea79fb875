//! The command line. Help, man pages and completions are all made from this.

use std::path::PathBuf;

use clap::builder::{PossibleValuesParser, TypedValueParser};
use clap::{Args, Parser, Subcommand, value_parser};

use super::open::OpenArgs;
use super::stats::StatsArgs;
use super::ublksrv::AddArgs;
use super::unlock::UnlockArgs;
use super::volumes::{PluginArgs, VolumeArgs};
use crate::daemon::{Name, Tuning};
use crate::sys::cpus::Cpus;

const CRYPTTAB: &str = "/etc/ublk-crypt/crypttab";

/// Serves LUKS volumes from userspace, as block devices or to virtual machines
#[derive(Parser)]
#[command(name = "ublk-crypt", bin_name = "ublk-crypt", version, disable_help_subcommand = true)]
#[command(arg_required_else_help = false, args_override_self = true)]
#[command(after_help = "\
Examples:
  ublk-crypt open disk.img data && mount /dev/ublk-crypt/data /mnt
  ublk-crypt open disk.img vm --vhost-user /run/vm.sock
  ublk-crypt close data

Exit codes: 1 bad arguments or header, 2 wrong key or no permission, 3 out of memory,
4 wrong device, 5 busy or name taken.")]
pub struct Program {
    #[command(subcommand)]
    pub command: Command,
}

#[derive(Subcommand)]
pub enum Command {
    /// Unlock a volume and serve it
    #[command(
        alias = "luksOpen",
        after_help = "\
Examples:
  ublk-crypt open /dev/sdb2 data
  ublk-crypt open UUID=5b0f1e0c-9f0e-4a55-b7a2-0d5c1f3c8e11 data --key-file /etc/keys/data
  ublk-crypt open vm.img vm --vhost-user /run/vm.sock --socket-owner libvirt-qemu
  ublk-crypt open disk.img --test-passphrase"
    )]
    Open(OpenArgs),
    /// Flush a volume and stop serving it
    #[command(alias = "luksClose", after_help = "Example:\n  umount /mnt && ublk-crypt close data")]
    Close {
        #[arg(value_parser = volume_name)]
        name: Name,
        /// Close it even if it is in use, suspended or dead. Its users get I/O errors
        #[arg(long)]
        force: bool,
        #[arg(short = 'q', long, hide = true)]
        batch_mode: bool,
    },
    /// Show one open volume, or list them all
    #[command(after_help = "Example:\n  ublk-crypt status data --json")]
    Status {
        #[arg(value_parser = volume_name)]
        name: Option<Name>,
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Show requests, errors and latency
    #[command(
        after_help = "Examples:\n  ublk-crypt stats data --interval 1\n  ublk-crypt stats --prometheus"
    )]
    Stats(StatsArgs),
    /// Show what a volume is and whether it can be opened, without a key
    #[command(after_help = "Example:\n  ublk-crypt inspect /dev/sdb2")]
    Inspect {
        device: PathBuf,
        /// Read the LUKS header from this file or device
        #[arg(long, value_name = "FILE")]
        header: Option<PathBuf>,
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Copy a volume's plaintext to a file, or to - for standard output
    #[command(after_help = "Example:\n  ublk-crypt export disk.img - | zstd >backup.zst")]
    Export {
        device: PathBuf,
        file: PathBuf,
        #[command(flatten)]
        unlock: UnlockArgs,
    },
    /// Overwrite a volume's data with a file, or with - for standard input
    #[command(
        after_help = "Example:\n  zstd -dc backup.zst | ublk-crypt import -q - disk.img --key-file key"
    )]
    Import {
        file: PathBuf,
        device: PathBuf,
        #[command(flatten)]
        unlock: UnlockArgs,
    },
    /// Grow an open volume to fill its backing store
    #[command(after_help = "Example:\n  truncate -s +10G disk.img && ublk-crypt resize data")]
    Resize {
        #[arg(value_parser = volume_name)]
        name: Name,
    },
    /// Move an open volume to this program and to new options, without stopping its I/O
    #[command(after_help = "Example:\n  ublk-crypt refresh vm --cpus 4-7 --poll 0")]
    Refresh {
        #[arg(value_parser = volume_name)]
        name: Name,
        #[command(flatten)]
        tuning: TuningArgs,
    },
    /// Hold a volume's I/O and wipe its key from memory
    #[command(alias = "luksSuspend")]
    Suspend {
        #[arg(value_parser = volume_name)]
        name: Name,
    },
    /// Unlock a suspended volume and let its I/O go on
    #[command(alias = "luksResume")]
    Resume {
        #[arg(value_parser = volume_name)]
        name: Name,
        #[command(flatten)]
        unlock: UnlockArgs,
    },
    /// Open a volume with the options of `ublk add`
    #[command(after_help = "Example:\n  ublk add -t crypt -f disk.img --key-file key --name data")]
    Add(AddArgs),
    /// Resume a ublk device whose processes have died, as `ublk recover` does
    #[command(after_help = "Example:\n  ublk recover -n 0 --key-file key")]
    Recover(AddArgs),
    /// List ublk volumes by device number
    List {
        /// Only /dev/ublkbN
        #[arg(short, long, value_name = "N")]
        number: Option<u32>,
    },
    /// Close ublk volumes by device number
    Del {
        /// Close /dev/ublkbN
        #[arg(
            short,
            long,
            value_name = "N",
            required_unless_present = "all",
            conflicts_with = "all"
        )]
        number: Option<u32>,
        /// Close every ublk volume
        #[arg(short, long)]
        all: bool,
        /// As for `close`
        #[arg(long)]
        force: bool,
    },
    /// Serve encrypted volumes to Docker and Podman
    #[command(
        after_help = "Example:\n  docker volume create -d ublk-crypt -o size=10G -o key=prod pgdata"
    )]
    VolumePlugin(PluginArgs),
    /// Change one of the plugin's volumes
    #[command(
        after_help = "Examples:\n  ublk-crypt volume grow pgdata 20G\n  ublk-crypt volume rekey pgdata prod-2"
    )]
    Volume(VolumeArgs),
    /// Show a command's help
    Help {
        command: Option<String>,
        #[arg(short = 't', long = "type", hide = true)]
        kind: Option<String>,
    },
    /// Open a volume that is listed in the crypttab, and stay in the foreground
    #[command(hide = true)]
    Attach {
        name: Name,
        #[arg(long, default_value = CRYPTTAB)]
        crypttab: PathBuf,
    },
    /// Write a systemd unit for each line of the crypttab
    #[command(hide = true)]
    Generator {
        directory: PathBuf,
        early_and_late: Vec<PathBuf>,
        #[arg(long, default_value = CRYPTTAB)]
        crypttab: PathBuf,
    },
    /// Write man pages and shell completions
    #[command(hide = true)]
    Manuals { directory: PathBuf },
    #[command(hide = true)]
    Keeper { name: String },
    #[command(hide = true)]
    Server { name: String },
}

/// An open volume may be named by its link too.
fn volume_name(text: &str) -> Result<Name, &'static str> {
    text.strip_prefix("/dev/ublk-crypt/").unwrap_or(text).parse()
}

pub fn block_size() -> impl TypedValueParser<Value = u32> {
    PossibleValuesParser::new(["512", "1024", "2048", "4096"]).try_map(|size| size.parse::<u32>())
}

#[derive(Args, Default)]
#[command(next_help_heading = "Tuning")]
pub struct TuningArgs {
    /// ublk: one per CPU, up to 16, by default. vhost-user: the most that a client may use
    #[arg(long, value_name = "N", value_parser = value_parser!(u16).range(1..=256))]
    pub queues: Option<u16>,
    /// Requests in flight on each thread
    #[arg(long, value_name = "N", value_parser = value_parser!(u16).range(1..=4096))]
    pub queue_depth: Option<u16>,
    /// Run the queue threads on these CPUs, such as 0-3,8
    #[arg(long, value_name = "LIST")]
    pub cpus: Option<Cpus>,
    /// vhost-user: spin for at most this long per request; 0 never spins [default: 50]
    #[arg(long, value_name = "MICROSECONDS", value_parser = value_parser!(u32).range(..=100_000))]
    pub poll: Option<u32>,
    /// ublk: use real-time priority while requests come one at a time [default: true]
    #[arg(long, value_name = "BOOL")]
    pub realtime: Option<bool>,
    /// The cipher's instructions [default: the fastest that this CPU has]
    #[arg(long, value_parser = ["vaes512", "vaes256", "aesni", "portable"])]
    pub engine: Option<String>,
}

impl From<TuningArgs> for Tuning {
    fn from(arguments: TuningArgs) -> Self {
        let TuningArgs { queues, queue_depth: depth, cpus, poll: poll_micros, realtime, engine } =
            arguments;
        Self { engine, queues, depth, cpus, poll_micros, realtime }
    }
}

#[test]
fn the_definitions_are_consistent() {
    <Program as clap::CommandFactory>::command().debug_assert();
}
