//! When to spin for the next request rather than sleep.

use std::ops::RangeInclusive;
use std::time::{Duration, Instant};

use crate::queue::Transfers;

/// At worst, one wait in this many is spent spinning in vain.
const LONGEST_PAUSE: u32 = 64;
/// A spin for the store lasts this many limits, or one for each transfer, up to the most. By default
/// that covers a local NVMe disk, beyond which a wake-up is a small part of the wait.
const STORE_LIMITS: RangeInclusive<u32> = 3..=16;
/// A client that has let this many waits pass is nearly idle, and not worth a busy core.
const IDLE_PAUSE: u32 = 15;

#[derive(Clone, Copy)]
struct Spin {
    start: Instant,
    length: Duration,
    for_store: bool,
    ended_before: u32,
    found_work: bool,
}

/// After a spin that did not pay, the worker sleeps at once for some waits, twice as many each time.
#[derive(Default)]
struct Backoff {
    pause: u32,
    waits_to_skip: u32,
}

impl Backoff {
    fn record(&mut self, paid: bool) {
        match paid {
            true => self.pause /= 2,
            false => {
                self.waits_to_skip = self.pause;
                self.pause = (2 * self.pause + 1).min(LONGEST_PAUSE);
            }
        }
    }
}

/// Spins each time the worker runs out of work. A spin for the client pays if it finds work within
/// `limit`. One for the store may take that for each transfer that it sees end, since some disks
/// complete many together. The two are judged apart, so a slow store does not stop the first.
pub(super) struct Poller {
    limit: Duration,
    spin: Option<Spin>,
    client: Backoff,
    store: Backoff,
}

impl Poller {
    pub fn new(limit: Duration) -> Self {
        Self { limit, spin: None, client: Backoff::default(), store: Backoff::default() }
    }

    #[inline]
    pub fn found_work(&mut self) {
        if let Some(spin) = &mut self.spin {
            spin.found_work = true;
        }
    }

    /// Asked each time there is nothing to do. After a `false` the worker sleeps.
    #[inline]
    pub fn should_spin(&mut self, transfers: Transfers) -> bool {
        self.decide(transfers, || {
            // Such a wait is long enough to keep another volume's thread from this CPU.
            if transfers.under_way > 0 {
                std::thread::yield_now();
            }
            Instant::now()
        })
    }

    #[inline]
    fn decide(&mut self, transfers: Transfers, now: impl FnOnce() -> Instant) -> bool {
        if let Some(spin) = self.spin.take_if(|spin| spin.found_work) {
            let ended = transfers.ended.wrapping_sub(spin.ended_before);
            let paid = spin.length < self.allowance(spin.for_store, ended);
            self.backoff(spin.for_store).record(paid);
        }
        let for_store = transfers.under_way > 0;
        let is_nearly_idle = transfers.under_way == 1 && self.client.pause >= IDLE_PAUSE;
        let waits_to_skip = &mut self.backoff(for_store).waits_to_skip;
        let skips = std::mem::replace(waits_to_skip, waits_to_skip.saturating_sub(1)) > 0;
        if skips || is_nearly_idle || self.limit.is_zero() {
            self.spin = None;
            return false;
        }
        let (now, allowance) = (now(), self.allowance(for_store, transfers.under_way));
        let spin = self.spin.get_or_insert(Spin {
            start: now,
            length: Duration::ZERO,
            for_store,
            ended_before: transfers.ended,
            found_work: false,
        });
        spin.length = now - spin.start;
        if spin.length >= allowance {
            self.spin = None;
            self.backoff(for_store).record(false);
        }
        self.spin.is_some()
    }

    fn backoff(&mut self, for_store: bool) -> &mut Backoff {
        if for_store { &mut self.store } else { &mut self.client }
    }

    fn allowance(&self, for_store: bool, transfers: u32) -> Duration {
        let limits = transfers.clamp(*STORE_LIMITS.start(), *STORE_LIMITS.end());
        self.limit * if for_store { limits } else { 1 }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The microseconds spent spinning over 1000 waits of `gap`, for a disk that has `under_way`
    /// transfers and ends `together` of them at a time.
    fn spun(poller: &mut Poller, gap: u64, under_way: u32, together: u32) -> u64 {
        let start = Instant::now();
        let wait = |turn: u32| {
            let transfers = Transfers { under_way, ended: turn * together };
            let mut spins = |at| poller.decide(transfers, || start + Duration::from_micros(at));
            let micros = (0..gap).take_while(|&at| spins(at)).count();
            poller.found_work();
            micros as u64
        };
        (0..1000).map(wait).sum()
    }

    #[test]
    fn spins_only_while_it_pays() {
        let mut poller = Poller::new(Duration::from_micros(50));
        assert_eq!(spun(&mut poller, 10, 0, 0), 10_000);
        assert!(spun(&mut poller, 500, 0, 0) < 1_200);
        assert!(spun(&mut poller, 10, 0, 0) > 9_000);
        assert_eq!(spun(&mut Poller::new(Duration::ZERO), 10, 8, 8), 0);
    }

    #[test]
    fn a_disk_is_polled_for_a_busy_client_and_not_for_a_nearly_idle_one() {
        let (mut busy, mut idle) = [50; 2].map(Duration::from_micros).map(Poller::new).into();
        spun(&mut busy, 10, 0, 0);
        spun(&mut idle, 1000, 0, 0);
        assert_eq!((spun(&mut busy, 100, 1, 1), spun(&mut idle, 100, 1, 1)), (100_000, 0));
    }

    #[test]
    fn a_slow_disk_does_not_stop_the_spinning_for_a_busy_client() {
        let mut poller = Poller::new(Duration::from_micros(50));
        assert!(spun(&mut poller, 1000, 1, 1) < 4_000);
        assert_eq!(spun(&mut poller, 10, 0, 0), 10_000);
    }

    #[test]
    fn only_a_fast_disk_that_completes_in_bursts_earns_long_spins() {
        let fresh = || Poller::new(Duration::from_micros(50));
        assert_eq!(spun(&mut fresh(), 300, 8, 8), 300_000);
        assert!(spun(&mut fresh(), 300, 8, 1) < 7_000);
        assert!(spun(&mut fresh(), 1000, 128, 128) < 20_000);
    }
}
