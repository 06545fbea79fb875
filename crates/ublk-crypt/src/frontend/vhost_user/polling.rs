//! When to spin for the next request rather than sleep.

use std::time::{Duration, Instant};

/// At worst, one wait in this many is spent spinning in vain.
const LONGEST_PAUSE: u32 = 64;

/// However deep the queue, one spin lasts no more than this many limits.
const MOST_LIMITS: u32 = 16;

/// Spins each time the worker runs out of work: for up to `limit`, or that much for each transfer
/// under way, since a disk may complete them all together. After a spin that found nothing it
/// sleeps at once for some waits, twice as many after each further miss.
pub(super) struct Poller {
    limit: Duration,
    spinning_since: Option<Instant>,
    pause: u32,
    waits_to_skip: u32,
}

impl Poller {
    pub fn new(limit: Duration) -> Self {
        Self { limit, spinning_since: None, pause: 0, waits_to_skip: 0 }
    }

    #[inline]
    pub fn found_work(&mut self) {
        if self.spinning_since.take().is_some() {
            self.pause /= 2;
        }
    }

    /// Asked each time there is nothing to do. After a `false` the worker sleeps.
    #[inline]
    pub fn should_spin(&mut self, transfers: u32, now: impl FnOnce() -> Instant) -> bool {
        if self.waits_to_skip > 0 || self.limit.is_zero() {
            self.waits_to_skip = self.waits_to_skip.saturating_sub(1);
            return false;
        }
        let now = now();
        if now - *self.spinning_since.get_or_insert(now)
            < self.limit * transfers.clamp(1, MOST_LIMITS)
        {
            return true;
        }
        (self.spinning_since, self.waits_to_skip) = (None, self.pause);
        self.pause = (2 * self.pause + 1).min(LONGEST_PAUSE);
        false
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The microseconds spent spinning over 1000 requests that each come `gap` after the last.
    fn spun(poller: &mut Poller, transfers: u32, gap: u64) -> u64 {
        let start = Instant::now();
        let mut wait = || {
            let micros = (0..gap)
                .take_while(|&at| {
                    poller.should_spin(transfers, || start + Duration::from_micros(at))
                })
                .count();
            poller.found_work();
            micros as u64
        };
        (0..1000).map(|_| wait()).sum()
    }

    #[test]
    fn spins_only_while_it_pays() {
        let mut poller = Poller::new(Duration::from_micros(50));
        assert_eq!(spun(&mut poller, 0, 10), 10_000);
        assert!(spun(&mut poller, 0, 500) < 1_200);
        assert!(spun(&mut poller, 0, 10) > 9_000);
        assert_eq!(spun(&mut Poller::new(Duration::ZERO), 8, 10), 0);
    }

    #[test]
    fn a_busy_disk_earns_a_longer_spin_but_a_slow_one_does_not() {
        let mut poller = Poller::new(Duration::from_micros(50));
        assert_eq!(spun(&mut poller, 8, 300), 300_000);
        assert!(spun(&mut poller, 128, 1000) < 20_000);
    }
}
