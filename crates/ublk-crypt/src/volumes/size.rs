//! Sizes, as people write them.

use std::str::FromStr;

use serde::{Deserialize, Serialize};

const MIB: u64 = 1 << 20;

/// Bytes, rounded up to whole mebibytes. As in Docker, `G`, `GB` and `GiB` all mean 2^30.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Size(pub u64);

impl Size {
    pub const LEAST: Self = Self(16 * MIB);
    pub const LEAST_FOR_XFS: Self = Self(300 * MIB);

    /// `None` if that is more than any volume can have.
    pub fn at_least(bytes: u64) -> Option<Self> {
        (bytes <= 1 << 50).then(|| Self(bytes.next_multiple_of(MIB)))
    }
}

impl FromStr for Size {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        const EXPECTED: &str = "expected a size from 16M to 1P, such as 512M or 1.5G";
        let text = text.trim().to_ascii_lowercase();
        let (number, unit) = text.split_at(
            text.find(|next: char| !next.is_ascii_digit() && next != '.').unwrap_or(text.len()),
        );
        let unit = unit.trim_start();
        let unit =
            ["ib", "b", "i"].iter().find_map(|suffix| unit.strip_suffix(suffix)).unwrap_or(unit);
        let power = ["", "k", "m", "g", "t", "p"]
            .iter()
            .position(|known| *known == unit)
            .ok_or(EXPECTED)?;
        let bytes = number.parse::<f64>().map_err(|_| EXPECTED)? * 1024f64.powi(power as i32);
        Self::at_least(bytes as u64).filter(|_| bytes as u64 >= Self::LEAST.0).ok_or(EXPECTED)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_read_as_people_write_them() {
        for text in ["1.5G", "1536m", "1.5 GiB", "1536Mi", "1.5gb", "1610612736", "1610612735B"] {
            assert_eq!(text.parse(), Ok(Size(1536 * MIB)), "{text}");
        }
        for text in ["", "10", "-1G", "1,5G", "G", "9999P", "1e9", "1X"] {
            assert!(text.parse::<Size>().is_err(), "{text}");
        }
    }
}
