//! Volumes at boot: the crypttab, and the systemd units made from it.

pub mod crypttab;
