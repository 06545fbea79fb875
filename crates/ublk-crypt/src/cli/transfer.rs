//! `export` and `import`.

use std::fs::{File, FileType, Permissions};
use std::io::{self, IsTerminal, Seek};
use std::os::fd::AsFd;
use std::os::unix::fs::{FileTypeExt, OpenOptionsExt, PermissionsExt};
use std::path::Path;
use std::sync::atomic::Ordering::Relaxed;

use xts_engine::Backend;

use super::console::Asking;
use super::terminal;
use super::unlock::UnlockArgs;
use crate::daemon::open::check_not_abandoned;
use crate::failure::{Context, Exit, Result};
use crate::frontend::stream;
use crate::luks::Source;
use crate::secret::on_locked_stack;
use crate::sys::file::{FileId, start_writeback};
use crate::volume::{Claimed, Location, Policy, Shared, Store, Volume, header};

/// The output is written back in steps of this size, so the disk works while we decrypt.
const WRITEBACK_STEP: u64 = 8 << 20;
/// The most that an ordinary user may ask of a pipe.
const PIPE_SIZE: i32 = 1 << 20;

fn unlocked(
    claimed: &Claimed,
    location: &Location,
    unlock: &UnlockArgs,
    device: &Path,
) -> Result<Volume> {
    let key = unlock.volume_key_at(
        &claimed.header,
        location.header_path(),
        &device.display().to_string(),
    )?;
    let shared = Shared::private()?;
    shared.size.store(claimed.size, Relaxed);
    let policy = Policy { read_only: claimed.store.read_only, allow_discards: false };
    Ok(Volume::new(
        claimed.store.clone(),
        claimed.geometry,
        policy,
        shared,
        &key,
        Backend::fastest(),
    )?)
}

fn holds_data(kind: FileType) -> bool {
    kind.is_file() || kind.is_block_device()
}

/// Fewer, larger transfers. It fails harmlessly on anything but a pipe.
fn widen_pipe(file: &File) {
    let _ = nix::fcntl::fcntl(file, nix::fcntl::FcntlArg::F_SETPIPE_SZ(PIPE_SIZE));
}

pub fn export(device: &Path, target: &Path, unlock: &UnlockArgs) -> Result<()> {
    let location = Location::new(device, unlock.header.as_deref())?;
    let claimed = Claimed::open(&location, true)?;
    let stdout = (target == Path::new("-"))
        .then(|| io::stdout().as_fd().try_clone_to_owned().map(File::from))
        .transpose()?;
    if stdout.as_ref().is_some_and(File::is_terminal) {
        return Err(
            Exit::Invalid.because("standard output is a terminal; name a file, or redirect it")
        );
    }
    let existing = stdout.as_ref().map_or(FileId::at(target), |stdout| FileId::of(stdout).ok());
    let sources = [
        Some(&*location.device),
        location.header.as_deref(),
        unlock
            .key_file
            .as_deref()
            .map(|path| if path == Path::new("-") { "/dev/stdin".as_ref() } else { path }),
        unlock.volume_key_file.as_deref(),
    ];
    // A pipe or socket can be both standard input and standard output.
    let is_disk = stdout
        .as_ref()
        .map_or(target.metadata(), File::metadata)
        .is_ok_and(|found| holds_data(found.file_type()));
    if is_disk
        && existing.is_some_and(|existing| {
            sources.into_iter().flatten().any(|source| FileId::at(source) == Some(existing))
        })
    {
        return Err(Exit::Invalid
            .because("the output is the volume itself, its header or its key; name another file"));
    }

    let volume = unlocked(&claimed, &location, unlock, device)?;
    let (output, _claim) = match stdout {
        Some(stdout) => (stdout, None),
        None => create_output(target, unlock.batch_mode)?,
    };
    widen_pipe(&output);
    let kind = output.metadata()?.file_type();
    let on_disk = holds_data(kind);
    if kind.is_block_device()
        && target != Path::new("-")
        && output.size().and_then(|size| (&output).rewind().map(|()| size))? < claimed.size
    {
        return Err(
            Exit::Invalid.because(format_args!("{} is smaller than the volume", target.display()))
        );
    }
    let bar = terminal::byte_progress(Some(claimed.size));
    let progress = |done: u64| {
        if on_disk && done.is_multiple_of(WRITEBACK_STEP) {
            // Any error comes up again at the end.
            let _ = start_writeback(&output, done - WRITEBACK_STEP, WRITEBACK_STEP);
        }
        bar.set_position(done);
    };
    on_locked_stack(|| stream::export(&volume, &output, progress))??;
    if on_disk {
        output.sync_all().context("cannot flush the output")?;
    }
    Ok(())
}

/// An existing file or disk is claimed first, so that none that is in use is overwritten.
fn create_output(path: &Path, confirmed: bool) -> Result<(File, Option<Store>)> {
    let is_disk = path.metadata().is_ok_and(|found| holds_data(found.file_type()));
    let claim = is_disk.then(|| Store::claim(path, false)).transpose()?;
    if let Some(claim) = &claim {
        check_not_abandoned(path, None)?;
        if header::is_luks(path) {
            return Err(Exit::Invalid.because(format_args!(
                "{} is a LUKS volume or header; remove it first, if it should go",
                path.display()
            )));
        }
        if matches!(claim.id, FileId::Block { .. }) && !confirmed {
            terminal::confirm(
                terminal::controlling_terminal(),
                &format!("This overwrites {}.", path.display()),
            )?;
        }
    }
    let create = || {
        let output =
            File::options().write(true).create(true).truncate(false).mode(0o600).open(path)?;
        if output.metadata()?.is_file() {
            // Some filesystems have no modes to set.
            if output.metadata()?.permissions().mode() & 0o077 != 0 && is_disk {
                output.set_permissions(Permissions::from_mode(0o600))?;
            }
            output.set_len(0)?;
        }
        io::Result::Ok(output)
    };
    Ok((create().context(format_args!("cannot create {}", path.display()))?, claim))
}

pub fn import(source: &Path, device: &Path, unlock: &UnlockArgs) -> Result<()> {
    let piped = source == Path::new("-");
    let mut input = match piped {
        true => terminal::raw_stdin()?,
        false => File::open(source).context(format_args!("cannot read {}", source.display()))?,
    };
    let location = Location::new(device, unlock.header.as_deref())?;
    check_not_abandoned(&location.device, None)?;
    let claimed = Claimed::open(&location, unlock.readonly)?;
    let kind = input.metadata()?.file_type();
    let len = if holds_data(kind) {
        let start = input.stream_position()?;
        let end = input.size()?;
        input.seek(io::SeekFrom::Start(start))?;
        Some(end.saturating_sub(start))
    } else {
        None
    };
    let refusal = match len {
        _ if claimed.store.read_only => Some("the volume is read-only".into()),
        _ if claimed.geometry.data_offset == 0 && header::is_luks(&location.device) => {
Some("the data would overwrite the device's own LUKS header; leave out --header, or erase that header first".into())
}
_ if kind.is_dir() => Some("the input is a folder".into()),
        _ if FileId::of(&input)? == claimed.store.id => {
            Some("the input is the volume itself".into())
        }
        Some(len) if len > claimed.size => {
            Some(format!("the input has {len} bytes and the volume holds {}", claimed.size))
        }
        _ => None::<String>,
    };
    if let Some(refusal) = refusal {
        return Err(Exit::Invalid.because(format_args!("{refusal}; nothing was written")));
    }
    if !unlock.batch_mode {
        let answers = if piped { terminal::controlling_terminal() } else { terminal::raw_stdin() };
        terminal::confirm(answers, &format!("This overwrites the data in {}.", device.display()))?;
    }

    let unlock = UnlockArgs {
        asking: if piped { Asking::Terminal } else { Asking::Stdin },
        ..unlock.clone()
    };
    let volume = unlocked(&claimed, &location, &unlock, device)?;
    widen_pipe(&input);
    let bar = terminal::byte_progress(len);
    on_locked_stack(|| stream::import(&volume, input, |done| bar.set_position(done)))??;
    Ok(())
}
