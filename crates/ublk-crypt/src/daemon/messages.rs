//! What our processes say to each other.

use serde::{Deserialize, Serialize};

use super::registry::Entry;
use super::{Record, Tuning};
use crate::failure::Result;
use crate::frontend::ublk::Disk;
use crate::frontend::vhost_user::{Connection, Wiring};
use crate::luks::KeyChecksum;
use crate::sys::Fd;
use crate::sys::cpus::Cpus;
use crate::volume::{Access, Geometry, Policy, ReencryptionGuard, Store};

/// To a new keeper, from `open` or from the keeper that it replaces. The key follows.
#[derive(Serialize, Deserialize)]
pub(super) struct Handoff {
    pub record: Record,
    pub entry: Entry,
    pub store: Store,
    pub guard: Option<ReencryptionGuard>,
    pub listener: Option<Fd>,
    pub connection: Option<Connection>,
    /// Who waits for the [`Reply`]. With nobody, the keeper is in the foreground and speaks itself.
    pub requester: Option<Fd>,
    pub terminating: bool,
    pub key_checksum: Option<KeyChecksum>,
}

/// To a keeper, on its control socket.
#[derive(Serialize, Deserialize)]
pub(super) enum Request {
    Close {
        force: bool,
    },
    Refresh {
        tuning: Tuning,
        program: Fd,
    },
    Resize,
    Suspend,
    /// The key follows. The name may have passed to another volume while it was being typed.
    Resume {
        fingerprint: Vec<u8>,
        checksum: KeyChecksum,
    },
}

/// Success may come with something that the user should know.
pub(super) type Reply = Result<Option<String>>;

/// To a new server. The key follows. It answers once it is prepared.
#[derive(Serialize, Deserialize)]
pub(super) struct Setup {
    pub store: Store,
    pub guard: Option<ReencryptionGuard>,
    pub alive_token: Fd,
    pub counters: Fd,
    pub geometry: Geometry,
    pub policy: Policy,
    pub access: Access,
    pub engine: String,
    pub threads: Vec<Placement>,
    pub role: Role,
    pub fingerprint: Vec<u8>,
    pub key_checksum: KeyChecksum,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Placement {
    pub cpus: Cpus,
    pub realtime: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) enum Role {
    Ublk(Disk),
    VhostUser { depth: u16, poll_micros: u32, serial: String },
}

/// To a prepared server. Signals, not messages, end it, so that any version can.
#[derive(Serialize, Deserialize)]
pub(super) enum Order {
    Start,
    Rewire(Wiring),
}

/// A server's answer. After `Setup` it lists the ids of the queue threads.
pub(super) type Report = Result<Vec<i32>>;
