//! Names.

use std::str::FromStr;
use std::{fmt, ops::Deref};

use serde::{Deserialize, Serialize};

/// The name of a volume or a key. It cannot leave a folder or pass for an option.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct Label(String);

impl TryFrom<String> for Label {
    type Error = &'static str;

    fn try_from(name: String) -> Result<Self, Self::Error> {
        let allowed =
            name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_.-".contains(&byte));
        match allowed
            && name.len() <= 120
            && name.starts_with(|first: char| first.is_ascii_alphanumeric())
        {
            true => Ok(Self(name)),
            false => Err(
                "a name is up to 120 letters, digits and _.-, and starts with a letter or digit",
            ),
        }
    }
}

impl FromStr for Label {
    type Err = &'static str;

    fn from_str(name: &str) -> Result<Self, Self::Err> {
        name.to_owned().try_into()
    }
}

impl Deref for Label {
    type Target = str;

    fn deref(&self) -> &str {
        &self.0
    }
}

impl fmt::Display for Label {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_cannot_escape() {
        for name in ["", "..", "../x", "a/b", ".draft-a", "-a", "a b"] {
            assert!(name.parse::<Label>().is_err(), "{name}");
        }
    }
}
