//! How much memory the machine has left.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

/// Once it is open, reading it allocates nothing.
pub struct Meminfo(File);

impl Meminfo {
    pub fn open() -> io::Result<Self> {
        let meminfo = Self(File::open("/proc/meminfo")?);
        // The kernel allocates its buffer at the first read.
        meminfo.available();
        Ok(meminfo)
    }

    fn bytes<const N: usize>(&self, names: [&str; N]) -> Option<[u64; N]> {
        let mut buffer = [0; 4096];
        let len = self.0.read_at(&mut buffer, 0).ok()?;
        let (text, mut values) = (str::from_utf8(&buffer[..len]).ok()?, [0; N]);
        for (value, name) in values.iter_mut().zip(names) {
            let field = text.lines().find_map(|line| line.strip_prefix(name)?.strip_suffix("kB"));
            *value = field?.trim().parse::<u64>().ok()? << 10;
        }
        Some(values)
    }

    pub fn available(&self) -> Option<u64> {
        self.bytes(["MemAvailable:"]).map(|[available]| available)
    }

    /// What can be had while no disk writes anything.
    pub fn available_without_writeback(&self) -> Option<u64> {
        let [available, dirty, writeback] =
            self.bytes(["MemAvailable:", "Dirty:", "Writeback:"])?;
        Some(available.saturating_sub(dirty + writeback))
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;

    #[test]
    fn pages_that_wait_for_a_disk_are_not_to_be_had() {
        for (dirty, left) in [(0, 70), (50, 20), (90, 0)] {
            let mut file = tempfile::tempfile().unwrap();
            let others = "MemAvailable:   100 kB\nWritebackTmp:   7 kB\nWriteback:   30 kB";
            writeln!(file, "{others}\nDirty:   {dirty} kB").unwrap();
            assert_eq!(Meminfo(file).available_without_writeback(), Some(left << 10));
        }
    }
}
