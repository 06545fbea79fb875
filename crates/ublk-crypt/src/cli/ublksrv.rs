//! `add`, `recover`, `list` and `del`: ublksrv's commands, as a thin layer over `open` and `close`.
//!
//! ublksrv runs `ublk.crypt add ARGUMENTS --eventfd FD`, with no standard descriptors.

use std::fs::File;
use std::io::Write;
use std::path::PathBuf;

use clap::{Args, value_parser};

use super::console::Asking;
use super::failure::{Exit, Result};
use super::file_name::file_name;
use super::output::tell;
use super::status;
use super::tuning::block_size;
use super::unlock::UnlockArgs;
use crate::daemon::open::{EndpointSpec, Plan, open};
use crate::daemon::{Name, Tuning, VolumeInfo, commands, registry};
use crate::sys::process::inherited_descriptor;
use crate::volume::{Location, Policy, header};

/// ublksrv's short options mean other things than cryptsetup's, so those lose theirs here.
#[derive(Args)]
#[command(mut_arg("key_file", |arg| arg.short(None)), mut_arg("timeout", |arg| arg.short(None)))]
#[command(mut_arg("readonly", |arg| arg.short(None)), mut_arg("batch_mode", |arg| arg.short(None)))]
#[command(mut_arg("kind", |arg| arg.long("luks-type")))]
pub struct AddArgs {
    /// The kind of ublk target
    #[arg(short, long = "type", value_name = "TYPE", value_parser = ["crypt"])]
    target: Option<String>,
    /// The LUKS file or device
    #[arg(short, long, value_name = "DEVICE", value_parser = file_name())]
    file: Option<PathBuf>,
    /// The volume's name [default: luks-UUID]
    #[arg(long)]
    name: Option<Name>,
    /// Make /dev/ublkbN; -1 takes any free number
    #[arg(short, long, value_name = "N", allow_negative_numbers = true, value_parser = value_parser!(i32).range(-1..))]
    number: Option<i32>,
    /// As for `open`
    #[arg(short, long, value_name = "N", value_parser = value_parser!(u16).range(1..))]
    queues: Option<u16>,
    /// As `--queue-depth` for `open`
    #[arg(short, long, value_name = "N", value_parser = value_parser!(u16).range(1..=4096))]
    depth: Option<u16>,
    /// The largest request
    #[arg(long = "max_io_buf_bytes", value_name = "BYTES", value_parser = value_parser!(u32).range(4096..=32 << 20))]
    max_request: Option<u32>,
    /// As for `open`
    #[arg(long, value_name = "BYTES", value_parser = block_size())]
    logical_block_size: Option<u32>,
    /// 0 is as `--no-recovery` for `open` [default: 1]
    #[arg(short = 'r', long = "user_recovery", value_name = "0|1", value_parser = ["0", "1"], hide_possible_values = true)]
    recovery: Option<String>,
    /// Accepted; requests in flight are always replayed
    #[arg(short = 'i', long = "user_recovery_reissue", value_name = "0|1", value_parser = ["0", "1"], hide_possible_values = true)]
    reissue: Option<String>,
    /// Only 0: requests wait for recovery and never fail because of it
    #[arg(short = 'e', long = "user_recovery_fail_io", value_name = "0|1", value_parser = ["0", "1"], hide_possible_values = true)]
    fail_io: Option<String>,
    #[arg(long, hide = true, value_parser = value_parser!(i32).range(3..))]
    eventfd: Option<i32>,
    #[command(flatten)]
    unlock: UnlockArgs,
}

impl AddArgs {
    fn id(&self) -> Option<u32> {
        self.number.and_then(|number| number.try_into().ok())
    }

    fn open(self, name: Name, location: Location, launcher: Option<File>) -> Result<()> {
        if self.fail_io.as_deref() == Some("1") {
            return Err(Exit::Invalid.because(
                "-e 1 is not supported: failing requests during recovery would lose writes",
            ));
        }
        let header_path = location.header_path().to_owned();
        let plan = Plan {
            name: name.clone(),
            location,
            policy: Policy {
                read_only: self.unlock.readonly,
                allow_discards: self.unlock.allow_discards,
            },
            logical_block_size: self.logical_block_size,
            tuning: Tuning { queues: self.queues, depth: self.depth, ..Tuning::default() },
            endpoint: EndpointSpec::Ublk {
                id: self.id(),
                max_request: self.max_request,
                recovery: self.recovery.as_deref() != Some("0"),
                in_mapper: false,
            },
            incoming: false,
            foreground: false,
        };
        let unlock = UnlockArgs {
            asking: if launcher.is_some() { Asking::Nobody } else { Asking::Stdin },
            ..self.unlock
        };
        open(plan, |header| unlock.volume_key_at(header, &header_path, &name))?;
        let found = registry::get(&name)?;
        match (launcher, found.device_number()) {
            (Some(mut launcher), Some(id)) => {
                Ok(launcher.write_all(&(u64::from(id) + 1).to_ne_bytes())?)
            }
            _ => print_list(&[found]),
        }
    }

    fn launcher(&self) -> Result<Option<File>> {
        Ok(self.eventfd.map(inherited_descriptor).transpose()?.map(File::from))
    }
}

pub fn add(arguments: AddArgs) -> Result<()> {
    let launcher = arguments.launcher()?;
    let device = arguments
        .file
        .as_ref()
        .ok_or_else(|| Exit::Invalid.because("name the LUKS file or device with -f"))?;
    let location = Location::new(device, arguments.unlock.header.as_deref())?;
    let name = match &arguments.name {
        Some(name) => name.clone(),
        None => format!("luks-{}", header::describe(location.header_path())?.uuid)
            .parse()
            .map_err(|_| {
                Exit::Invalid
                    .because("the volume's UUID cannot serve as a name; give one with --name")
            })?,
    };
    arguments.open(name, location, launcher)
}

pub fn recover(arguments: AddArgs) -> Result<()> {
    let launcher = arguments.launcher()?;
    let id = arguments
        .id()
        .ok_or_else(|| Exit::Invalid.because("name the device to recover with -n"))?;
    let volume = numbered(Some(id))?.remove(0);
    let header = arguments.unlock.header.as_deref().or(volume.location().header.as_deref());
    let location =
        Location::new(arguments.file.as_deref().unwrap_or(&volume.location().device), header)?;
    arguments.open(volume.name().clone(), location, launcher)
}

pub fn list(number: Option<u32>) -> Result<()> {
    print_list(&numbered(number)?)
}

pub fn delete(number: Option<u32>, force: bool) -> Result<()> {
    // One volume in use does not keep the others open.
    let outcomes: Vec<_> =
        numbered(number)?.iter().map(|found| commands::close(found.name(), force)).collect();
    outcomes.iter().flatten().flatten().for_each(|note| tell(note));
    for outcome in outcomes {
        outcome?;
    }
    Ok(())
}

fn print_list(volumes: &[VolumeInfo]) -> Result<()> {
    status::table(
        volumes,
        ["block_device", "name", "state", "size", "queues", "queue_depth", "device"],
    )
}

/// The volume on /dev/ublkbN, or all ublk volumes.
fn numbered(number: Option<u32>) -> Result<Vec<VolumeInfo>> {
    let mut volumes = registry::all()?;
    volumes.retain(|found| {
        found.device_number().is_some_and(|id| number.is_none_or(|number| number == id))
    });
    match number {
        Some(number) if volumes.is_empty() => Err(Exit::WrongDevice.because(format_args!(
            "/dev/ublkb{number} is not one of our volumes; `ublk-crypt list` shows them"
        ))),
        _ => Ok(volumes),
    }
}
