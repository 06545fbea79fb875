//! What users call an open volume.

use std::str::FromStr;
use std::{fmt, ops::Deref};

use serde::{Deserialize, Serialize};

/// A volume's name. It is safe as a file name, a udev link and part of a unit's name.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Name(String);

impl FromStr for Name {
    type Err = &'static str;

    fn from_str(name: &str) -> Result<Self, Self::Err> {
        let allowed =
            |character: char| character.is_alphanumeric() || "#+-.:=@_".contains(character);
        match (1..=127).contains(&name.len())
            && name.chars().all(allowed)
            && !name.starts_with(['.', '-'])
        {
            true => Ok(Self(name.to_owned())),
            false => Err(
                "a name is 1 to 127 letters, digits and #+-.:=@_, and does not start with . or -",
            ),
        }
    }
}

impl Deref for Name {
    type Target = str;

    fn deref(&self) -> &str {
        &self.0
    }
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.0)
    }
}
