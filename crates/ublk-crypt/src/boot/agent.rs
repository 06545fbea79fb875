//! Asking systemd's password agents.

use std::process::Command;
use std::time::Duration;

use crate::daemon::log;
use crate::unlock::{Answer, Error, Prompt, Question, output_of};

pub struct Agent {
    pub subject: String,
    pub headless: bool,
    pub timeout: Option<Duration>,
    pub asked: bool,
}

impl Prompt for Agent {
    fn ask(&mut self, _: Question<'_>) -> Result<Answer, Error> {
        if self.headless {
            return Err(Error::NobodyToAsk);
        }
        let first = !std::mem::replace(&mut self.asked, true);
        let mut agent = Command::new("systemd-ask-password");
        agent
            .args(["-n", "--no-tty", "--icon=drive-harddisk"])
            // It would give the same answer every time.
            .args(first.then_some("--credential=cryptsetup.passphrase"))
            .arg(format!("--id=ublk-crypt:{}", self.subject))
            .arg(format!("--timeout={}", self.timeout.unwrap_or_default().as_secs()))
            .arg(format!("Enter passphrase for {}:", self.subject));
        Ok(Answer::Typed(vec![output_of(&mut agent)?.ok_or(Error::NoAnswer)?]))
    }

    fn shows_questions(&self) -> bool {
        true
    }

    fn warn(&self, message: &str) {
        log(message);
    }
}
