//! Each front end turns one protocol into queue requests. None ciphers or touches the store.

mod endpoint;
mod error;
mod interface;
mod polling;
mod properties;
mod stack;
pub mod stream;
mod tuning;
pub mod ublk;
pub mod vhost_user;

pub use endpoint::{Endpoint, EndpointSpec};
pub use error::Error;
pub use interface::{Frontend, Placement, Presence, Server, Takeover, Usage, Worker, WrittenBack};
pub use properties::Properties;
pub use stack::{Stack, swap_areas};
pub use tuning::Tuning;
pub use vhost_user::{Activity, Clients, DeviceConfig, MappedDevice, Reconfigure};
