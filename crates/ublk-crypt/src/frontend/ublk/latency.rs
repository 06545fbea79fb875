//! Noticing a task that waits for each request, and so wants the least latency and no batching.

/// Lone short requests in a row that show it.
const EVIDENCE: u32 = 64;
/// A thread that runs ahead of its submitter may finish each request before the next can come. So
/// the evidence has to be given again after this many.
const TERM: u32 = 4096;
/// Unless it slept for the store too, and not only for each request: the submitter ran meanwhile.
const SLEEPS_THAT_RENEW: u64 = TERM as u64 * 3 / 2;

#[derive(Default)]
pub(super) struct LoneRequests {
    in_a_row: u32,
    sleeps_before_term: u64,
}

impl LoneRequests {
    /// Returns whether that changes [`prevail`](Self::prevail). `sleeps` counts this thread's.
    #[inline(always)]
    pub fn count(&mut self, alone: bool, sleeps: impl Fn() -> u64) -> bool {
        let before = self.prevail();
        self.in_a_row = if alone { self.in_a_row + 1 } else { 0 };
        if self.in_a_row == EVIDENCE + TERM {
            let is_renewed = sleeps() >= self.sleeps_before_term + SLEEPS_THAT_RENEW;
            self.in_a_row = if is_renewed { EVIDENCE } else { 0 };
        }
        if self.in_a_row == EVIDENCE {
            self.sleeps_before_term = sleeps();
        }
        self.prevail() != before
    }

    #[inline(always)]
    pub fn prevail(&self) -> bool {
        self.in_a_row >= EVIDENCE
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// For how many of 10,000 requests they prevail. `alone` is told whether they do now.
    fn prevailing(
        lone: &mut LoneRequests,
        sleeps_each: u64,
        mut alone: impl FnMut(bool) -> bool,
    ) -> usize {
        let earlier = lone.sleeps_before_term;
        let next = |request: &u64| {
            lone.count(alone(lone.prevail()), || earlier + request * sleeps_each);
            lone.prevail()
        };
        (0..10_000).filter(next).count()
    }

    #[test]
    fn only_a_run_of_lone_requests_prevails() {
        let (mut lone, mut pairs) = (LoneRequests::default(), [true, false].into_iter().cycle());
        assert_eq!(prevailing(&mut lone, 1, |_| pairs.next().unwrap()), 0);
        assert!(prevailing(&mut lone, 1, |_| true) > 9700);
        assert_eq!(prevailing(&mut lone, 1, |_| false), 0);
    }

    #[test]
    fn requests_that_are_lone_only_because_we_run_first_stop_prevailing() {
        let mut lone = LoneRequests::default();
        prevailing(&mut lone, 1, |_| true);
        prevailing(&mut lone, 1, |running_first| running_first);
        assert!(!lone.prevail());
    }

    #[test]
    fn on_a_store_with_latency_they_prevail_without_a_break() {
        let prevailed = prevailing(&mut LoneRequests::default(), 2, |_| true);
        assert_eq!(prevailed, 10_001 - EVIDENCE as usize);
    }
}
