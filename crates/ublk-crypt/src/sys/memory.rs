//! How much memory the machine and our control groups have left.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::Path;

use super::control_group;

/// The files that tell. Once they are open, reading them allocates nothing.
pub struct MemoryGauge {
    /// A unit's ProcSubset= hides it.
    meminfo: Option<File>,
    groups: Vec<Group>,
}

/// A control group that has the memory controller. Its limit may change at any time.
struct Group {
    limit: File,
    used: File,
    statistics: File,
}

/// The numbers that follow `names`, each at the start of a line.
fn numbers<const N: usize>(file: &File, names: [&str; N]) -> Option<[u64; N]> {
    let mut buffer = [0; 4096];
    let len = file.read_at(&mut buffer, 0).ok()?;
    let (text, mut values) = (str::from_utf8(&buffer[..len]).ok()?, [0; N]);
    for (value, name) in values.iter_mut().zip(names) {
        let field = text.lines().find_map(|line| line.strip_prefix(name))?;
        *value = field.split_whitespace().next()?.parse().ok()?;
    }
    Some(values)
}

/// The kernel allocates a file's buffer at its first read, so that is done here.
fn open(path: &Path) -> Option<File> {
    File::open(path).ok().inspect(|file| _ = numbers(file, []))
}

impl Group {
    fn open(folder: &Path) -> Option<Self> {
        let [limit, used, statistics] =
            ["memory.max", "memory.current", "memory.stat"].map(|name| open(&folder.join(name)));
        Some(Self { limit: limit?, used: used?, statistics: statistics? })
    }

    fn limit(&self) -> Option<u64> {
        numbers(&self.limit, [""]).map(|[limit]| limit)
    }

    fn spare(&self) -> Option<u64> {
        let (limit, [used]) = (self.limit()?, numbers(&self.used, [""])?);
        let names = ["active_file ", "inactive_file ", "file_dirty ", "file_writeback "];
        let [active, inactive, dirty, writeback] = numbers(&self.statistics, names)?;
        Some((limit + active + inactive).saturating_sub(used + dirty + writeback))
    }
}

impl MemoryGauge {
    pub fn open() -> Self {
        let groups = control_group::own_and_ancestors();
        let groups = groups.iter().filter_map(|folder| Group::open(folder)).collect();
        Self { meminfo: open("/proc/meminfo".as_ref()), groups }
    }

    /// The most bytes that this process could have, if it waits for writeback and its control groups
    /// hold nothing else. `None` if nothing tells.
    pub fn attainable(&self) -> Option<u64> {
        let machine = self.meminfo.as_ref().and_then(|file| numbers(file, ["MemAvailable:"]));
        self.groups.iter().filter_map(Group::limit).chain(machine.map(|[kib]| kib << 10)).min()
    }

    /// The bytes that can be had while no disk writes anything.
    pub fn spare(&self) -> Option<u64> {
        let names = ["MemAvailable:", "Dirty:", "Writeback:"];
        let machine = self.meminfo.as_ref().and_then(|file| numbers(file, names));
        let machine =
            machine.map(|[kib, dirty, writeback]| kib.saturating_sub(dirty + writeback) << 10);
        self.groups.iter().filter_map(Group::spare).chain(machine).min()
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;

    fn file(text: &str) -> File {
        let mut file = tempfile::tempfile().unwrap();
        writeln!(file, "{text}").unwrap();
        file
    }

    #[test]
    fn pages_that_wait_for_a_disk_are_not_to_be_had() {
        for (dirty, left) in [(0, 70), (50, 20), (90, 0)] {
            let others = "MemAvailable:   100 kB\nWritebackTmp:   7 kB\nWriteback:   30 kB";
            let meminfo = Some(file(&format!("{others}\nDirty:   {dirty} kB")));
            assert_eq!(MemoryGauge { meminfo, groups: Vec::new() }.spare(), Some(left << 10));
        }
    }

    #[test]
    fn the_tightest_control_group_counts_and_only_its_clean_pages_are_spare() {
        let group = |limit| Group {
            limit: file(limit),
            used: file("900"),
            statistics: file(
                "file_dirty 300\nfile_writeback 50\ninactive_file 400\nactive_file 20",
            ),
        };
        let gauge = MemoryGauge {
            meminfo: Some(file("MemAvailable: 100 kB\nDirty: 0 kB\nWriteback: 0 kB")),
            groups: vec![group("max"), group("1000"), group("5000")],
        };
        assert_eq!((gauge.spare(), gauge.attainable()), (Some(170), Some(1000)));
    }
}
