//! When a queue thread should run ahead of the task that submits to it.
//!
//! A task that waits for each request is served soonest by a real-time thread, which skips the fair
//! scheduler twice per request. A task with many requests in flight is served best by an ordinary
//! thread, which lets it submit a batch first.
//!
//! The two look alike to a thread that runs first over a ramdisk, because it finishes each request
//! before the next is submitted. So now and then it pauses, to see whether more would have come.

use std::time::Duration;

/// Lone requests in a row before the first pause.
const EVIDENCE: u32 = 64;
/// Requests from one pause to the next. Too few of them wait to show in the 99.9th percentile.
const TERM: u32 = 2048;
/// Enough to submit a few requests, and less than most disks take for the one that is under way.
pub(super) const PAUSE: Duration = Duration::from_micros(25);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Advice {
    Pause,
    BeRealtime(bool),
}

#[derive(Default)]
pub(super) struct Priority {
    lone_requests: u32,
    realtime: bool,
}

impl Priority {
    #[inline]
    pub fn after_request(&mut self, alone: bool) -> Option<Advice> {
        self.lone_requests = if alone { self.lone_requests + 1 } else { 0 };
        if self.lone_requests == EVIDENCE || self.lone_requests == EVIDENCE + TERM {
            self.lone_requests = EVIDENCE;
            return Some(Advice::Pause);
        }
        let realtime = self.lone_requests > EVIDENCE;
        (std::mem::replace(&mut self.realtime, realtime) != realtime)
            .then_some(Advice::BeRealtime(realtime))
    }
}

#[cfg(test)]
mod tests {
    use super::Advice::*;
    use super::*;

    /// The advice over 5000 requests. `alone` is told whether the thread has just paused.
    fn advice(priority: &mut Priority, mut alone: impl FnMut(bool) -> bool) -> Vec<Advice> {
        let mut last = None;
        let next = |_| {
            last = priority.after_request(alone(last == Some(Pause)));
            last
        };
        (0..5000).filter_map(next).collect()
    }

    #[test]
    fn only_lone_requests_are_served_in_real_time() {
        let (mut priority, mut pairs) = (Priority::default(), [true, false].into_iter().cycle());
        assert_eq!(advice(&mut priority, |_| pairs.next().unwrap()), []);
        assert_eq!(advice(&mut priority, |_| true), [Pause, BeRealtime(true), Pause, Pause]);
        assert_eq!(advice(&mut priority, |_| false), [BeRealtime(false)]);
    }

    #[test]
    fn a_batch_that_only_a_pause_reveals_ends_real_time_for_good() {
        let mut priority = Priority::default();
        advice(&mut priority, |_| true);
        let mut changes = advice(&mut priority, |paused| !paused);
        changes.retain(|&advice| advice != Pause);
        assert_eq!(changes, [BeRealtime(false)]);
    }
}
