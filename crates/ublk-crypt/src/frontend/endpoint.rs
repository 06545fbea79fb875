//! The one place that chooses between the front ends.

use std::io;
use std::ops::Deref;
use std::path::Path;

use serde::{Deserialize, Serialize};

use super::error::Result;
use super::interface::Frontend;
use super::properties::Properties;
use super::tuning::Tuning;
use super::ublk::{self, Disk, Shape};
use super::vhost_user::{Clients, SocketSpec};
use crate::sys::ExactPath;

/// What the clients of an open volume reach.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Endpoint {
    Ublk(Disk),
    VhostUser(SocketSpec),
}

impl Deref for Endpoint {
    type Target = dyn Frontend;

    fn deref(&self) -> &Self::Target {
        match self {
            Self::Ublk(disk) => disk,
            Self::VhostUser(socket) => socket,
        }
    }
}

/// The endpoint that a user has asked for.
#[derive(Clone, Debug)]
pub enum EndpointSpec {
    Ublk { id: Option<u32>, max_request: Option<u32>, recovery: bool, in_mapper: bool },
    VhostUser(SocketSpec),
}

impl EndpointSpec {
    /// Whether the host's I/O would wait for ever if the volume's processes were killed.
    pub fn can_hang_host(&self) -> bool {
        matches!(self, Self::Ublk { recovery: true, .. })
    }

    /// Moves any file that it would create to another name of the same folder.
    pub fn map_folder<E: From<io::Error>>(
        &mut self,
        rename: impl FnOnce(&Path) -> Result<ExactPath, E>,
    ) -> Result<(), E> {
        if let Self::VhostUser(socket) = self
            && let (Some(folder), Some(file)) = (socket.path.parent(), socket.path.file_name())
        {
            socket.path = rename(folder)?.join(file).into();
        }
        Ok(())
    }

    pub fn create(&self, properties: Properties, tuning: &Tuning) -> Result<(Endpoint, Clients)> {
        match self {
            &Self::Ublk { id, max_request, recovery, in_mapper } => {
                let shape = Shape::plan(tuning.queues, tuning.depth, max_request)?;
                ublk::check_driver()?;
                let mut disk = Disk::add(id, shape, properties, recovery)?;
                disk.in_mapper = in_mapper;
                Ok((Endpoint::Ublk(disk), Clients::default()))
            }
            Self::VhostUser(socket) => {
                Ok((Endpoint::VhostUser(socket.clone()), Clients::new(socket.listen()?)))
            }
        }
    }

    /// Whether this asks for the endpoint that exists.
    pub fn describes(&self, existing: &Endpoint) -> bool {
        match (self, existing) {
            (Self::Ublk { .. }, Endpoint::Ublk(_)) => true,
            (Self::VhostUser(new), Endpoint::VhostUser(old)) => new.path == old.path,
            _ => false,
        }
    }

    /// Takes over an endpoint that this describes, and whose keeper has died.
    pub fn reopen(
        &self,
        existing: Endpoint,
        properties: Properties,
    ) -> Result<(Endpoint, Clients)> {
        match self {
            Self::Ublk { .. } => Ok((existing, Clients::default())),
            Self::VhostUser(_) => self.create(properties, &Tuning::default()),
        }
    }
}
