//! Noticing a task that waits for each request, and so wants the least latency and no batching.

/// Lone short requests in a row that show it.
const EVIDENCE: u32 = 64;
/// A thread that runs ahead of its submitter may finish each request before the next can come. So
/// the evidence has to be given again after this many.
const TERM: u32 = 4096;

#[derive(Default)]
pub(super) struct LoneRequests(u32);

impl LoneRequests {
    /// Returns whether that changes [`prevail`](Self::prevail).
    #[inline(always)]
    pub fn count(&mut self, alone: bool) -> bool {
        let before = self.prevail();
        self.0 = if alone && self.0 < EVIDENCE + TERM { self.0 + 1 } else { 0 };
        self.prevail() != before
    }

    #[inline(always)]
    pub fn prevail(&self) -> bool {
        self.0 >= EVIDENCE
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// For how many of 10,000 requests they prevail. `alone` is told whether they do now.
    fn prevailing(lone: &mut LoneRequests, mut alone: impl FnMut(bool) -> bool) -> usize {
        let next = |_: &_| {
            lone.count(alone(lone.prevail()));
            lone.prevail()
        };
        (0..10_000).filter(next).count()
    }

    #[test]
    fn only_a_run_of_lone_requests_prevails() {
        let (mut lone, mut pairs) = (LoneRequests::default(), [true, false].into_iter().cycle());
        assert_eq!(prevailing(&mut lone, |_| pairs.next().unwrap()), 0);
        assert!(prevailing(&mut lone, |_| true) > 9700);
        assert_eq!(prevailing(&mut lone, |_| false), 0);
    }

    #[test]
    fn requests_that_are_lone_only_because_we_run_first_stop_prevailing() {
        let mut lone = LoneRequests::default();
        prevailing(&mut lone, |_| true);
        prevailing(&mut lone, |running_first| running_first);
        assert!(!lone.prevail());
    }
}
