//! Each back end on the cases of `ublk-crypt-bench engine`, and key set-up.

use std::hint::black_box;
use std::time::Duration;

use criterion::{Criterion, Throughput, criterion_group, criterion_main};
use memmap2::MmapMut;
use xts_engine::{Backend, Xts};

const COLD_BYTES: usize = 256 << 20;

fn ciphering(criterion: &mut Criterion) {
    let [mut sources, mut targets] =
        [(); 2].map(|()| MmapMut::map_anon(COLD_BYTES + 4096).unwrap());
    sources.fill(1);
    targets.fill(1);
    let mut turn = 0usize;
    for backend in Backend::available() {
        for (key_bits, sector) in [(512, 512), (512, 4096), (256, 512), (256, 4096)] {
            let xts = Xts::with_backend(&testkit::noise(1, key_bits / 8), sector, backend).unwrap();
            let mut group =
                criterion.benchmark_group(format!("{backend}/{key_bits}-bit/sector-{sector}"));
            for size in [512, 4 << 10, 16 << 10, 128 << 10, 1 << 20]
                .into_iter()
                .filter(|&size| size >= sector)
            {
                group.throughput(Throughput::Bytes(size as u64));
                for (cache, slots) in [("hot", 1), ("cold", COLD_BYTES / size)] {
                    for (placement, skew) in
                        [("in-place", None), ("out-of-place", Some(0)), ("unaligned", Some(7))]
                    {
                        for (direction, encrypt) in [("encrypt", true), ("decrypt", false)] {
                            let mut request = || {
                                turn += 1;
                                let at = (turn.wrapping_mul(0x9e37_79b1) & (slots - 1)) * size
                                    + skew.unwrap_or(0);
                                let (source, target) =
                                    (&sources[at..][..size], &mut targets[at..][..size]);
                                match (skew, encrypt) {
                                    (None, true) => xts.encrypt(0, target),
                                    (None, false) => xts.decrypt(0, target),
                                    (Some(_), true) => xts.encrypt_to(0, source, target),
                                    (Some(_), false) => xts.decrypt_to(0, source, target),
                                }
                            };
                            group.bench_function(
                                format!("{cache}/{placement}/{direction}/{size}"),
                                |timer| timer.iter(&mut request),
                            );
                        }
                    }
                }
            }
        }
    }
}

fn key_set_up(criterion: &mut Criterion) {
    for backend in Backend::available() {
        for key_bits in [256, 384, 512] {
            let key = testkit::noise(1, key_bits / 8);
            criterion.bench_function(&format!("{backend}/{key_bits}-bit/set-up"), |timer| {
                timer.iter(|| Xts::with_backend(black_box(&key), 512, backend));
            });
        }
    }
}

criterion_group! {
    name = benches;
    // There are nearly a thousand cases.
    config = Criterion::default().sample_size(20).nresamples(2000)
        .warm_up_time(Duration::from_millis(30)).measurement_time(Duration::from_millis(150));
    targets = ciphering, key_set_up
}
criterion_main!(benches);
