//! Request counts and latency histograms. Each set has one writer, so none needs a locked add.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

/// Reading the clock costs several percent of a fast request, so only some are timed.
pub const TIMED_ONE_IN: u8 = 31;
/// Buckets per doubling of latency, as a power of two: each is at most 12.5% wide.
const PRECISION: u32 = 3;
/// Reaches 68 seconds.
const BUCKETS: usize = 34 << PRECISION;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Read,
    Write,
    Flush,
    Discard,
}

impl Kind {
    pub const ALL: [Self; 4] = [Self::Read, Self::Write, Self::Flush, Self::Discard];

    pub fn name(self) -> &'static str {
        ["read", "write", "flush", "discard"][self as usize]
    }
}

#[repr(C, align(64))]
struct OfKind {
    requests: AtomicU64,
    bytes: AtomicU64,
    errors: AtomicU64,
    latency: [AtomicU64; BUCKETS],
    /// Those that have not finished are in flight.
    started: AtomicU64,
    /// Sums over the requests that `latency` has.
    cipher_nanos: AtomicU64,
    store_nanos: AtomicU64,
    /// A [`LastWrite`], for writes. It lies where there was padding.
    last_write: [AtomicU64; 2],
}

/// A thread's latest change to the store. If the store no longer has it, someone else has written.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LastWrite {
    None,
    Landed {
        position: u64,
        first_bytes: [u8; 8],
    },
    /// A discard or a failed write, which leaves anything.
    Undefined,
}

/// Where one request's time went. The cipher's includes copying, and may overlap the store's.
#[derive(Clone, Copy, Debug, Default)]
pub struct Times {
    pub total: Duration,
    pub cipher: Duration,
    pub store: Duration,
}

/// One thread's counters.
#[repr(C)]
pub struct Counters([OfKind; Kind::ALL.len()]);

#[derive(Clone, Copy, Debug, Default)]
pub struct Progress {
    pub finished: u64,
    pub in_flight: u64,
}

fn add(counter: &AtomicU64, amount: u64) {
    counter.store(counter.load(Relaxed).wrapping_add(amount), Relaxed);
}

impl Counters {
    #[inline]
    pub fn start(&self, kind: Kind) {
        add(&self.0[kind as usize].started, 1);
    }

    pub fn progress(&self, kind: Kind) -> Progress {
        let counters = &self.0[kind as usize];
        let finished = counters.requests.load(Relaxed);
        Progress { finished, in_flight: counters.started.load(Relaxed).saturating_sub(finished) }
    }

    /// For a new server, which is given the last one's requests afresh.
    pub fn forget_in_flight(&self) {
        self.0.iter().for_each(|it| it.started.store(it.requests.load(Relaxed), Relaxed));
    }

    /// Counts a finished request, with its length if it succeeded.
    #[inline]
    pub fn count(&self, kind: Kind, bytes: Option<u64>) {
        let counters = &self.0[kind as usize];
        match bytes {
            Some(bytes) => add(&counters.bytes, bytes),
            None => add(&counters.errors, 1),
        }
        add(&counters.requests, 1);
    }

    #[inline(always)]
    pub fn set_last_write(&self, write: LastWrite) {
        // A position is a multiple of 512, which leaves its low bits for the kind.
        let words = match write {
            LastWrite::None => [0, 0],
            LastWrite::Landed { position, first_bytes } => {
                [position | 1, u64::from_ne_bytes(first_bytes)]
            }
            LastWrite::Undefined => [2, 0],
        };
        let places = &self.0[Kind::Write as usize].last_write;
        places.iter().zip(words).for_each(|(place, word)| place.store(word, Relaxed));
    }

    pub fn last_write(&self) -> LastWrite {
        match self.0[Kind::Write as usize].last_write.each_ref().map(|word| word.load(Relaxed)) {
            [0, _] => LastWrite::None,
            [2, _] => LastWrite::Undefined,
            [position, bytes] => {
                LastWrite::Landed { position: position & !1, first_bytes: bytes.to_ne_bytes() }
            }
        }
    }

    pub fn time(&self, kind: Kind, times: Times) {
        add(&self.0[kind as usize].cipher_nanos, times.cipher.as_nanos() as u64);
        add(&self.0[kind as usize].store_nanos, times.store.as_nanos() as u64);
        let nanos = (times.total.as_nanos() as u64).max(1 << PRECISION);
        let shift = nanos.ilog2() - PRECISION;
        let bucket = ((shift as usize) << PRECISION) + (nanos >> shift) as usize;
        add(&self.0[kind as usize].latency[bucket.min(BUCKETS - 1)], 1);
    }
}

/// The sum over a volume's threads, for one kind of request.
#[derive(Clone)]
pub struct Totals {
    pub requests: u64,
    pub bytes: u64,
    pub errors: u64,
    pub in_flight: u64,
    cipher_nanos: u64,
    store_nanos: u64,
    latency: Vec<u64>,
}

impl Totals {
    pub fn of(threads: &[Counters], kind: Kind) -> Self {
        let sum = |field: &dyn Fn(&OfKind) -> &AtomicU64| {
            threads.iter().fold(0u64, |sum, thread| {
                sum.wrapping_add(field(&thread.0[kind as usize]).load(Relaxed))
            })
        };
        Self {
            requests: sum(&|it| &it.requests),
            bytes: sum(&|it| &it.bytes),
            errors: sum(&|it| &it.errors),
            in_flight: threads.iter().map(|thread| thread.progress(kind).in_flight).sum(),
            cipher_nanos: sum(&|it| &it.cipher_nanos),
            store_nanos: sum(&|it| &it.store_nanos),
            latency: (0..BUCKETS).map(|bucket| sum(&|it| &it.latency[bucket])).collect(),
        }
    }

    pub fn since(&self, earlier: &Self) -> Self {
        Self {
            requests: self.requests.saturating_sub(earlier.requests),
            bytes: self.bytes.saturating_sub(earlier.bytes),
            errors: self.errors.saturating_sub(earlier.errors),
            in_flight: self.in_flight,
            cipher_nanos: self.cipher_nanos.saturating_sub(earlier.cipher_nanos),
            store_nanos: self.store_nanos.saturating_sub(earlier.store_nanos),
            latency: self
                .latency
                .iter()
                .zip(&earlier.latency)
                .map(|(now, then)| now.saturating_sub(*then))
                .collect(),
        }
    }

    /// A request's mean time in the cipher and in the store, or `None` if nothing was timed.
    pub fn mean_times(&self) -> [Option<Duration>; 2] {
        let timed = self.latency.iter().sum();
        [self.cipher_nanos, self.store_nanos]
            .map(|nanos| nanos.checked_div(timed).map(Duration::from_nanos))
    }

    /// The time of all requests in the cipher and in the store, as far as the timed ones show it.
    pub fn estimated_times(&self) -> [Duration; 2] {
        [self.cipher_nanos, self.store_nanos]
            .map(|nanos| Duration::from_nanos(nanos).saturating_mul(TIMED_ONE_IN.into()))
    }

    /// The upper edge of the bucket that holds the quantile, or `None` if nothing was timed.
    pub fn latency(&self, quantile: f64) -> Option<Duration> {
        let rank = (self.latency.iter().sum::<u64>() as f64 * quantile).ceil().max(1.0) as u64;
        let mut seen = 0;
        let bucket = self.latency.iter().position(|count| {
            seen += count;
            seen >= rank
        })?;
        let shift = (bucket >> PRECISION).saturating_sub(1);
        Some(Duration::from_nanos((bucket as u64 - ((shift as u64) << PRECISION) + 1) << shift))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::volume::Shared;

    #[test]
    fn quantiles_are_within_a_bucket_of_the_truth() {
        let shared = Shared::private().unwrap();
        assert_eq!(Totals::of(&shared.threads, Kind::Read).latency(0.5), None);
        for micros in 1..=1000 {
            let times = Times { total: Duration::from_micros(micros), ..Times::default() };
            shared.threads[micros as usize % 3].time(Kind::Read, times);
        }
        let totals = Totals::of(&shared.threads, Kind::Read);
        for (quantile, micros) in [(0.001, 1.0), (0.5, 500.0), (0.99, 990.0)] {
            let ratio = totals.latency(quantile).unwrap().as_secs_f64() * 1e6 / micros;
            assert!((1.0..=1.126).contains(&ratio), "{quantile}: {ratio}");
        }
    }
}
