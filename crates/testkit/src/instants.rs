//! A writer whose every write is numbered, so that a copy of its disk tells when it was taken.

use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

const BLOCK: usize = 4096;

/// Write number `n` fills a few blocks with `n`.
fn place_of(number: u64, blocks: usize) -> std::ops::Range<usize> {
    let mut random = fastrand::Rng::with_seed(number);
    let len = if random.u8(..16) == 0 { random.usize(1..100) } else { 1 };
    let start = random.usize(..=blocks - len);
    start..start + len
}

/// The number of the last write that a copy holds. Panics unless it holds every earlier write, and
/// of the last one either all or a part.
fn instant_of(copy: &[u8]) -> u64 {
    let number_in = |block: &[u8]| {
        assert!(block.chunks(8).all(|word| word == &block[..8]), "a block is torn or is noise");
        u64::from_le_bytes(block[..8].try_into().unwrap())
    };
    let found: Vec<_> = copy.chunks(BLOCK).map(number_in).collect();
    let last = *found.iter().max().unwrap();
    let mut expected = vec![0; found.len()];
    (1..last).for_each(|number| expected[place_of(number, found.len())].fill(number));
    for (block, (found_here, expected)) in found.iter().zip(expected).enumerate() {
        let in_flight = *found_here == last && place_of(last, found.len()).contains(&block);
        assert!(*found_here == expected || in_flight, "block {block} is from another instant");
    }
    last
}

/// Writes to a disk of zeros without a pause, while `snapshot` runs `count` times. Panics unless
/// what `read` then returns is the disk at one instant during that call.
pub fn assert_snapshots_are_instants(
    size: usize,
    mut write: impl FnMut(u64, &[u8]),
    count: usize,
    snapshot: impl Fn() + Sync,
    read: impl Fn() -> Vec<u8> + Sync,
) {
    let completed = AtomicU64::new(0);
    let check = || {
        let before = completed.load(SeqCst);
        snapshot();
        let after = completed.load(SeqCst);
        let instant = instant_of(&read());
        assert!(after > before, "the writer stood still");
        assert!((before..=after + 1).contains(&instant), "{before} {instant} {after}");
    };
    std::thread::scope(|scope| {
        let checker = scope.spawn(|| (0..count).for_each(|_| check()));
        for number in (1u64..).take_while(|_| !checker.is_finished()) {
            let place = place_of(number, size / BLOCK);
            let data = number.to_le_bytes().repeat(place.len() * BLOCK / 8);
            write((place.start * BLOCK) as u64, &data);
            completed.store(number, SeqCst);
        }
    });
}
