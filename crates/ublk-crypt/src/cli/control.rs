//! The commands that act on an open volume.

use clap::Subcommand;

use super::output::tell;
use super::stats::{self, StatsArgs};
use super::status;
use super::tuning::TuningArgs;
use super::unlock::UnlockArgs;
use crate::daemon::{Name, commands};
use crate::failure::Result;

#[derive(Subcommand)]
pub enum ControlCommand {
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
}

/// An open volume may be named by its link too.
fn volume_name(text: &str) -> Result<Name, &'static str> {
    text.strip_prefix("/dev/ublk-crypt/").unwrap_or(text).parse()
}

impl ControlCommand {
    pub fn run(self) -> Result<()> {
        let noted = |note: Option<String>| note.iter().for_each(|note| tell(note));
        match self {
            Self::Close { name, force, .. } => commands::close(&name, force).map(noted),
            Self::Status { name, json } => status::run(name, json),
            Self::Stats(arguments) => stats::run(arguments),
            Self::Resize { name } => commands::resize(&name).map(noted),
            Self::Refresh { name, tuning } => commands::refresh(&name, tuning.into()).map(noted),
            Self::Suspend { name } => commands::suspend(&name).map(noted),
            Self::Resume { name, unlock } => {
                commands::resume(&name, unlock.header.as_deref(), |header| {
                    unlock.volume_key(header, &name)
                })
                .map(noted)
            }
        }
    }
}
