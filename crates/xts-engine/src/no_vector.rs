//! Takes the place of `vector` in a build that has only the portable back end.

use crate::backend::Backend;
use crate::pass::Pass;

pub(crate) enum Keys {}

impl Keys {
    pub(crate) fn new(_: &[u8], _: &[u8], _: usize, _: Backend) -> Option<Self> {
        None
    }

    pub(crate) unsafe fn cipher<const ENCRYPT: bool>(&self, _: Pass) {
        match *self {}
    }
}
