//! The options that a user may change on an open volume.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use xts_engine::Backend;

use super::error::{Error, Result};
use crate::error::IoContext;
use crate::sys::cpus::Cpus;
use crate::volume::MAX_THREADS;

const DEFAULT_MOST_WORKERS: usize = 8;
const DEFAULT_POLL_MICROS: u32 = 50;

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

    /// How many threads can be put to use.
    pub(super) fn workers(&self) -> Result<usize> {
        let most = if self.cpus.is_some() { MAX_THREADS } else { DEFAULT_MOST_WORKERS };
        Ok(self.cpus()?.0.len().min(most))
    }

    pub(super) fn poll(&self) -> Duration {
        Duration::from_micros(self.poll_micros.unwrap_or(DEFAULT_POLL_MICROS).into())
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
