//! The command line. Help, man pages and completions are all made from this.

use std::path::PathBuf;

use clap::{Parser, Subcommand};

use super::control::ControlCommand;
use super::file_name::file_name;
use super::open::OpenArgs;
use super::ublksrv::AddArgs;
use super::unlock::UnlockArgs;
use super::volumes::{PluginArgs, VolumeArgs};
use crate::daemon::Name;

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

isLuks, luksFormat, luksDump, luksAddKey and the other actions on a header run cryptsetup.

Exit codes: 1 bad arguments or header, 2 wrong key or no permission, 3 out of memory,
4 wrong device, 5 busy or name taken.")]
pub struct Program {
    #[command(subcommand)]
    pub command: Command,
    /// cryptsetup's and dm-crypt's options that have nothing to change here.
    #[arg(long = "verbose", global = true, hide = true, action = clap::ArgAction::Count, aliases = [
        "perf-same_cpu_crypt", "perf-submit_from_crypt_cpus", "perf-no_read_workqueue", "perf-no_write_workqueue",
        "perf-high_priority", "disable-keyring", "debug", "debug-json", "disable-locks", "verify-passphrase",
    ], short = 'v', short_alias = 'y')]
    ignored: u8,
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
    #[command(flatten)]
    Control(ControlCommand),
    /// Show what a volume is and whether it can be opened, without a key
    #[command(after_help = "Example:\n  ublk-crypt inspect /dev/sdb2")]
    Inspect {
        #[arg(value_parser = file_name())]
        device: PathBuf,
        /// Read the LUKS header from this file or device
        #[arg(long, value_name = "FILE", value_parser = file_name())]
        header: Option<PathBuf>,
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Copy a volume's plaintext to a file, or to - for standard output
    #[command(after_help = "\
Example:
  ublk-crypt export disk.img - | sha256sum

What it writes is not encrypted. For a backup, use `snapshot`, or `cp` a closed volume.")]
    Export {
        #[arg(value_parser = file_name())]
        device: PathBuf,
        file: PathBuf,
        #[command(flatten)]
        unlock: UnlockArgs,
    },
    /// Overwrite a volume's data with a file, or with - for standard input
    #[command(
        after_help = "Example:\n  zstd -dc debian.raw.zst | ublk-crypt import -q - disk.img --key-file key"
    )]
    Import {
        file: PathBuf,
        #[arg(value_parser = file_name())]
        device: PathBuf,
        /// Take the bytes as they are, even if they look like a VM image, LUKS or a compressed file
        #[arg(long)]
        raw: bool,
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
        #[arg(long, default_value = CRYPTTAB, value_parser = file_name())]
        crypttab: PathBuf,
    },
    /// Write a systemd unit for each line of the crypttab
    #[command(hide = true)]
    Generator {
        directory: PathBuf,
        early_and_late: Vec<PathBuf>,
        #[arg(long, default_value = CRYPTTAB, value_parser = file_name())]
        crypttab: PathBuf,
    },
    /// Write man pages and shell completions
    #[command(hide = true)]
    Manuals { directory: PathBuf },
}

#[test]
fn the_definitions_are_consistent() {
    <Program as clap::CommandFactory>::command().debug_assert();
}

#[test]
fn no_command_takes_a_dash_for_the_name_of_a_file() {
    let program = <Program as clap::CommandFactory>::command();
    let mut streams = Vec::new();
    for command in program.get_subcommands().filter(|command| !command.is_hide_set()) {
        for argument in command.get_arguments() {
            let parser = argument.get_value_parser().clone();
            let is_path = parser.type_id() == std::any::TypeId::of::<PathBuf>();
            let alone = clap::Command::new("test").arg(clap::Arg::new("it").value_parser(parser));
            if is_path
                && alone.try_get_matches_from(["test", "-"]).is_ok()
                && argument.get_id() != "key_file"
            {
                streams.push(format!("{} {}", command.get_name(), argument.get_id()));
            }
        }
    }
    assert_eq!(streams, ["export file", "import file"]);
}
