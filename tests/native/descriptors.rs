//! The virtqueue, used in every way that the specification allows.

use std::os::unix::fs::FileExt;

use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed, TestRunner};
use testkit::{DATA_OFFSET, Lab, noise, process_figure};
use vhost::VhostBackend;

use crate::raw_guest::*;
use crate::serve;

/// Cuts `len` bytes at `cuts`, and spreads the pieces out from `start` on with gaps between.
fn scatter(
    start: u64,
    len: usize,
    cuts: &[prop::sample::Index],
    flags: u16,
) -> Vec<(u64, u32, u16)> {
    let mut edges: Vec<_> = cuts.iter().map(|cut| cut.index(len + 1)).chain([0, len]).collect();
    edges.sort();
    (0..)
        .zip(edges.windows(2))
        .map(|(gaps, edge)| (start + edge[0] as u64 + 5 * gaps, (edge[1] - edge[0]) as u32, flags))
        .collect()
}

#[test]
fn every_split_gives_the_same_ciphertext() {
    let lab = Lab::in_memory();
    serve(&lab, "1M", "");
    lab.run("cryptsetup luksDump -q --dump-volume-key --volume-key-file volume-key -d key image");
    let reference =
        xts_engine::Xts::with_backend(&lab.read("volume-key"), 4096, xts_engine::Backend::Portable)
            .unwrap();
    let image = std::fs::File::open(lab.path("image")).unwrap();
    let guest = RawGuest::connect(&lab, 1, 0);

    let cuts = || prop::collection::vec(any::<prop::sample::Index>(), 0..40);
    let sectors = prop_oneof![1..4usize, 1..600usize];
    let cases = (0..1400u64, sectors, cuts(), cuts(), any::<bool>(), 0..3000u64, any::<u64>());
    let config = Config {
        cases: 600,
        rng_seed: RngSeed::Fixed(4),
        failure_persistence: None,
        ..Config::default()
    };
    let outcome = TestRunner::new(config).run(
        &cases,
        |(sector, sectors, out_cuts, in_cuts, indirect, before_seam, seed)| {
            let plain = noise(seed, sectors * 512);
            // Sends `readable` and returns `writable_len` bytes, each cut up and lying across the seam.
            let exchange = |readable: &[u8], writable_len: usize| {
                let (large, small) = (SEAM - before_seam, FREE);
                let (out_start, in_start) =
                    if writable_len > 1 { (small, large) } else { (large, small) };
                let (out, back) = (
                    scatter(out_start, readable.len(), &out_cuts, 0),
                    scatter(in_start, writable_len, &in_cuts, WRITABLE),
                );
                out.iter().fold(readable, |rest, &(address, len, _)| {
                    guest.put(address, &rest[..len as usize]);
                    &rest[len as usize..]
                });
                let mut descriptors = chain(&[&out[..], &back].concat());
                if indirect {
                    guest.put_table(FREE + 8192, &descriptors);
                    descriptors = vec![(FREE + 8192, 16 * descriptors.len() as u32, INDIRECT, 0)];
                }
                assert_eq!(guest.run(0, &descriptors), Some(writable_len as u32));
                back.iter()
                    .flat_map(|&(address, len, _)| guest.get(address, len as usize))
                    .collect::<Vec<_>>()
            };
            prop_assert_eq!(exchange(&[&header(WRITE, sector)[..], &plain].concat(), 1), [0]);
            let mut stored = vec![0; plain.len()];
            image.read_exact_at(&mut stored, DATA_OFFSET as u64 + sector * 512).unwrap();
            reference.decrypt(sector * 512, &mut stored);
            prop_assert!(stored == plain);
            prop_assert!(
                exchange(&header(READ, sector), plain.len() + 1) == [&plain[..], &[0]].concat()
            );
            Ok(())
        },
    );
    outcome.unwrap();
}

#[test]
fn no_kick_or_notification_is_lost_across_the_index_wrap() {
    for (declined, poll) in [(0, 0), (0, 5), (EVENT_IDX, 5)] {
        let lab = Lab::in_memory();
        serve(&lab, "1M", &format!("--poll {poll}"));
        let mut guest = RawGuest::connect(&lab, 1, declined);
        guest.put(FREE + 4096, &[7; 512]);
        for _ in 0..66_000 {
            assert_eq!(guest.request(0, WRITE, 1, 512, 0), Some(0));
        }
        assert_eq!(guest.frontend.get_vring_base(0).unwrap(), 66_000 % 65_536);
        guest.frontend.set_vring_kick(0, &guest.eventfds[0].0).unwrap();
        assert_eq!(guest.request(0, 8, 0, 20, WRITABLE), Some(0));
        assert_eq!(guest.get(FREE + 4096, 21), [&b"v"[..], &[0; 19], &[7]].concat());
        guest.eventfds.clear();
    }
}

#[test]
fn sixty_four_queues_fit_the_memory_budget() {
    let lab = Lab::on_disk();
    serve(&lab, "4M", "");
    let guest = RawGuest::connect(&lab, 64, 0);
    guest.put(FREE, &header(WRITE, 0));
    let descriptors = chain(&[(FREE, 16, 0), (SEAM, 2 << 20, 0), (FREE + 16, 1, WRITABLE)]);
    (0..64).for_each(|ring| guest.offer(ring, &descriptors, &[0]));
    assert!((0..64).all(|ring| guest.await_used(ring, 1)));
    assert_eq!(lab.json("ublk-crypt stats v --json")["write"]["bytes"], 128 << 20);
    let kib: u64 =
        ["keeper", "server"].map(|role| process_figure(lab.pid("v", role), "VmHWM")).iter().sum();
    assert!(kib < 64 << 10, "{kib} KiB");
}

#[test]
fn a_client_that_keeps_the_record_gets_its_requests_replayed_after_both_die() {
    let lab = Lab::in_memory();
    serve(&lab, "1M", "");
    let mut guest = RawGuest::connect(&lab, 1, 0);
    assert_eq!(guest.request(0, READ, 0, 512, WRITABLE), Some(0));
    lab.kill("v", "keeper");
    lab.kill("v", "server");

    // As a crash leaves it: the first of two requests taken and not completed, the second untouched.
    guest.put(FREE, &[header(WRITE, 0), header(WRITE, 1)].concat());
    guest.put(FREE + 4096, &noise(1, 1024));
    let write = |at: u64, first: u16| {
        [
            (FREE + 16 * at, 16, NEXT, first + 1),
            (FREE + 4096 + 512 * at, 512, NEXT, first + 2),
            (FREE + 64 + at, 1, WRITABLE, 0),
        ]
    };
    guest.offer(0, &[write(0, 0), write(1, 3)].concat(), &[0, 3]);
    guest.inflight.1.write_all_at(&[1], 16).unwrap();
    // Only the record still knows the first request's head.
    guest.put(4096 + 4 + 2, &[0xff, 0xff]);

    lab.run("ublk-crypt open image v -d key --vhost-user socket");
    guest.reconnect(&lab);
    assert!(guest.await_used(0, 3));
    guest.put(FREE + 4096, &[0; 1024]);
    assert_eq!(guest.request(0, READ, 0, 1024, WRITABLE), Some(0));
    assert_eq!(guest.get(FREE + 4096, 1024), noise(1, 1024));
}
