//! When a request goes to another queue's thread, and how it comes back.
//!
//! Only the queue that took a request reports it, so front ends never notice.

use std::os::fd::AsFd;
use std::sync::atomic::Ordering::Relaxed;

use super::backlog::LONG;
use super::job::Job;
use super::request::{Op, Tag};
use super::ring::Ring;
use super::sharing::{MOST_ADOPTED, Peer};
use super::state::{INBOX, Queue};
use crate::volume::LastWrite;

/// With this much waiting for its cipher, a thread is behind by more than it takes to wake another.
const BEHIND_BYTES: u64 = 256 << 10;
/// The same, in events that it has yet to look at.
const BEHIND_EVENTS: usize = 8;
/// Short requests go to one helper until it has this many, so that they share a wake-up.
const SHORT_BATCH: usize = 16;
/// From half of this on, a queue mostly serves short requests, which long ones would hold up.
const MOST_SHORT_SURPLUS: u8 = 8;

impl<'a, R: Ring> Queue<'a, R> {
    /// Nearest first, so that queues do not all turn to the same one.
    fn others(&self) -> impl Iterator<Item = &'a Peer> + use<'a, R> {
        let (peers, own) = (&self.sharing.0, self.config.index);
        peers[own + 1..].iter().chain(&peers[..own])
    }

    /// Starts a read or write here, or hands it to another queue.
    #[inline(always)]
    pub(super) fn place(&mut self, tag: Tag, len: u64) {
        if len >= LONG {
            return self.place_long(tag, len);
        }
        if self.long_unfinished > 0 {
            let surplus = &self.as_peer().short_surplus;
            surplus.store((surplus.load(Relaxed) + 1).min(MOST_SHORT_SURPLUS), Relaxed);
        }
        let handed_off = self.shares_short_requests
            && self.ring.completions() >= BEHIND_EVENTS
            && self.others().any(|helper| self.hand_off(tag, helper, SHORT_BATCH));
        if !handed_off {
            self.start_short(tag, len);
        }
    }

    fn place_long(&mut self, tag: Tag, len: u64) {
        let rank = |peer: &Peer| {
            let surplus = peer.short_surplus.load(Relaxed);
            if surplus > 0 {
                peer.short_surplus.store(surplus - 1, Relaxed);
            }
            (surplus >= MOST_SHORT_SURPLUS / 2, peer.load.load(Relaxed))
        };
        let own = rank(self.as_peer());
        let (serves_short, load) = own;
        let behind = load.saturating_sub(self.backlog.bytes_at_store as u64) >= BEHIND_BYTES;
        if (serves_short || behind)
            && let Some((best, helper)) =
                self.others().map(|peer| (rank(peer), peer)).min_by_key(|(rank, _)| *rank)
            && best < own
        {
            // First, because the helper may finish at any moment.
            helper.load.fetch_add(len, Relaxed);
            if self.hand_off(tag, helper, MOST_ADOPTED) {
                return;
            }
            helper.load.fetch_sub(len, Relaxed);
        }
        self.as_peer().load.fetch_add(len, Relaxed);
        self.backlog.unstarted.push_back(tag);
    }

    fn hand_off(&mut self, tag: Tag, helper: &Peer, most: usize) -> bool {
        let job = &mut self.jobs[usize::from(tag)];
        let accepted = helper.offer(most, || job.take_for_another(self.config.index, tag));
        self.handed_off += usize::from(accepted);
        accepted
    }

    pub(super) fn watch_inbox(&mut self) {
        self.ring.watch(INBOX, self.as_peer().as_fd());
    }

    pub(super) fn read_inbox(&mut self) {
        let mut arrivals = std::mem::take(&mut self.arrivals);
        self.as_peer().collect(&mut arrivals);
        for job in arrivals.drain(..) {
            match job.origin {
                Some((queue, tag)) if queue == self.config.index => self.take_back(tag, job),
                _ => self.adopt(job),
            }
        }
        self.arrivals = arrivals;
    }

    fn take_back(&mut self, tag: Tag, job: Job) {
        let outcome = job.error.map_or(Ok(()), Err);
        if job.request.op == Op::Discard {
            self.counters.set_last_write(LastWrite::Undefined);
        }
        self.jobs[usize::from(tag)] = Job { origin: None, ..job };
        self.handed_off -= 1;
        self.report(tag, outcome);
    }

    fn adopt(&mut self, job: Job) {
        let tag = self.spare_tags.pop().expect("the inbox counts what it accepts");
        let (len, is_long) = (job.request.len, job.is_long());
        self.jobs[usize::from(tag)] = job;
        if is_long { self.backlog.unstarted.push_back(tag) } else { self.start_short(tag, len) }
    }
}
