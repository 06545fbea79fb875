//! Questions and progress, for a person at a terminal.

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::AsFd;
use std::time::Duration;

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use nix::sys::signal::{SigSet, Signal};
use nix::sys::termios::{LocalFlags, SetArg, tcgetattr, tcsetattr};

use super::failure::{Exit, Result};
use crate::error::printable;
use crate::secret::Secret;
use crate::sys::first_ready;
use crate::sys::process::catch_signals;

/// The most that a terminal's line holds.
const LONGEST_LINE: usize = 4096;

/// Standard input with no buffer, so that no copy of a key is made and nothing is read ahead.
pub fn raw_stdin() -> io::Result<File> {
    Ok(io::stdin().as_fd().try_clone_to_owned()?.into())
}

pub fn controlling_terminal() -> io::Result<File> {
    File::options().read(true).write(true).open("/dev/tty")
}

/// `None` if the time runs out, or the input ends.
pub fn ask_secret(
    terminal: &File,
    prompt: &str,
    limit: Option<Duration>,
) -> io::Result<Option<Secret>> {
    // Held back until echo is on again, and then delivered as usual.
    let usual_mask = SigSet::thread_get_mask()?;
    let signals =
        catch_signals(&[Signal::SIGINT, Signal::SIGTERM, Signal::SIGQUIT, Signal::SIGHUP])?;
    let usual = tcgetattr(terminal)?;
    let mut silent = usual.clone();
    silent.local_flags.remove(LocalFlags::ECHO);
    tcsetattr(terminal, SetArg::TCSAFLUSH, &silent)?;
    let say = |text: &str| match controlling_terminal() {
        Ok(mut screen) => screen.write_all(text.as_bytes()),
        Err(_) => io::stderr().write_all(text.as_bytes()),
    };
    let line = say(&printable(prompt))
        .and_then(|()| first_ready(&[Some(terminal.as_fd()), Some(signals.as_fd())], limit))
        .and_then(|ready| {
            (ready == Some(0))
                .then(|| Secret::read(terminal, LONGEST_LINE, Some(b'\n')))
                .transpose()
        });
    tcsetattr(terminal, SetArg::TCSANOW, &usual)?;
    say("\n")?;
    usual_mask.thread_set_mask()?;
    Ok(line?.filter(|(line, terminated)| *terminated || !line.is_empty()).map(|(line, _)| line))
}

pub fn confirm(input: io::Result<File>, question: &str) -> Result<()> {
    let mut prompted = false;
    let answer = input.and_then(|input| {
        if io::IsTerminal::is_terminal(&input) {
            write!(io::stderr(), "{} Type YES to go on: ", printable(question))?;
            prompted = true;
        }
        Secret::read(input, LONGEST_LINE, Some(b'\n'))
    });
    match answer {
        Ok((answer, _)) if answer.trim_ascii().eq_ignore_ascii_case(b"yes") => Ok(()),
        _ if prompted => Err(Exit::Invalid.because("not confirmed; nothing was written")),
        _ => Err(Exit::Invalid
            .because(format_args!("{question} Use -q to confirm that without a terminal"))),
    }
}

fn bar(total: Option<u64>, template: &str) -> ProgressBar {
    let style = ProgressStyle::with_template(template).expect("the templates are fixed");
    total
        .map_or_else(ProgressBar::no_length, ProgressBar::new)
        .with_style(style)
        .with_finish(ProgressFinish::AndClear)
}

/// Like all of these, it shows only if standard error is a terminal.
pub fn byte_progress(total: Option<u64>) -> ProgressBar {
    match total {
        Some(_) => bar(total, "{wide_bar} {bytes} of {total_bytes}, {bytes_per_sec}, {eta} left"),
        None => bar(None, "{bytes}, {bytes_per_sec}"),
    }
}

pub fn spinner() -> ProgressBar {
    let spinner = bar(None, "{spinner} {msg}, {elapsed}");
    if !spinner.is_hidden() {
        spinner.enable_steady_tick(Duration::from_millis(120));
    }
    spinner
}
