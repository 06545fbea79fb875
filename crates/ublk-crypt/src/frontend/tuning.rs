//! The options that a user may change on an open volume.

use serde::{Deserialize, Serialize};
use xts_engine::Backend;

use super::error::{Error, Result};
use crate::error::IoContext;
use crate::sys::cpus::Cpus;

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
        Ok(checked?)
    }

    pub fn cpus(&self) -> Result<Cpus> {
        Ok(self
            .cpus
            .clone()
            .map_or_else(Cpus::inherited, Ok)
            .doing("cannot read the CPU affinity")?)
    }

    pub fn check(&self) -> Result<()> {
        self.engine()?;
        let online = Cpus::of_system("online");
        let offline = self.cpus.iter().flat_map(|cpus| &cpus.0 - &online.0).next();
        offline.map_or(Ok(()), |cpu| Err(Error::CpuOffline(cpu)))
    }

    /// These options, and the earlier ones wherever these ask for nothing.
    pub fn over(self, earlier: Self) -> Self {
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
