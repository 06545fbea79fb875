//! A busy client that knows what every byte of its disk should be.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

use crate::{Client, Io};

const SLOTS: usize = 16;
/// Long enough to be cut into several pieces.
const LONGEST: usize = 300 << 10;

pub struct Model {
    pub expected: Vec<u8>,
    random: fastrand::Rng,
}

/// Lets the code that runs beside a [`Model`] wait for it.
#[derive(Default)]
pub struct Progress {
    completed: AtomicU64,
    stop: AtomicBool,
}

impl Progress {
    pub fn completed(&self) -> u64 {
        self.completed.load(Relaxed)
    }

    /// Returns once requests that start after this call have completed.
    #[track_caller]
    pub fn await_more(&self) {
        let enough = self.completed() + 4 * SLOTS as u64;
        crate::eventually("the client makes progress", || {
            (self.completed() > enough).then_some(())
        });
    }
}

impl Model {
    /// Fills the whole disk.
    pub fn new(client: &mut Client) -> Self {
        let expected = crate::noise(7, client.capacity() as usize);
        for (index, chunk) in expected.chunks(1 << 20).enumerate() {
            assert!(client.write(index as u64 * (1 << 20), chunk));
        }
        Self { expected, random: fastrand::Rng::with_seed(8) }
    }

    /// Runs `upset` while random requests are in flight. Panics on any error or wrong byte.
    pub fn during(&mut self, client: &mut Client, upset: impl FnOnce(&Progress) + Send) {
        struct StopOnDrop<'a>(&'a Progress);
        impl Drop for StopOnDrop<'_> {
            fn drop(&mut self) {
                self.0.stop.store(true, Relaxed);
            }
        }
        let progress = Progress::default();
        std::thread::scope(|scope| {
            scope.spawn(|| {
                let _stop = StopOnDrop(&progress);
                progress.await_more();
                upset(&progress);
                progress.await_more();
            });
            self.run(client, &progress);
        });
        for (index, chunk) in self.expected.chunks(1 << 20).enumerate() {
            assert!(
                client.read(index as u64 * (1 << 20), chunk.len()).unwrap() == chunk,
                "mebibyte {index} is wrong"
            );
        }
    }

    /// Each slot has its own stripe of the disk, so that the order of requests never matters.
    fn run(&mut self, client: &mut Client, progress: &Progress) {
        let stripe = self.expected.len() / SLOTS;
        let block = client.device.get_i32("request-alignment").unwrap() as usize;
        let mut in_flight = [None; SLOTS];
        let mut ended = Vec::new();
        loop {
            for (slot, request) in in_flight.iter_mut().enumerate() {
                if request.is_some() || progress.stop.load(Relaxed) {
                    continue;
                }
                let longest = if self.random.u8(..8) == 0 { LONGEST.min(stripe) } else { 16 << 10 };
                let len = self.random.usize(1..=longest / block) * block;
                let offset = slot * stripe + self.random.usize(..=(stripe - len) / block) * block;
                let io = match self.random.u8(..64) {
                    0 => Io::Flush,
                    1..4 => Io::WriteZeroes,
                    4..34 => Io::Write,
                    _ => Io::Read,
                };
                let (model, buffer) = (
                    &mut self.expected[offset..][..len],
                    &mut client.memory()[slot * LONGEST..][..len],
                );
                self.random.fill(buffer);
                match io {
                    Io::Write => model.copy_from_slice(buffer),
                    Io::WriteZeroes => model.fill(0),
                    _ => {}
                }
                client.start(io, offset as u64, slot * LONGEST, len);
                *request = Some((io, offset, len));
            }
            if in_flight.iter().all(Option::is_none) {
                return;
            }
            client.wait(&mut ended).unwrap();
            for (at, succeeded) in ended.drain(..) {
                let (io, offset, len) =
                    in_flight[at / LONGEST].take().expect("a request completed twice");
                assert!(succeeded, "{io:?} of {len} bytes at {offset} failed");
                let right = io != Io::Read
                    || client.memory()[at..][..len] == self.expected[offset..][..len];
                assert!(right, "a read of {len} bytes at {offset} is wrong");
                progress.completed.fetch_add(1, Relaxed);
            }
        }
    }
}
