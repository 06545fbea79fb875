//! Where a request's time goes, for those that are timed.

use std::time::{Duration, Instant};

use crate::volume::{Kind, TIMED_ONE_IN, Times};

/// Picks the requests to time, and the first of each kind.
#[derive(Default)]
pub(super) struct Sampler([u8; Kind::ALL.len()]);

impl Sampler {
    #[inline(always)]
    pub fn start(&mut self, kind: Kind, timing: &mut Timing) {
        let countdown = &mut self.0[kind as usize];
        if *countdown == 0 {
            timing.0 = Some(Clocks::new());
        }
        *countdown = countdown.checked_sub(1).unwrap_or(TIMED_ONE_IN - 1);
    }
}

struct Clocks {
    start: Instant,
    cipher: Duration,
    store: Duration,
    /// Pieces overlap, so the store's time runs for as long as it has any.
    at_store: u16,
    at_store_since: Instant,
}

impl Clocks {
    fn new() -> Self {
        let (start, zero) = (Instant::now(), Duration::ZERO);
        Self { start, cipher: zero, store: zero, at_store: 0, at_store_since: start }
    }
}

#[derive(Default)]
pub(super) struct Timing(Option<Clocks>);

impl Timing {
    #[inline(always)]
    pub fn in_cipher<T>(&mut self, work: impl FnOnce() -> T) -> T {
        let start = self.0.is_some().then(Instant::now);
        let result = work();
        if let (Some(clocks), Some(start)) = (&mut self.0, start) {
            clocks.cipher += start.elapsed();
        }
        result
    }

    #[inline(always)]
    pub fn sent_to_store(&mut self) {
        if let Some(clocks) = &mut self.0 {
            if clocks.at_store == 0 {
                clocks.at_store_since = Instant::now();
            }
            clocks.at_store += 1;
        }
    }

    #[inline(always)]
    pub fn back_from_store(&mut self) {
        if let Some(clocks) = &mut self.0 {
            clocks.at_store -= 1;
            if clocks.at_store == 0 {
                clocks.store += clocks.at_store_since.elapsed();
            }
        }
    }

    #[inline(always)]
    pub fn finish(&mut self) -> Option<Times> {
        let Clocks { start, cipher, store, .. } = self.0.take()?;
        Some(Times { total: start.elapsed(), cipher, store })
    }
}
