//! Which engine is calling, and which one a volume belongs to.
//!
//! An engine takes every volume that none of its own containers uses for garbage. So either may
//! use any volume, but only a volume's owner may remove it.

use std::fmt;
use std::str::FromStr;

use axum::http::HeaderMap;
use axum::http::header::{ACCEPT, CONTENT_TYPE};

use crate::volumes::Settings;

/// The tag for the engine that created a volume, or that it was assigned to.
pub(super) const OWNER: &str = "owner";
/// The tag for the first engine to mount a volume that has no owner.
pub(super) const FIRST_USER: &str = "first-user";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Engine {
    Docker,
    Podman,
}

impl Engine {
    /// Docker names the protocol's media type in `Accept`, and Podman only in `Content-Type`.
    /// Anyone else is an admin, who may do anything.
    pub(super) fn calling(headers: &HeaderMap) -> Option<Self> {
        let names_protocol = |header| {
            let mut values = headers.get_all(header).into_iter();
            values.any(|value| value.as_bytes().starts_with(b"application/vnd.docker.plugins."))
        };
        match (names_protocol(ACCEPT), names_protocol(CONTENT_TYPE)) {
            (true, _) => Some(Self::Docker),
            (false, true) => Some(Self::Podman),
            (false, false) => None,
        }
    }

    pub(super) fn tagged(settings: &Settings, tag: &str) -> Option<Self> {
        settings.tags.get(tag)?.parse().ok()
    }

    pub(super) fn owning(settings: &Settings) -> Option<Self> {
        Self::tagged(settings, OWNER).or(Self::tagged(settings, FIRST_USER))
    }
}

impl FromStr for Engine {
    type Err = &'static str;

    fn from_str(name: &str) -> Result<Self, Self::Err> {
        match &*name.to_ascii_lowercase() {
            "docker" => Ok(Self::Docker),
            "podman" => Ok(Self::Podman),
            _ => Err("expected docker or podman"),
        }
    }
}

impl fmt::Display for Engine {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Docker => "docker",
            Self::Podman => "podman",
        })
    }
}
