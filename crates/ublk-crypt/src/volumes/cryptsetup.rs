//! Changes to LUKS headers, which only cryptsetup makes. None needs root.

use std::fs::File;
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};
use std::process::Command;

use super::error::Result;
use super::key::Key;
use super::program::run;
use crate::luks::Kdf;

/// Room for the header and keyslots: cryptsetup's default.
pub const HEADER_SIZE: u64 = 16 << 20;
const PASSES: u32 = 4;

pub struct Cryptsetup {
    pub program: PathBuf,
    /// The memory that a new keyslot takes to open.
    pub kdf_mib: u32,
}

impl Cryptsetup {
    fn command(&self, action: &str, image: &Path) -> Command {
        let mut command = Command::new(&self.program);
        command.args([action, "--batch-mode", "--key-file=-"]).arg(image);
        command
    }

    /// Fixed costs spare cryptsetup its benchmark, which takes seconds. Each is at least that of
    /// the keyslot `like`, whose kind is kept too: LUKS1 and some boot loaders know only PBKDF2.
    fn cost(&self, like: Option<&Kdf>) -> Vec<String> {
        let argon2 = |kind: &str, memory_kib: u32, passes: u32| {
            vec![
                format!("--pbkdf={kind}"),
                format!("--pbkdf-memory={}", memory_kib.max(self.kdf_mib << 10)),
                format!("--pbkdf-force-iterations={}", passes.max(PASSES)),
            ]
        };
        match like {
            None => argon2("argon2id", 0, 0),
            Some(Kdf::Argon2 { algorithm, params, .. }) => {
                argon2(algorithm.as_ref(), params.m_cost(), params.t_cost())
            }
            Some(Kdf::Pbkdf2 { hash, iterations, .. }) => vec![
                "--pbkdf=pbkdf2".into(),
                format!("--hash={}", hash.name),
                // cryptsetup makes no keyslot with fewer.
                format!("--pbkdf-force-iterations={}", iterations.max(&1000)),
            ],
        }
    }

    pub(super) fn format(&self, image: &Path, key: &Key) -> Result<()> {
        let mut command = self.command("luksFormat", image);
        command.args(["--type=luks2", "--cipher=aes-xts-plain64", "--key-size=512"]);
        command.arg("--sector-size=4096").arg(format!("--offset={}", HEADER_SIZE / 512));
        run(command.args(self.cost(None)), Some(key))
    }

    pub(super) fn add_key(&self, image: &Path, key: &Key, new: &Key, like: &Kdf) -> Result<()> {
        let pipe = new.pipe()?;
        let mut command = self.command("luksAddKey", image);
        command.arg(format!("/proc/{}/fd/{}", std::process::id(), pipe.as_raw_fd()));
        run(command.args(self.cost(Some(like))), Some(key))?;
        Ok(File::open(image)?.sync_all()?)
    }

    /// cryptsetup checks once more that `key` opens a slot that remains.
    pub(super) fn remove_keyslot(&self, image: &Path, slot: u32, key: &Key) -> Result<()> {
        run(self.command("luksKillSlot", image).arg(slot.to_string()), Some(key))
    }
}
