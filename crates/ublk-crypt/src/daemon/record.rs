//! All that is known about an open volume, except its key. It is kept in the runtime directory.

use std::path::PathBuf;
use std::str::FromStr;
use std::{fmt, ops::Deref};

use serde::{Deserialize, Serialize};
use xts_engine::Backend;

use crate::failure::{Exit, Result};
use crate::frontend::Properties;
use crate::frontend::ublk::{Disk, Shape};
use crate::frontend::vhost_user::SocketSpec;
use crate::sys::cpus::Cpus;
use crate::sys::file::FileId;
use crate::volume::{Access, Geometry, Location};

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

/// Options that affect speed and never data. `None` asks for the default.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Tuning {
    pub engine: Option<String>,
    pub queues: Option<u16>,
    pub depth: Option<u16>,
    pub cpus: Option<Cpus>,
    pub poll_micros: Option<u32>,
    pub realtime: Option<bool>,
}

impl Tuning {
    pub fn engine(&self) -> Result<Backend> {
        let engine = self.engine.as_deref().map_or(Ok(Backend::fastest()), str::parse);
        let checked = engine.and_then(|it| {
            it.is_available().then_some(it).ok_or(xts_engine::Error::Unavailable(it))
        });
        checked.map_err(|error| Exit::Invalid.because(error))
    }

    pub fn cpus(&self) -> Result<Cpus> {
        Ok(self.cpus.clone().map_or_else(Cpus::inherited, Ok)?)
    }

    pub(super) fn check(&self) -> Result<()> {
        self.engine()?;
        match self
            .cpus
            .iter()
            .flat_map(|cpus| &cpus.0)
            .find(|cpu| !Cpus::of_system("online").0.contains(cpu))
        {
            Some(cpu) => {
                Err(Exit::Invalid.because(format_args!("CPU {cpu} is not online; change --cpus")))
            }
            None => Ok(()),
        }
    }

    pub(super) fn over(self, earlier: Self) -> Self {
        Self {
            engine: self.engine.or(earlier.engine),
            queues: self.queues.or(earlier.queues),
            depth: self.depth.or(earlier.depth),
            cpus: self.cpus.or(earlier.cpus),
            poll_micros: self.poll_micros.or(earlier.poll_micros),
            realtime: self.realtime.or(earlier.realtime),
        }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Endpoint {
    /// A ublk disk that the keeper has yet to add.
    NewUblk {
        id: Option<u32>,
        shape: Shape,
    },
    Ublk(Disk),
    VhostUser(SocketSpec),
    /// Someone else has stopped the ublk disk, and the volume is closing.
    Withdrawn,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Phase {
    Opening,
    Active,
    Suspended,
    /// Requests fail until the volume is closed and opened again.
    Failed,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Record {
    pub name: Name,
    pub location: Location,
    pub store: FileId,
    pub uuid: String,
    /// The header's digest of the volume key.
    pub fingerprint: Vec<u8>,
    /// The same for the header at the start of the store, which a detached volume may not have.
    pub store_fingerprint: Option<Vec<u8>>,
    pub key_bits: usize,
    pub geometry: Geometry,
    pub properties: Properties,
    pub access: Access,
    pub tuning: Tuning,
    /// The engine that the server was last given.
    pub engine: String,
    pub endpoint: Endpoint,
    pub phase: Phase,
    /// What went wrong, if anything has.
    pub trouble: Option<String>,
    /// The kernel has been told to recover the ublk disk, and has not been told that it is done.
    pub recovering: bool,
    pub keeper_pid: u32,
    pub server_pid: Option<u32>,
}

impl Record {
    /// What a client opens.
    pub fn path(&self) -> PathBuf {
        match &self.endpoint {
            Endpoint::VhostUser(socket) => socket.path.to_path_buf(),
            _ => super::publish::link_path(&self.name),
        }
    }

    pub fn disk(&self) -> Option<Disk> {
        match self.endpoint {
            Endpoint::Ublk(disk) => Some(disk),
            _ => None,
        }
    }
}
