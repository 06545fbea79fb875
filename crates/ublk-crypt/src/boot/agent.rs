//! Asking for a passphrase or a PIN as systemd-cryptsetup does: first a credential, then what was
//! typed for other volumes, and then the password agents.

use std::os::fd::AsFd;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command};
use std::time::{Duration, Instant};

use nix::sys::signal::{SigSet, Signal, kill};
use nix::unistd::Pid;

use super::time_span::format_timeout;
use crate::daemon::Name;
use crate::error::printable;
use crate::secret::{Secret, keyring};
use crate::sys::first_ready;
use crate::unlock::{
    Answer, Error, Extent, Prompt, Question, output_of, read_credential, start_piped,
};

/// How often to look whether somebody has answered for another volume.
const CACHE_POLL: Duration = Duration::from_millis(200);

const PIN_KEY: &str = "luks2-pin";
/// As long as systemd keeps an answer.
const CACHE_SECONDS: usize = 150;

pub(super) const PASSPHRASE_CREDENTIAL: &str = "cryptsetup.passphrase";
pub(super) const PIN_CREDENTIAL: &str = "cryptsetup.luks2-pin";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Echo {
    Masked,
    Shown,
    Hidden,
}

/// The use of the answers that systemd keeps in the kernel keyring for a few minutes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Cache {
    Shared,
    ReadOnly,
    Off,
}

/// How to ask.
#[derive(Clone, Copy, Debug)]
pub struct Manners {
    pub(super) headless: bool,
    /// For all questions together.
    pub(super) timeout: Duration,
    pub(super) echo: Echo,
    pub(super) cache: Cache,
}

impl Default for Manners {
    fn default() -> Self {
        Self { headless: false, timeout: Duration::MAX, echo: Echo::Masked, cache: Cache::Shared }
    }
}

pub struct Agent<'a> {
    name: &'a Name,
    device: &'a Path,
    manners: Manners,
    warn: fn(&str),
    first_asked: Option<Instant>,
    /// The question being asked: a token's number, or `None` for the passphrase.
    topic: Option<Option<u32>>,
    /// The answers that this question has had.
    given: Vec<Secret>,
}

impl<'a> Agent<'a> {
    pub fn new(name: &'a Name, device: &'a Path, manners: Manners, warn: fn(&str)) -> Self {
        Self { name, device, manners, warn, first_asked: None, topic: None, given: Vec::new() }
    }

    /// Splits a list of answers, and remembers them.
    fn split(&mut self, list: &[u8], separator: u8) -> Result<Vec<Secret>, Error> {
        let list = list.strip_suffix(&[separator]).unwrap_or(list);
        let copies = || list.split(|&byte| byte == separator).map(Secret::copy_of);
        self.given.extend(copies().collect::<Result<Vec<_>, _>>()?);
        Ok(copies().collect::<Result<_, _>>()?)
    }

    fn news_in_cache(&mut self, key_name: &str) -> Result<Option<Answer>, Error> {
        let cached = (self.manners.cache != Cache::Off).then(|| keyring::read(key_name).ok());
        let Some(cached) = cached.flatten() else { return Ok(None) };
        let mut news = Vec::new();
        for answer in cached.split(|&byte| byte == 0) {
            if !self.given.iter().any(|given| **given == *answer) {
                news.extend(self.split(answer, 0)?);
            }
        }
        Ok((!news.is_empty()).then_some(Answer::Stored(news)))
    }

    fn start_asking(&mut self, question: Question<'_>, key_name: &str) -> Result<Child, Error> {
        let waited = self.first_asked.get_or_insert_with(Instant::now).elapsed();
        let timeout = match self.manners.timeout {
            Duration::MAX => "0".into(),
            timeout => format_timeout(timeout.checked_sub(waited).ok_or(Error::NoAnswer)?),
        };
        let mut agent = Command::new("systemd-ask-password");
        agent.args(["--no-tty", "--multiple", "--icon=drive-harddisk"]);
        agent.arg(format!("--timeout={timeout}"));
        agent.arg(match self.manners.echo {
            Echo::Masked => "--echo=masked",
            Echo::Shown => "--echo=yes",
            Echo::Hidden => "--echo=no",
        });
        if self.manners.cache == Cache::Shared && matches!(question, Question::Passphrase) {
            agent.arg(format!("--keyname={key_name}"));
        }
        // It sees a blocked SIGTERM and tidies up. An unblocked one kills it before it has removed
        // its socket, which then starts clevis again and again until systemd gives that up.
        let blocked = SigSet::from(Signal::SIGTERM);
        // SAFETY: the closure makes one system call, and neither locks nor allocates.
        unsafe { agent.pre_exec(move || Ok(blocked.thread_block()?)) };
        let wanted = match question {
            Question::Passphrase => {
                // clevis answers only this form.
                agent.arg(format!("--id=cryptsetup:{}", printable(&self.device.to_string_lossy())));
                "passphrase".into()
            }
            Question::Pin(token) => format!("{} PIN", printable(&token.kind)),
        };
        Ok(start_piped(agent.arg(format!("Please enter {wanted} for disk {}:", self.name)))?)
    }
}

impl Prompt for Agent<'_> {
    fn ask(&mut self, question: Question<'_>) -> Result<Answer, Error> {
        let (topic, credential, key_name) = match question {
            Question::Passphrase => (None, PASSPHRASE_CREDENTIAL, "cryptsetup"),
            Question::Pin(token) => (Some(token.id), PIN_CREDENTIAL, PIN_KEY),
        };
        if self.topic.replace(topic) != Some(topic) {
            self.given.clear();
            match read_credential(credential, Extent::default()) {
                Ok(Some(list)) => return Ok(Answer::Stored(self.split(&list, 0)?)),
                Ok(None) => {}
                Err(error) => self.warn(&error.to_string()),
            }
        }
        if self.manners.headless {
            return Err(Error::NobodyToAsk);
        }
        if let Some(answer) = self.news_in_cache(key_name)? {
            return Ok(answer);
        }
        // `--accept-cached` would end at any entry of the cache, even one that has failed already.
        let mut agent = self.start_asking(question, key_name)?;
        while first_ready(&[agent.stdout.as_ref().map(AsFd::as_fd)], Some(CACHE_POLL))?.is_none() {
            if let Some(answer) = self.news_in_cache(key_name).transpose() {
                // On this signal it withdraws its question.
                kill(Pid::from_raw(agent.id() as i32), Signal::SIGTERM)
                    .map_err(std::io::Error::from)?;
                agent.wait()?;
                return answer;
            }
        }
        let list = output_of(agent)?.ok_or(Error::NoAnswer)?;
        Ok(Answer::Typed(self.split(&list, b'\n')?))
    }

    fn pin_accepted(&self, pin: &[u8]) {
        if self.manners.cache == Cache::Shared {
            // Without it, the other volumes ask for themselves.
            let _ = keyring::remember(PIN_KEY, pin, CACHE_SECONDS);
        }
    }

    fn shows_questions(&self) -> bool {
        true
    }

    fn warn(&self, message: &str) {
        (self.warn)(message);
    }
}
