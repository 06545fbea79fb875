//! How many requests a disk can have in flight, and how large.

use serde::{Deserialize, Serialize};

use crate::frontend::error::{Error, Result};
use crate::frontend::properties::BUFFER_BUDGET;
use crate::queue::Layout;
use crate::sys::cpus::Cpus;
use crate::sys::page_size;
use crate::volume::MAX_THREADS;

const DEFAULT_MOST_QUEUES: usize = 16;
const REQUEST_SIZES: (usize, usize) = (16 << 10, 1 << 20);

/// What the kernel fixes when a disk is made.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Shape {
    pub queues: u16,
    pub depth: u16,
    /// The kernel copies each request to or from its tag's buffer, so this is that buffer's size.
    pub max_request: u32,
}

impl Shape {
    /// Fills in what was not asked for, so that all buffers fit in the budget.
    pub fn plan(
        queues: Option<u16>,
        depth: Option<u16>,
        max_request: Option<u32>,
        cpus: &Cpus,
    ) -> Result<Self> {
        let queues = queues.unwrap_or(cpus.0.len().min(DEFAULT_MOST_QUEUES) as u16);
        if usize::from(queues) > MAX_THREADS {
            return Err(Error::TooManyQueues(MAX_THREADS));
        }
        let depth = depth.unwrap_or(if queues <= 8 { 64 } else { 32 });
        let share = BUFFER_BUDGET / usize::from(queues) / usize::from(depth);
        let fitting = 1 << share.clamp(REQUEST_SIZES.0, REQUEST_SIZES.1).ilog2();
        let max_request = whole_pages(max_request.unwrap_or(fitting), page_size() as u32);
        Ok(Self { queues, depth, max_request })
    }

    pub fn layout(self) -> Layout {
        Layout::PerTag { size: self.max_request as usize, registered: true }
    }
}

/// The kernel rounds the size down to pages, and then refuses a larger request limit.
fn whole_pages(bytes: u32, page: u32) -> u32 {
    (bytes / page).max(1) * page
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_largest_request_is_at_least_one_whole_page() {
        for (asked, page, planned) in
            [(16, 4, 16), (18, 4, 16), (4, 16, 16), (16, 64, 64), (100, 64, 64)]
        {
            assert_eq!(whole_pages(asked << 10, page << 10), planned << 10);
        }
    }

    #[test]
    fn default_buffers_fit_the_budget_on_any_machine() {
        for count in 1..=512 {
            let shape = Shape::plan(None, None, None, &Cpus((0..count).collect())).unwrap();
            let total =
                usize::from(shape.queues) * usize::from(shape.depth) * shape.max_request as usize;
            assert!(
                total <= BUFFER_BUDGET && shape.max_request >= 64 << 10,
                "{count} CPUs: {shape:?}"
            );
        }
    }
}
