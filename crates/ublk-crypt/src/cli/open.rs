//! `open`.

use std::io::IsTerminal;
use std::path::{Path, PathBuf};

use clap::Args;
use nix::unistd::{Group, User};

use super::cryptsetup;
use super::failure::{Context, Result};
use super::file_name::file_name;
use super::output::{print, tell};
use super::tuning::{TuningArgs, block_size};
use super::unlock::UnlockArgs;
use crate::daemon::Name;
use crate::daemon::open::{EndpointSpec, Plan, open};
use crate::frontend::ublk;
use crate::frontend::vhost_user::SocketSpec;
use crate::luks::{Header, VolumeKey};
use crate::sys::ExactPath;
use crate::sys::file::FileId;
use crate::volume::{Location, Policy, header, network, open_disk};

#[derive(Args)]
pub struct OpenArgs {
    /// A file or block device, or UUID=, LABEL=, PARTUUID= or PARTLABEL=
    #[arg(value_parser = file_name())]
    pub device: PathBuf,
    /// The volume appears as /dev/ublk-crypt/NAME
    #[arg(required_unless_present = "test_passphrase")]
    pub name: Option<Name>,
    /// Only check the key
    #[arg(long)]
    pub test_passphrase: bool,
    /// Stay attached, and close the volume on SIGTERM or Ctrl-C once it is unused
    #[arg(long)]
    pub foreground: bool,
    /// Remove the disk if its server dies, rather than hold I/O for the next one. `refresh` and
    /// `suspend` are then refused
    #[arg(long, conflicts_with = "vhost_user")]
    pub no_recovery: bool,
    #[arg(long, hide = true)]
    pub persistent: bool,
    /// The block size to advertise [default: that of the disk's GPT, or else the LUKS sector size].
    /// What is laid out with one smaller than the sector may not mount under dm-crypt
    #[arg(long, value_name = "BYTES", value_parser = block_size())]
    pub logical_block_size: Option<u32>,
    /// Serve a virtual machine on this socket, in place of making a block device
    #[arg(long, value_name = "SOCKET", help_heading = "Virtual machines", value_parser = file_name())]
    pub vhost_user: Option<PathBuf>,
    /// Be the destination of a live migration: open beside its source, and write only after it
    #[arg(long, requires = "vhost_user", help_heading = "Virtual machines")]
    pub incoming: bool,
    /// The socket's owner, by name or number
    #[arg(long, value_name = "USER", value_parser = user, requires = "vhost_user", help_heading = "Virtual machines")]
    pub socket_owner: Option<u32>,
    /// The socket's group, by name or number
    #[arg(long, value_name = "GROUP", value_parser = group, requires = "vhost_user", help_heading = "Virtual machines")]
    pub socket_group: Option<u32>,
    /// The socket's mode [default: 0600, or 0660 with --socket-group]
    #[arg(long, value_name = "OCTAL", value_parser = mode, requires = "vhost_user", help_heading = "Virtual machines")]
    pub socket_mode: Option<u32>,
    #[command(flatten)]
    pub unlock: UnlockArgs,
    #[command(flatten)]
    pub tuning: TuningArgs,
}

fn user(text: &str) -> Result<u32, &'static str> {
    text.parse()
        .ok()
        .or_else(|| Some(User::from_name(text).ok()??.uid.as_raw()))
        .ok_or("no such user")
}

fn group(text: &str) -> Result<u32, &'static str> {
    text.parse()
        .ok()
        .or_else(|| Some(Group::from_name(text).ok()??.gid.as_raw()))
        .ok_or("no such group")
}

fn mode(text: &str) -> Result<u32, &'static str> {
    u32::from_str_radix(text, 8)
        .ok()
        .filter(|&mode| mode <= 0o777)
        .ok_or("expected an octal mode, such as 0660")
}

pub fn run(arguments: OpenArgs) -> Result<()> {
    let (device, unlock) = (&arguments.device, arguments.unlock.clone());
    let subject = device.display().to_string();
    if !arguments.test_passphrase {
        return serve(arguments, |header, path| unlock.volume_key_at(header, path, &subject));
    }
    let location = Location::new(device, unlock.header.as_deref())?;
    open_disk(&location.device, false, false)?;
    let path = location.header_path();
    let header = header::read(path)?;
    header.check_supported().context(path.display())?;
    unlock.test(&header, path, &subject)
}

/// `volume_key` is given the header, and the path that it was read from.
pub fn serve(
    arguments: OpenArgs,
    volume_key: impl FnOnce(&Header, &Path) -> Result<VolumeKey>,
) -> Result<()> {
    let unlock = &arguments.unlock;
    let location = Location::new(&arguments.device, unlock.header.as_deref())?;
    let header_path = location.header_path().to_owned();
    let name = arguments.name.expect("only --test-passphrase goes without a name");
    let endpoint = match &arguments.vhost_user {
        Some(socket) => EndpointSpec::VhostUser(SocketSpec {
            path: ExactPath::absolute(socket)?,
            owner: arguments.socket_owner,
            group: arguments.socket_group,
            mode: arguments.socket_mode.unwrap_or(if arguments.socket_group.is_some() {
                0o660
            } else {
                0o600
            }),
        }),
        None => EndpointSpec::Ublk {
            id: None,
            max_request: None,
            recovery: !arguments.no_recovery,
            in_mapper: cryptsetup::is_our_name(),
        },
    };
    if arguments.persistent && unlock.allow_discards {
        tell("--persistent stores nothing in the header; give --allow-discards each time");
    }
    FileId::at(&location.device)
        .and_then(network::local_locks_warning)
        .filter(|_| !arguments.incoming)
        .as_deref()
        .map(tell);
    // Nobody should type a passphrase in vain.
    if arguments.vhost_user.is_none() && unlock.key_file.is_none() && std::io::stdin().is_terminal()
    {
        ublk::check_driver()?;
    }
    let plan = Plan {
        name,
        location,
        policy: Policy { read_only: unlock.readonly, allow_discards: unlock.allow_discards },
        logical_block_size: arguments.logical_block_size,
        tuning: arguments.tuning.into(),
        endpoint,
        incoming: arguments.incoming,
        foreground: arguments.foreground,
    };
    let path = open(plan, |header| volume_key(header, &header_path))?;
    print(format_args!("{}\n", path.display()))
}
