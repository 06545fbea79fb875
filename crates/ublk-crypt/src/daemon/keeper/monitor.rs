//! Noticing a store that stalls or fails, from the counters. An idle volume is not sampled: its next
//! request wakes the keeper.

use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use crate::volume::{Kind, Progress, State, Totals};

pub const INTERVAL: Duration = Duration::from_secs(1);
const STALL_TIME: Duration = Duration::from_secs(5);
const LOG_INTERVAL: Duration = Duration::from_secs(60);

pub struct Sample {
    pub stalled: bool,
    pub log: Vec<String>,
    /// No further sample is needed until the keeper is woken.
    pub asleep: bool,
}

#[derive(Clone, Copy, Default)]
struct Errors {
    successes: u64,
    errors: u64,
    logged: Option<Instant>,
}

#[derive(Default)]
pub struct Monitor {
    /// For each worker and kind of request, and since when one has been in flight with none ending.
    /// They are kept apart because a frozen filesystem still serves reads.
    progress: Vec<(Progress, Option<Instant>)>,
    errors: [Errors; Kind::ALL.len()],
}

impl Monitor {
    /// `keeper_wait` is how long the keeper itself has been waiting for the store.
    pub fn sample(
        &mut self,
        state: &State,
        has_server: bool,
        keeper_wait: Option<Duration>,
        now: Instant,
    ) -> Sample {
        self.progress.resize(state.progress().count(), Default::default());
        let mut idle = keeper_wait.is_none();
        for ((earlier, since), progress) in self.progress.iter_mut().zip(state.progress()) {
            let (moved, busy) =
                (progress.finished != earlier.finished, has_server && progress.in_flight > 0);
            *since = busy.then(|| since.filter(|_| !moved).unwrap_or(now));
            *earlier = progress;
            idle &= !moved && !busy;
        }
        let waits = self.progress.iter().filter_map(|(_, since)| Some(now - (*since)?));
        Sample {
            stalled: waits.chain(keeper_wait).any(|wait| wait >= STALL_TIME),
            log: Kind::ALL
                .into_iter()
                .filter_map(|kind| self.follow_errors(state, kind, now))
                .collect(),
            // A request that begins as the flag is set may miss it, so one more sample is taken.
            asleep: state.monitor_asleep.swap(idle, Relaxed) && idle,
        }
    }

    fn follow_errors(&mut self, state: &State, kind: Kind, now: Instant) -> Option<String> {
        let description = state.describe_store_error(kind)?;
        let (totals, known) = (Totals::of(&state.threads, kind), &mut self.errors[kind as usize]);
        // An error is counted before its request, and read after it, so none passes for a success.
        let successes = totals.requests.saturating_sub(totals.errors).max(known.successes);
        let (failed, succeeded) = (totals.errors > known.errors, successes > known.successes);
        (known.errors, known.successes) = (totals.errors, successes);
        if succeeded && !failed {
            state.store_errors[kind as usize].store(0, Relaxed);
        }
        let due = failed && known.logged.is_none_or(|logged| now - logged >= LOG_INTERVAL);
        due.then(|| {
            known.logged = Some(now);
            format!("{description}; {} have failed so far", totals.errors)
        })
    }
}

#[cfg(test)]
mod tests {
    use nix::errno::Errno;

    use super::*;
    use crate::volume::Shared;

    /// Samples once a second, after each call of `second`.
    fn samples(seconds: u32, mut second: impl FnMut(&State, u32)) -> Vec<Sample> {
        let (shared, mut monitor, start) =
            (Shared::private().unwrap(), Monitor::default(), Instant::now());
        let sample = |at| {
            second(&shared, at);
            monitor.sample(&shared, true, None, start + INTERVAL * at)
        };
        (0..seconds).map(sample).collect()
    }

    fn serve(state: &State, kind: Kind, bytes: Option<u64>) {
        state.threads[0].start(kind);
        state.threads[0].count(kind, bytes);
    }

    #[test]
    fn a_write_that_waits_is_a_stall_even_while_reads_are_served() {
        let samples = samples(12, |state, at| match at {
            0 => state.threads[0].start(Kind::Write),
            8 => state.threads[0].count(Kind::Write, Some(512)),
            1..8 => serve(state, Kind::Read, Some(512)),
            _ => {}
        });
        let when = |holds: fn(&Sample) -> bool| {
            (0..12).filter(|&at| holds(&samples[at])).collect::<Vec<_>>()
        };
        assert_eq!(when(|sample| sample.stalled), [5, 6, 7]);
        assert_eq!(when(|sample| sample.asleep), [10, 11]);
    }

    #[test]
    fn a_failing_store_is_logged_once_a_minute_and_forgotten_once_it_works() {
        let samples = samples(150, |state, at| {
            assert_eq!(state.store_error(Kind::Write).is_some(), (1..=130).contains(&at), "{at}");
            if at < 130 {
                state.note_store_error(Kind::Write, Errno::ENOSPC);
            }
            serve(state, Kind::Write, (at >= 130).then_some(512));
        });
        let log: Vec<_> = samples.into_iter().flat_map(|sample| sample.log).collect();
        assert!(log.len() == 3 && log[0].contains("ENOSPC"), "{log:?}");
    }
}
