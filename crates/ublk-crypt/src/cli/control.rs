//! The commands that act on an open volume.

use std::path::PathBuf;

use clap::{Args, Subcommand};

use super::failure::Result;
use super::file_name::file_name;
use super::output::tell;
use super::stats::{self, StatsArgs};
use super::status::{self, volume_name};
use super::terminal;
use super::tuning::TuningArgs;
use super::unlock::UnlockArgs;
use crate::daemon::{Name, commands, snapshot};

/// What scripts give cryptsetup whatever the action. An open volume needs none of it.
#[derive(Args)]
pub struct NeedlessArgs {
    #[arg(short = 'q', long, hide = true)]
    batch_mode: bool,
    #[arg(long, hide = true, value_parser = file_name())]
    header: Option<PathBuf>,
    #[arg(short = 'M', long = "type", hide = true)]
    kind: Option<String>,
    #[arg(short = 'd', long, hide = true)]
    key_file: Option<PathBuf>,
    #[arg(short = 'T', long, hide = true)]
    tries: Option<u32>,
    #[arg(short = 't', long, hide = true)]
    timeout: Option<u64>,
}

#[derive(Subcommand)]
pub enum ControlCommand {
    /// Flush a volume and stop serving it
    #[command(aliases = ["luksClose", "remove", "plainClose", "loopaesClose", "tcryptClose", "bitlkClose", "fvault2Close"])]
    #[command(after_help = "Example:\n  umount /mnt && ublk-crypt close data")]
    Close {
        #[arg(value_parser = volume_name)]
        name: Name,
        /// Close it even if it is in use, suspended or dead. Its users get I/O errors
        #[arg(long)]
        force: bool,
        /// If it is in use, return at once and close it when it no longer is
        #[arg(long, conflicts_with = "force")]
        deferred: bool,
        /// Call off a deferred close
        #[arg(long, conflicts_with_all = ["force", "deferred"])]
        cancel_deferred: bool,
        #[command(flatten)]
        needless: NeedlessArgs,
    },
    /// Show one open volume, or list them all
    #[command(after_help = "Example:\n  ublk-crypt status data --json")]
    Status {
        #[arg(value_parser = volume_name)]
        name: Option<Name>,
        /// Print JSON
        #[arg(long)]
        json: bool,
        #[command(flatten)]
        needless: NeedlessArgs,
    },
    /// Show requests, errors and latency
    #[command(
        after_help = "Examples:\n  ublk-crypt stats data --interval 1\n  ublk-crypt stats --prometheus"
    )]
    Stats(StatsArgs),
    /// Grow an open volume to fill its backing store
    #[command(mut_args = |option| if option.is_positional() { option } else { option.hide(true) })]
    #[command(after_help = "Example:\n  truncate -s +10G disk.img && ublk-crypt resize data")]
    Resize {
        #[arg(value_parser = volume_name)]
        name: Name,
        // cryptsetup needs the key for this, so its scripts give one. We do not.
        #[command(flatten)]
        unlock: UnlockArgs,
    },
    /// Move an open volume to this program and to new options, without stopping its I/O
    #[command(after_help = "Example:\n  ublk-crypt refresh vm --cpus 4-7 --poll 0")]
    Refresh {
        #[arg(value_parser = volume_name)]
        name: Name,
        #[command(flatten)]
        tuning: TuningArgs,
        #[command(flatten)]
        needless: NeedlessArgs,
    },
    /// Copy an open volume as it is at one instant, still encrypted. It needs no key
    #[command(after_help = "Example:\n  ublk-crypt snapshot data /backup/data.luks")]
    Snapshot {
        #[arg(value_parser = volume_name)]
        name: Name,
        /// A new file
        #[arg(value_parser = file_name())]
        file: PathBuf,
        /// Copy the volume's detached header to this new file
        #[arg(long, value_name = "FILE", value_parser = file_name())]
        header: Option<PathBuf>,
    },
    /// Hold a volume's I/O and wipe its key from memory
    #[command(alias = "luksSuspend")]
    Suspend {
        #[arg(value_parser = volume_name)]
        name: Name,
        #[command(flatten)]
        needless: NeedlessArgs,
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

impl ControlCommand {
    pub fn run(self) -> Result<()> {
        let note = match self {
            Self::Close { name, cancel_deferred: true, .. } => {
                commands::cancel_deferred_close(&name)?
            }
            Self::Close { name, deferred: true, .. } => commands::close_when_unused(&name)?,
            Self::Close { name, force, .. } => commands::close(&name, force)?,
            Self::Status { name: Some(name), json, .. } => return status::show(&name, json),
            Self::Status { name: None, json, .. } => return status::list(json),
            Self::Stats(arguments) => return stats::run(arguments),
            Self::Resize { name, .. } => commands::resize(&name)?,
            Self::Refresh { name, tuning, .. } => commands::refresh(&name, tuning.into())?,
            Self::Snapshot { name, file, header } => {
                let bar = terminal::byte_progress(Some(0));
                snapshot(&name, &file, header.as_deref(), |done, total| {
                    bar.set_length(total);
                    bar.set_position(done);
                })?
            }
            Self::Suspend { name, .. } => commands::suspend(&name)?,
            Self::Resume { name, unlock } => {
                let key = |header: &_| unlock.volume_key(header, &name);
                commands::resume(&name, unlock.header.as_deref(), key)?
            }
        };
        note.as_deref().map(tell);
        Ok(())
    }
}
