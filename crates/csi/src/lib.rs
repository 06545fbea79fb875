//! Kubernetes' storage protocol, as a thin layer over [`ublk_crypt::volumes`].
//!
//! One driver runs on each node, and is both the controller and the node service for that node's
//! volumes. It holds no state and serves no I/O, so it may be killed at any moment.
//!
//! This is not a stable interface. It is public for the tests.

mod bind;
mod controller;
mod driver;
mod error;
mod health;
mod identity;
mod inline;
mod metrics;
mod node;
mod request;
mod service;
mod snapshots;
mod upgrade;

pub mod proto {
    tonic::include_proto!("csi.v1");
}

pub use driver::{Driver, Options};
pub use service::serve;
