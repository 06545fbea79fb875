//! The x86 back ends: one group cipher (`rounds`) with its tweaks, at three widths (`vector`).

mod kernels;
mod rounds;
#[cfg(test)]
mod software;
mod tweaks;
mod vector;

pub(super) use kernels::{Instructions, kernels};
