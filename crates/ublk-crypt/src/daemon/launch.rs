//! Starting our own processes. Each gets a channel as its standard input, and the key through that.

use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, Stdio};

use zeroize::Zeroize;

use super::channel::Channel;
use super::messages::{Handoff, Reply};
use super::{Name, systemd};
use crate::failure::{Context, Exit, Failure, Result};
use crate::luks::VolumeKey;
use crate::sys::Fd;
use crate::sys::process::{Process, close_inherited_on_exec};

/// The running binary, even after an upgrade has replaced its file.
pub const THIS_PROGRAM: &str = "/proc/self/exe";

fn own_program(program: &Path, role: &str, name: &Name) -> Command {
    let mut command = Command::new(program);
    command.arg0("ublk-crypt").args([role, name]);
    command
}

pub(super) fn server(name: &Name) -> io::Result<(Process, Channel)> {
    let (near, far) = Channel::pair()?;
    let mut command = own_program(THIS_PROGRAM.as_ref(), "server", name);
    // Its own group keeps Ctrl-Z in a terminal from freezing the disk.
    let child = command.stdin(OwnedFd::from(far)).stdout(Stdio::null()).process_group(0).spawn()?;
    Ok((Process::open(child.id())?, near))
}

/// Queues the handoff in a socket, where it waits for whoever is started with that as input.
fn queue_handoff(handoff: &Handoff, key: &[u8]) -> io::Result<OwnedFd> {
    let (near, far) = Channel::pair()?;
    // Nobody is reading yet, so a full socket must be an error and not a wait.
    near.set_patience(Some(std::time::Duration::from_millis(1)))?;
    near.send(handoff)?;
    near.send_key(key)?;
    close_inherited_on_exec();
    Ok(far.into())
}

/// Turns this process into a keeper, which also rids its memory of any passphrase. Returns only if
/// that fails, with the key either as it was or absent.
pub(super) fn become_keeper(
    program: &Path,
    handoff: &Handoff,
    key: &mut Option<VolumeKey>,
) -> Failure {
    let mut attempt = || -> io::Result<io::Error> {
        let input = queue_handoff(handoff, key.as_deref().unwrap_or_default())?;
        let mut command = own_program(program, "keeper", &handoff.record.name);
        command.stdin(input.try_clone()?);
        let Some((checksum, mut bytes)) = key.take().map(|key| (key.checksum(), key.into_secret()))
        else {
            return Ok(command.exec());
        };
        // The kernel frees our memory without wiping it.
        bytes.zeroize();
        let error = command.exec();
        Channel::from(input).take_back_key(&mut bytes)?;
        *key = VolumeKey::received(bytes, &handoff.record.fingerprint, checksum).ok();
        Ok(error)
    };
    Exit::Invalid.because(format_args!(
        "cannot start the keeper: {}",
        attempt().unwrap_or_else(|error| error)
    ))
}

/// Starts a keeper in the background, and waits until it serves or has given up.
pub(super) fn keeper(mut handoff: Handoff, key: &[u8]) -> Reply {
    let (answers, requester) = Channel::pair()?;
    handoff.requester = Some(Fd::new(requester));
    let name = handoff.record.name.clone();
    let mut command = if systemd::manages_us() {
        let mut scope = systemd::scope_for(&handoff.record);
        // An upgrade may have replaced our file while we were running.
        let program = Some(std::env::current_exe()?).filter(|path| path.exists());
        scope
            .arg(program.unwrap_or(format!("/proc/{}/exe", std::process::id()).into()))
            .args(["keeper", &name]);
        scope
    } else {
        own_program(THIS_PROGRAM.as_ref(), "keeper", &name)
    };
    command.stdin(queue_handoff(&handoff, key)?).stdout(Stdio::null()).stderr(Stdio::piped());
    let child = command.env_remove("NOTIFY_SOCKET").spawn().context("cannot start the keeper")?;
    drop((command, handoff));
    match answers.receive::<Reply>() {
        Ok(reply) => reply,
        Err(_) => last_words(child),
    }
}

fn last_words<T>(child: std::process::Child) -> Result<T> {
    let output = child.wait_with_output()?;
    let said = String::from_utf8_lossy(&output.stderr);
    Err(Exit::Invalid.because(format_args!(
        "the keeper ended early ({}): {}",
        output.status,
        said.trim()
    )))
}
