//! Starting our own processes. Each gets a channel as its standard input, and the key through that.

use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use zeroize::Zeroize;

use super::channel::Channel;
use super::error::{Error, Result};
use super::messages::{Answer, Handoff};
use super::name::Name;
use super::systemd;
use crate::error::IoContext;
use crate::luks::VolumeKey;
use crate::sys::Fd;
use crate::sys::file::path_of;
use crate::sys::process::{Process, close_inherited_on_exec};

/// The running binary, even after an upgrade has replaced its file.
pub const THIS_PROGRAM: &str = "/proc/self/exe";

fn own_program(program: &Path, role: &str, name: &Name) -> Command {
    let mut command = Command::new(program);
    command.arg0("ublk-crypt").args([role, name]);
    command
}

pub(super) fn server(name: &Name, serves_kernel: bool) -> io::Result<(Process, Channel)> {
    let (near, far) = Channel::pair()?;
    let mut command = own_program(THIS_PROGRAM.as_ref(), "server", name);
    if serves_kernel {
        // At the end of a shutdown, systemd kills every process but root's whose names start so. It
        // goes on to write to whatever is still stacked on a disk, and would wait for ever.
        command.arg0("@ublk-crypt");
    }
    // Its own group keeps Ctrl-Z in a terminal from freezing the disk.
    command.stdin(OwnedFd::from(far)).stdout(Stdio::null()).process_group(0);
    let mut child = command.spawn()?;
    let process =
        Process::open(child.id()).inspect_err(|_| drop(child.kill().and(child.wait())))?;
    Ok((process, near))
}

/// Queues the handoff in a socket, where it waits for whoever is started with that as input.
fn queue_handoff(handoff: &mut Handoff, key: Option<&VolumeKey>) -> io::Result<OwnedFd> {
    let (near, far) = Channel::pair()?;
    // Nobody is reading yet, so a full socket must be an error and not a wait.
    near.set_timeout(Some(Duration::from_millis(1)))?;
    handoff.key_checksum = key.map(VolumeKey::checksum);
    near.send(handoff)?;
    near.send_key(key.map_or(&[], |key| key))?;
    close_inherited_on_exec();
    Ok(far.into())
}

/// Turns this process into a keeper, which also rids its memory of any passphrase. Returns only if
/// that fails, with the key either as it was or absent.
pub(super) fn become_keeper(
    program: &File,
    mut handoff: Handoff,
    key: &mut Option<VolumeKey>,
) -> Error {
    let mut attempt = || {
        let input = queue_handoff(&mut handoff, key.as_ref())?;
        let mut command = own_program(&path_of(program), "keeper", &handoff.record.name);
        command.stdin(input.try_clone()?);
        let Some((checksum, mut bytes)) = key.take().map(|key| (key.checksum(), key.into_secret()))
        else {
            return Err::<(), _>(command.exec());
        };
        // The kernel frees our memory without wiping it.
        bytes.zeroize();
        let error = command.exec();
        let taken_back = Channel::from(input).take_back_key(&mut bytes);
        *key = VolumeKey::received(bytes, &handoff.record.fingerprint, checksum).ok();
        taken_back.and(Err(error))
    };
    attempt().doing("cannot start the keeper").expect_err("exec returns only errors").into()
}

/// Starts a keeper in the background, and waits until it serves or has given up.
pub(super) fn keeper(program: &File, mut handoff: Handoff, key: &VolumeKey) -> Result<()> {
    let (answers, requester) = Channel::pair()?;
    handoff.requester = Some(Fd::new(requester));
    let name = handoff.record.name.clone();
    let mut command = if systemd::manages_us() {
        handoff.leave_control_groups = false;
        let mut scope = systemd::scope_for(&handoff.record);
        let path = format!("/proc/{}/fd/{}", std::process::id(), program.as_raw_fd());
        // A name that says what it is, unless an upgrade has replaced the file.
        let named = std::fs::read_link(&path).ok().filter(|path| path.exists());
        scope.arg(named.unwrap_or(path.into())).args(["keeper", &name]);
        scope
    } else {
        own_program(&path_of(program), "keeper", &name)
    };
    let input = queue_handoff(&mut handoff, Some(key))?;
    command.stdin(input).stdout(Stdio::null()).stderr(Stdio::piped()).env_remove("NOTIFY_SOCKET");
    let child = command.spawn().doing("cannot start the keeper")?;
    drop((command, handoff));
    match answers.receive::<Answer<Option<String>>>() {
        Ok(answer) => Ok(answer.map(drop)?),
        Err(_) => Err(cause_of_death(child)?),
    }
}

fn cause_of_death(keeper: Child) -> io::Result<Error> {
    // One of its threads may be waiting for the disk, until we have removed that.
    if !Process::open(keeper.id())?.ends_within(Some(Duration::from_secs(1))) {
        return Ok(Error::KilledStarting("keeper"));
    }
    let output = keeper.wait_with_output()?;
    let said = String::from_utf8_lossy(&output.stderr);
    Ok(match output.status.signal() {
        Some(libc::SIGKILL) => Error::KilledStarting("keeper"),
        _ => {
            let how = format!("ended ({}: {})", output.status, said.trim());
            Error::DiedStarting { process: "keeper", how }
        }
    })
}
