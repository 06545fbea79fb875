//! Answers the questions of unlocking from a terminal or a pipe.

use std::fs::File;
use std::io::IsTerminal;
use std::time::Duration;

use super::output::tell;
use super::terminal;
use crate::luks::Keyslot;
use crate::unlock::{Answer, Error, Extent, Prompt, Question};

/// Where a passphrase comes from when no option gives one.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum Asking {
    #[default]
    Stdin,
    /// Standard input carries data.
    Terminal,
    Nobody,
}

pub struct Console<'a> {
    /// Names the volume in a question.
    pub subject: &'a str,
    pub asking: Asking,
    /// Standard input was named as the key file, so a newline does not end the key.
    pub is_key_file: bool,
    pub extent: Extent,
    pub timeout: Option<Duration>,
}

impl Console<'_> {
    fn input(&self) -> Result<File, Error> {
        match self.asking {
            Asking::Stdin => Ok(terminal::raw_stdin()?),
            Asking::Terminal if !self.is_key_file => {
                terminal::controlling_terminal().map_err(|_| Error::NobodyToAsk)
            }
            _ => Err(Error::NobodyToAsk),
        }
    }
}

impl Prompt for Console<'_> {
    fn ask(&mut self, question: Question<'_>) -> Result<Answer, Error> {
        let (input, subject) = (self.input()?, self.subject);
        let (text, extent, is_key_file) = match question {
            Question::Passphrase => {
                (format!("Enter passphrase for {subject}: "), self.extent, self.is_key_file)
            }
            Question::Pin(token) => {
                let text = format!("Enter {} PIN for {subject}, or nothing to skip: ", token.kind);
                (text, Extent::default(), false)
            }
        };
        if !input.is_terminal() {
            return extent.read_stdin(input, (!is_key_file).then_some(b'\n')).map(Answer::Piped);
        }
        if extent.offset > 0 {
            return Err(Error::OffsetAtTerminal);
        }
        let typed = terminal::ask_secret(&input, &text, self.timeout)?;
        Ok(Answer::Typed(vec![typed.ok_or(Error::NoAnswer)?]))
    }

    fn shows_questions(&self) -> bool {
        self.input().is_ok_and(|input| input.is_terminal())
    }

    fn warn(&self, message: &str) {
        tell(message);
    }

    fn progress(&self) -> Box<dyn Fn(&Keyslot)> {
        let spinner = terminal::spinner();
        Box::new(move |slot| spinner.set_message(format!("Trying keyslot {}", slot.id)))
    }
}
