//! When to spin for the next request rather than sleep.

use std::time::{Duration, Instant};

use crate::queue::Transfers;

/// At worst, one wait in this many is spent spinning in vain.
const LONGEST_PAUSE: u32 = 64;
/// However deep the queue, one spin lasts no more than this many limits.
const MOST_LIMITS: u32 = 16;

#[derive(Clone, Copy)]
struct Spin {
    start: Instant,
    length: Duration,
    ended_before: u32,
    found_work: bool,
}

/// Spins each time the worker runs out of work. A spin pays if it finds work within `limit`, or
/// within that much for each transfer that it sees end: some disks complete many together. After
/// one that did not pay, the worker sleeps at once for some waits, twice as many after each more.
pub(super) struct Poller {
    limit: Duration,
    spin: Option<Spin>,
    pause: u32,
    waits_to_skip: u32,
}

impl Poller {
    pub fn new(limit: Duration) -> Self {
        Self { limit, spin: None, pause: 0, waits_to_skip: 0 }
    }

    #[inline]
    pub fn found_work(&mut self) {
        if let Some(spin) = &mut self.spin {
            spin.found_work = true;
        }
    }

    /// Asked each time there is nothing to do. After a `false` the worker sleeps.
    #[inline]
    pub fn should_spin(&mut self, transfers: Transfers, now: impl FnOnce() -> Instant) -> bool {
        if let Some(spin) = self.spin.take_if(|spin| spin.found_work) {
            match spin.length < self.allowance(transfers.ended.wrapping_sub(spin.ended_before)) {
                true => self.pause /= 2,
                false => self.back_off(),
            }
        }
        if self.waits_to_skip > 0 || self.limit.is_zero() {
            self.waits_to_skip = self.waits_to_skip.saturating_sub(1);
            return false;
        }
        let (now, allowance) = (now(), self.allowance(transfers.under_way));
        let spin = self.spin.get_or_insert(Spin {
            start: now,
            length: Duration::ZERO,
            ended_before: transfers.ended,
            found_work: false,
        });
        spin.length = now - spin.start;
        if spin.length >= allowance {
            self.back_off();
        }
        self.spin.is_some()
    }

    fn allowance(&self, transfers: u32) -> Duration {
        self.limit * transfers.clamp(1, MOST_LIMITS)
    }

    fn back_off(&mut self) {
        (self.spin, self.waits_to_skip) = (None, self.pause);
        self.pause = (2 * self.pause + 1).min(LONGEST_PAUSE);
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
            let mut spins =
                |at| poller.should_spin(transfers, || start + Duration::from_micros(at));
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
    fn only_a_fast_disk_that_completes_in_bursts_earns_long_spins() {
        let fresh = || Poller::new(Duration::from_micros(50));
        assert_eq!(spun(&mut fresh(), 300, 8, 8), 300_000);
        assert!(spun(&mut fresh(), 300, 8, 1) < 7_000);
        assert!(spun(&mut fresh(), 1000, 128, 128) < 20_000);
    }
}
