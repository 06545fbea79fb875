//! What our processes say to each other.
//!
//! The two sides may be of different versions, so these only grow: a new field has a default, and a
//! reader passes over those that it does not know.

use serde::{Deserialize, Serialize};

use super::directory::{VolumeDirectory, VolumeLock};
use super::error::{RemoteError, Result};
use super::record::Record;
use crate::frontend::{Clients, DeviceConfig, Placement, Tuning};
use crate::luks::KeyChecksum;
use crate::sys::Fd;
use crate::volume::{ReencryptionGuard, Store};

/// To a new keeper, from `open` or from the keeper that it replaces. The key follows.
#[derive(Serialize, Deserialize)]
pub(super) struct Handoff {
    pub record: Record,
    #[serde(rename = "entry")]
    pub lock: VolumeLock,
    pub store: Store,
    pub guard: Option<ReencryptionGuard>,
    pub clients: Clients,
    /// Who waits for the answer. With nobody, the keeper is in the foreground and speaks itself.
    pub requester: Option<Fd>,
    #[serde(rename = "terminating")]
    pub deferred_close: bool,
    pub key_checksum: Option<KeyChecksum>,
    #[serde(default)]
    pub leave_control_groups: bool,
    pub refresh: Option<Predecessor>,
}

/// What only an earlier keeper can hand over.
#[derive(Default, Serialize, Deserialize)]
pub(super) struct Predecessor {
    /// To go back to if no server starts with the record's.
    pub tuning: Option<Tuning>,
    /// Commands that arrive meanwhile wait in it.
    pub control: Option<Fd>,
    pub server_channel: Option<Fd>,
    pub monitor: Option<Fd>,
}

impl Handoff {
    /// Version 1 had the client's sockets at the top, and no mark for a refresh.
    pub fn upgrade(version: u32, json: &mut serde_json::Value) {
        if version == 1 {
            let [listener, connection] = ["listener", "connection"].map(|field| json[field].take());
            json["clients"] = serde_json::json!({ "listener": listener, "connection": connection });
            json["refresh"] = serde_json::json!({});
        }
    }
}

/// To a keeper, on its control socket.
#[derive(Serialize, Deserialize)]
pub(super) enum Request {
    Close {
        force: bool,
    },
    CloseWhenUnused,
    CancelDeferredClose,
    Refresh {
        tuning: Tuning,
        program: Fd,
    },
    Resize,
    Suspend,
    /// Answered at once, with the store that is open, unless the keeper has its key.
    PrepareResume,
    /// The key follows. The name may have passed to another volume while it was being typed.
    Resume {
        fingerprint: Vec<u8>,
        checksum: KeyChecksum,
    },
}

pub(super) type Answer<T> = Result<T, RemoteError>;

pub(super) fn answer<T>(result: Result<T>) -> Answer<T> {
    result.map_err(|error| RemoteError::from(&error))
}

/// To a new server. The key follows. It answers once it is prepared, with its workers' thread ids.
#[derive(Serialize, Deserialize)]
pub(super) struct Setup {
    pub record: Record,
    pub directory: VolumeDirectory,
    pub store: Store,
    pub guard: Option<ReencryptionGuard>,
    pub monitor: Fd,
    pub key_checksum: KeyChecksum,
    pub placements: Vec<Placement>,
    /// Nothing waits for this server yet, so it should fail rather than harm or make do.
    pub expendable: bool,
}

/// To a prepared server, which answers each. Signals, not messages, end it, so that any version can.
#[derive(Serialize, Deserialize)]
pub(super) enum Order {
    /// Wait until no earlier server can write.
    Fence,
    Start,
    Configure(DeviceConfig),
}
