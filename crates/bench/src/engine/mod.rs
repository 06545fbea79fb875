//! The cipher race: one thread, the same requests, and proof first that all give the same bytes.

mod limit;
mod peers;

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use memmap2::{Advice, MmapMut};
use xts_engine::Backend;

use crate::report::{Report, Summary};
use crate::{Settings, host};
use peers::{Cipher, OURS};

const SAMPLE_TIME: Duration = Duration::from_millis(1);
/// Several times any last-level cache that one core can use.
const COLD_BYTES: usize = 512 << 20;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Placement {
    InPlace,
    OutOfPlace,
    Unaligned,
}

#[derive(Clone, Copy)]
struct Case {
    encrypt: bool,
    key_bits: usize,
    sector: usize,
    request: usize,
    placement: Placement,
    cold: bool,
}

impl Case {
    fn all() -> Vec<Self> {
        let mut cases = Vec::new();
        for (key_bits, cold) in [(512, false), (512, true), (256, false), (256, true)] {
            for placement in [Placement::InPlace, Placement::OutOfPlace, Placement::Unaligned] {
                for (sector, encrypt) in [(512, true), (512, false), (4096, true), (4096, false)] {
                    let requests = [512, 4 << 10, 16 << 10, 128 << 10, 1 << 20]
                        .into_iter()
                        .filter(|&request| request >= sector);
                    cases.extend(requests.map(|request| Self {
                        encrypt,
                        key_bits,
                        sector,
                        request,
                        placement,
                        cold,
                    }));
                }
            }
        }
        cases
    }

    fn name(self) -> String {
        let size = if self.request < 1024 {
            self.request.to_string()
        } else {
            format!("{}K", self.request >> 10)
        };
        let placement = ["in-place", "out-of-place", "unaligned"][self.placement as usize];
        let (cache, direction) = (
            if self.cold { "cold" } else { "hot" },
            if self.encrypt { "encrypt" } else { "decrypt" },
        );
        format!("{}-bit {cache} {placement} {direction} {size}/{}", self.key_bits, self.sector)
    }

    fn set_targets(self, report: &mut Report) {
        let headline = self.key_bits == 512
            && !self.cold
            && self.placement == Placement::InPlace
            && Backend::Vaes512.is_available();
        let ratio = match (headline, self.request >> 10, self.sector) {
            (true, 4, 512) => 2.2,
            (true, 128, 512) => 2.6,
            (true, 4, 4096) => 1.1,
            (true, 128, 4096) => 1.35,
            _ => 1.0,
        };
        let name = self.name();
        report.compare(
            &name,
            OURS,
            if self.key_bits == 512 { "aws-lc" } else { "OpenSSL" },
            Some(ratio),
        );
        report.compare(&name, OURS, "CPU limit", (ratio == 1.35).then_some(0.9));
        report.compare(&name, "aesni", "OpenSSL", peers::openssl_uses_aesni().then_some(1.0));
    }
}

/// The memory that requests come from. Cold ones never touch the same place twice in a row.
struct Arena {
    memory: MmapMut,
    turn: usize,
}

impl Arena {
    fn next(&mut self, case: Case) -> (*const u8, *mut u8) {
        let stride = case.request.max(4096);
        self.turn += 1;
        // An odd multiplier visits every slot, in an order that no prefetcher follows.
        let slot = if case.cold {
            self.turn.wrapping_mul(0x9e37_79b1) & (COLD_BYTES / 2 / stride - 1)
        } else {
            0
        };
        let source = self.memory.as_mut_ptr().wrapping_add(slot * stride);
        match case.placement {
            Placement::InPlace => (source, source),
            Placement::OutOfPlace => (source, source.wrapping_add(COLD_BYTES / 2 + 4096)),
            Placement::Unaligned => {
                (source.wrapping_add(1), source.wrapping_add(COLD_BYTES / 2 + 4096 + 7))
            }
        }
    }

    /// In GB/s.
    fn time(&mut self, case: Case, cipher: &mut dyn Cipher) -> f64 {
        let batch = ((256 << 10) / case.request).max(1);
        let (start, mut bytes) = (Instant::now(), 0);
        while start.elapsed() < SAMPLE_TIME {
            for _ in 0..batch {
                let (source, target) = self.next(case);
                // SAFETY: both lie in the arena with room for a request, and are equal or far apart.
                unsafe { cipher.run(bytes as u64, source, target, case.request) };
                bytes += case.request;
            }
        }
        bytes as f64 / start.elapsed().as_nanos() as f64
    }
}

fn check_agreement(case: Case, sides: &mut [(&str, Box<dyn Cipher>)]) -> Result<()> {
    let input = testkit::noise(1, case.request);
    let mut expected = None;
    for (name, cipher) in sides {
        let mut output = vec![0; input.len()];
        // SAFETY: two separate buffers of that length.
        unsafe { cipher.run(3 << 40, input.as_ptr(), output.as_mut_ptr(), input.len()) };
        ensure!(
            output != input && *expected.get_or_insert_with(|| output.clone()) == output,
            "{name} disagrees on {}",
            case.name()
        );
    }
    Ok(())
}

pub fn race(settings: &Settings) -> Result<Report> {
    let mut report = Report::new(
        "engine",
        "AES-XTS on one thread, by request/sector size; best round",
        &["GB/s"],
        Summary::Highest,
    );
    report.note("OpenSSL", peers::openssl_version());
    let mut arena = Arena { memory: MmapMut::map_anon(COLD_BYTES + (2 << 20))?, turn: 0 };
    let _ = arena.memory.advise(Advice::HugePage);
    arena.memory.fill(0x5a);
    let cases: Vec<_> =
        Case::all().into_iter().filter(|case| settings.wants(&case.name())).collect();
    // Rounds are the outer loop, so that a busy moment spoils one sample of a case and not all.
    for round in settings.rounds(20) {
        for &case in &cases {
            host::check_interrupt()?;
            let mut sides =
                peers::all(&testkit::noise(2, case.key_bits / 8), case.sector, case.encrypt)?;
            if round == 0 {
                check_agreement(case, &mut sides)?;
                case.set_targets(&mut report);
            }
            for (name, cipher) in &mut sides {
                report.record(&case.name(), name, vec![arena.time(case, &mut **cipher)]);
            }
            if let Some(limit) = limit::gigabytes_per_second(case.key_bits / 64 + 6) {
                report.record(&case.name(), "CPU limit", vec![limit]);
            }
        }
    }
    Ok(report)
}
