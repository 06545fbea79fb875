//! When a queue thread should run ahead of the task that submits to it.
//!
//! A task that waits for each request is served soonest by a real-time thread, which skips the fair
//! scheduler twice per request. A task with many requests in flight is served best by an ordinary
//! thread, which lets it submit a batch first.

/// Lone requests in a row after which the thread turns real-time.
const EVIDENCE: u32 = 16;
/// A real-time thread can finish each request before the next is submitted, and so never see a
/// batch. After this many it turns ordinary, to look again.
const TERM: u32 = 2048;

#[derive(Default)]
pub(super) struct Priority {
    lone_requests: u32,
}

impl Priority {
    /// Notes a new request. Returns whether to be real-time, if that changes.
    #[inline]
    pub fn after_request(&mut self, alone: bool) -> Option<bool> {
        let was_realtime = self.lone_requests >= EVIDENCE;
        self.lone_requests =
            if alone && self.lone_requests < TERM { self.lone_requests + 1 } else { 0 };
        Some(self.lone_requests >= EVIDENCE).filter(|&realtime| realtime != was_realtime)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_lone_requests_are_served_in_real_time() {
        let mut priority = Priority::default();
        let mut changes = |pattern: &[bool], times| -> Vec<bool> {
            pattern
                .repeat(times)
                .into_iter()
                .filter_map(|alone| priority.after_request(alone))
                .collect()
        };
        assert_eq!(changes(&[true, true, false], 1000), [false; 0]);
        assert_eq!(changes(&[true], 3000), [true, false, true]);
        assert_eq!(changes(&[false], 10), [false]);
    }
}
