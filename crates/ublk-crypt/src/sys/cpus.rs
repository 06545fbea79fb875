//! Sets of CPUs, written as the kernel writes them: `0-3,8`.

use std::collections::BTreeSet;
use std::str::FromStr;
use std::{fmt, fs};

use nix::sched::{CpuSet, sched_getaffinity, sched_setaffinity};
use nix::unistd::Pid;
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Cpus(pub BTreeSet<usize>);

impl Cpus {
    /// A list under /sys/devices/system/cpu, such as `online`.
    pub fn of_system(list: &str) -> Self {
        let text = fs::read_to_string(format!("/sys/devices/system/cpu/{list}"));
        text.ok().and_then(|text| text.parse().ok()).unwrap_or_default()
    }

    /// The inherited affinity, less isolated CPUs unless it names nothing else.
    pub fn inherited() -> nix::Result<Self> {
        let mask = sched_getaffinity(Pid::from_raw(0))?;
        let allowed =
            Self((0..CpuSet::count()).filter(|&cpu| mask.is_set(cpu) == Ok(true)).collect());
        Ok(allowed.narrowed_to(&Self(&allowed.0 - &Self::of_system("isolated").0)))
    }

    /// Those that are also in `preferred`, or all if none is.
    pub fn narrowed_to(&self, preferred: &Self) -> Self {
        Some(Self(&self.0 & &preferred.0))
            .filter(|both| !both.0.is_empty())
            .unwrap_or_else(|| self.clone())
    }

    pub fn pin_this_thread(&self) -> nix::Result<()> {
        let mut mask = CpuSet::new();
        self.0.iter().try_for_each(|&cpu| mask.set(cpu))?;
        sched_setaffinity(Pid::from_raw(0), &mask)
    }
}

impl FromStr for Cpus {
    type Err = String;

    fn from_str(list: &str) -> Result<Self, String> {
        let mut cpus = BTreeSet::new();
        for item in list.split(',') {
            let number =
                |text: &str| text.trim().parse::<usize>().ok().filter(|&cpu| cpu < CpuSet::count());
            let (first, last) = item.split_once('-').unwrap_or((item, item));
            match (number(first), number(last)) {
                (Some(first), Some(last)) if first <= last => cpus.extend(first..=last),
                _ => return Err(format!("expected CPUs below {}, such as 0-3,8", CpuSet::count())),
            }
        }
        Ok(Self(cpus))
    }
}

impl fmt::Display for Cpus {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.iter().map(usize::to_string).collect::<Vec<_>>().join(","))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lists_parse_as_the_kernel_writes_them() {
        assert_eq!("0-2, 8\n".parse::<Cpus>().unwrap().to_string(), "0,1,2,8");
        for bad in ["", "3-1", "a", "0-99999999", "1,,2"] {
            assert!(bad.parse::<Cpus>().is_err(), "{bad}");
        }
    }
}
