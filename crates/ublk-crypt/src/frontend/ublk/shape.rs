//! How many requests a disk can have in flight, how large, and which worker takes each.

use serde::{Deserialize, Serialize};

use crate::frontend::error::{Error, Result};
use crate::queue::Tag;
use crate::sys::page_size;
use crate::volume::MAX_THREADS;

/// The kernel waits for a queue's requests when the last of its CPUs goes offline, which never ends
/// while our threads are frozen for sleep or dead. A single queue always has a CPU left.
const DEFAULT_QUEUES: u16 = 1;
const DEFAULT_TAGS: u16 = 256;
const LEAST_DEFAULT_DEPTH: u16 = 64;
const DEFAULT_MAX_REQUEST: u32 = 1 << 20;
/// The kernel gives a CPU the lowest free tags of some run of up to this many.
const TAG_RUN: Tag = 64;
/// So a submitter gets a second worker only when it has more than this many requests in flight.
const TAG_GROUP: Tag = 8;

/// What the kernel fixes when a disk is made.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Shape {
    pub queues: u16,
    pub depth: u16,
    pub max_request: u32,
}

impl Shape {
    /// Fills in what was not asked for.
    pub fn plan(queues: Option<u16>, depth: Option<u16>, max_request: Option<u32>) -> Result<Self> {
        let queues = queues.unwrap_or(DEFAULT_QUEUES);
        if usize::from(queues) > MAX_THREADS {
            return Err(Error::TooManyQueues(MAX_THREADS));
        }
        let depth = depth.unwrap_or((DEFAULT_TAGS / queues).max(LEAST_DEFAULT_DEPTH));
        let max_request = max_request.unwrap_or(DEFAULT_MAX_REQUEST);
        Ok(Self { queues, depth, max_request: whole_pages(max_request, page_size() as u32) })
    }

    /// The queue and tags of one worker. A single queue is divided among the first `fetchers`.
    pub(super) fn share_of(self, worker: usize, fetchers: usize) -> (u16, Vec<Tag>) {
        let tags = 0..self.depth;
        let fetcher = |tag| usize::from(tag / TAG_GROUP + tag / TAG_RUN) % fetchers;
        match self.queues {
            1 => (0, tags.filter(|&tag| fetcher(tag) == worker).collect()),
            _ => (worker as u16, tags.collect()),
        }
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
    fn every_tag_has_one_worker_and_a_deep_submitter_reaches_several() {
        for (depth, fetchers) in [(1, 4), (256, 1), (256, 2), (256, 8), (100, 3), (4096, 32)] {
            let shape = Shape::plan(None, Some(depth), None).unwrap();
            let shares: Vec<_> = (0..32).map(|worker| shape.share_of(worker, fetchers).1).collect();
            let mut all = shares.concat();
            all.sort();
            assert_eq!(all, Vec::from_iter(0..depth));
            let reached =
                |deep| shares.iter().filter(|it| it.iter().any(|&tag| tag < deep)).count();
            assert_eq!((reached(8), reached(32)), (1, fetchers.min(4).min(depth.into())));
        }
    }
}
