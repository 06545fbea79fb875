//! Sets of CPUs, written as the kernel writes them: `0-3,8`.

use std::collections::BTreeSet;
use std::str::FromStr;
use std::{fmt, fs, io};

use nix::errno::Errno;
use serde::{Deserialize, Serialize};

/// The most that Linux can be built for. It refuses a shorter mask than it has CPUs, as libc's may be.
const MOST_CPUS: usize = 8192;

pub type CpuMask = [u64; MOST_CPUS / 64];

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Cpus(pub BTreeSet<usize>);

impl Cpus {
    /// A list under /sys/devices/system/cpu, such as `online`.
    pub fn of_system(list: &str) -> Self {
        let text = fs::read_to_string(format!("/sys/devices/system/cpu/{list}"));
        text.ok().and_then(|text| text.parse().ok()).unwrap_or_default()
    }

    /// Those that are online, or may be again. A thread that was kept off the others would stay off.
    pub fn usable() -> Self {
        let smt = fs::read_to_string("/sys/devices/system/cpu/smt/control").unwrap_or_default();
        // With SMT turned off, half of those that are present are not coming back.
        Self::of_system(if smt.ends_with("off\n") { "online" } else { "present" })
    }

    /// This thread's affinity. Unlike `sched_getaffinity`, it includes CPUs that are offline.
    pub fn affinity() -> io::Result<Self> {
        let status = fs::read_to_string("/proc/thread-self/status")?;
        let list = status.lines().find_map(|line| line.strip_prefix("Cpus_allowed_list:"));
        let allowed: Self = list.unwrap_or_default().parse().map_err(io::Error::other)?;
        Ok(allowed.narrowed_to(&Self::usable()))
    }

    /// The inherited affinity, less isolated CPUs unless it names nothing else.
    pub fn inherited() -> io::Result<Self> {
        let allowed = Self::affinity()?;
        Ok(allowed.narrowed_to(&Self(&allowed.0 - &Self::of_system("isolated").0)))
    }

    /// Those that are also in `preferred`, or all if none is.
    pub fn narrowed_to(&self, preferred: &Self) -> Self {
        Some(Self(&self.0 & &preferred.0))
            .filter(|both| !both.0.is_empty())
            .unwrap_or_else(|| self.clone())
    }

    pub fn pin_this_thread(&self) -> nix::Result<()> {
        let mask = self.mask();
        // SAFETY: the call reads no more than the size that it is given.
        Errno::result(unsafe {
            libc::sched_setaffinity(0, size_of::<CpuMask>(), mask.as_ptr().cast())
        })
        .map(drop)
    }

    pub fn mask(&self) -> CpuMask {
        let mut mask = [0; _];
        self.0.iter().for_each(|cpu| mask[cpu / 64] |= 1 << (cpu % 64));
        mask
    }

    pub fn from_mask(mask: &CpuMask) -> Self {
        Self((0..MOST_CPUS).filter(|cpu| mask[cpu / 64] >> (cpu % 64) & 1 == 1).collect())
    }
}

impl FromStr for Cpus {
    type Err = String;

    fn from_str(list: &str) -> Result<Self, String> {
        let mut cpus = BTreeSet::new();
        for item in list.split(',') {
            let number =
                |text: &str| text.trim().parse::<usize>().ok().filter(|&cpu| cpu < MOST_CPUS);
            let (first, last) = item.split_once('-').unwrap_or((item, item));
            match (number(first), number(last)) {
                (Some(first), Some(last)) if first <= last => cpus.extend(first..=last),
                _ => return Err(format!("expected CPUs below {MOST_CPUS}, such as 0-3,8")),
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
    fn masks_reach_past_the_1024_cpus_of_libc() {
        let cpus: Cpus = "0,63-64,1024,8191".parse().unwrap();
        assert_eq!(Cpus::from_mask(&cpus.mask()), cpus);
    }

    #[test]
    fn lists_parse_as_the_kernel_writes_them() {
        assert_eq!("0-2, 8\n".parse::<Cpus>().unwrap().to_string(), "0,1,2,8");
        for bad in ["", "3-1", "a", "0-99999999", "1,,2"] {
            assert!(bad.parse::<Cpus>().is_err(), "{bad}");
        }
    }
}
