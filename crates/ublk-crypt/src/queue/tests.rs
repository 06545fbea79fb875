//! Seeded histories of several queues on a [`FakeStore`], taking turns on one thread.

use std::cell::RefCell;
use std::fs::File;
use std::os::fd::AsFd;
use std::os::unix::fs::FileExt;

use xts_engine::{Backend, Xts};

use super::fake_store::{FakeRing, FakeStore};
use super::*;
use crate::secret::Locked;
use crate::volume::{Access, Geometry, Policy, Shared, Store, Volume};

const QUEUES: usize = 3;
const DEPTH: usize = 6;
/// Each tag of each queue has a region of this size to itself, so that no requests overlap.
const REGION: usize = 384 << 10;
const SIZE: usize = QUEUES * DEPTH * REGION;
const HEADER: usize = 4096;

fn cipher(backend: Backend) -> Xts {
    Xts::with_backend(&Vec::from_iter(0..64), 512, backend).unwrap()
}

fn volume() -> Volume {
    let file = tempfile::NamedTempFile::new().unwrap();
    let shared = Shared::private().unwrap();
    shared.size.store(SIZE as u64, std::sync::atomic::Ordering::Relaxed);
    Volume {
        is_claim_leased: false,
        store: Store::claim(file.path(), false).unwrap(),
        geometry: Geometry {
            data_offset: HEADER as u64,
            fixed_size: None,
            sector_size: 512,
            short_tweaks: false,
        },
        direct_alignment: None,
        policy: Policy { read_only: false, allow_discards: false },
        cipher: Locked::new(|| Ok::<_, ()>(cipher(Backend::fastest()))).unwrap().unwrap(),
        shared,
        monitor: None,
        write_log: Default::default(),
    }
}

/// A client's side of one tag.
struct Slot {
    memory: Vec<u8>,
    file: File,
    /// And whether its plaintext is in the file.
    in_flight: Option<(Request, bool)>,
    /// For a flush: each region's count of writes begun, if none was in flight.
    settled: Vec<Option<u32>>,
    writes: u32,
    /// A write failed, so the region may hold anything.
    is_torn: bool,
    flush_had_failed: bool,
}

struct History<'a> {
    /// Before the slots, whose memory they use.
    queues: Vec<Queue<'a, FakeRing<'a>>>,
    slots: Vec<Slot>,
    store: &'a RefCell<FakeStore>,
    xts: Xts,
    random: fastrand::Rng,
    flush_has_failed: bool,
    handed_off: usize,
    most_chunks: usize,
}

impl<'a> History<'a> {
    fn new(volume: &'a Volume, sharing: &'a Sharing, store: &'a RefCell<FakeStore>) -> Self {
        let mut random = store.borrow_mut().random.fork();
        let access = [Access::Direct, Access::Buffered][random.usize(..2)];
        let queue = |index| {
            let config = Config { index, depth: DEPTH as u16, access, locked: false };
            let ring = |_: &_| Ok(FakeRing::new(store));
            let mut queue = Queue::with_ring(volume, sharing, config, ring).unwrap();
            queue.watch_inbox();
            queue.hold_fence(true).unwrap();
            queue.share_short_requests();
            queue
        };
        let slot = |_| Slot {
            memory: vec![0; REGION],
            file: nix::sys::memfd::memfd_create("", nix::sys::memfd::MFdFlags::empty())
                .unwrap()
                .into(),
            in_flight: None,
            settled: Vec::new(),
            writes: 0,
            is_torn: false,
            flush_had_failed: false,
        };
        Self {
            queues: (0..QUEUES).map(queue).collect(),
            slots: (0..QUEUES * DEPTH).map(slot).collect(),
            store,
            xts: cipher(Backend::fastest()),
            random,
            flush_has_failed: false,
            handed_off: 0,
            most_chunks: 0,
        }
    }

    fn submit(&mut self, number: usize) {
        let random = &mut self.random;
        let op = [Op::Read, Op::Read, Op::Write, Op::Write, Op::WriteZeroes, Op::Flush];
        let op = op[random.usize(..op.len())];
        let longest = [8, 128, REGION / 512][random.usize(..3)];
        let sectors = if op == Op::Flush { 0 } else { random.usize(1..=longest) };
        let sector = (number * REGION / 512 + random.usize(..=REGION / 512 - sectors)) as u64;
        let (len, durable, in_file) = (512 * sectors, random.u8(..8) == 0, random.bool());
        let request = Request { op, sector, len: len as u64, durable };
        let settled = self.slots.iter().map(|it| it.in_flight.is_none().then_some(it.writes));
        let settled = settled.collect();

        let slot = &mut self.slots[number];
        random.fill(&mut slot.memory[..len]);
        slot.file.write_all_at(&slot.memory[..len], 7).unwrap();
        (slot.in_flight, slot.settled) = (Some((request, in_file)), settled);
        slot.flush_had_failed = self.flush_has_failed;
        slot.writes += u32::from(matches!(op, Op::Write | Op::WriteZeroes));
        let (start, cut) = (slot.memory.as_mut_ptr(), random.usize(..=len));
        let spans =
            [Span { start, len: cut }, Span { start: start.wrapping_add(cut), len: len - cut }];
        let plaintext =
            if in_file { Plaintext::File(slot.file.as_fd(), 7) } else { Plaintext::Memory(&spans) };
        // SAFETY: the slot outlives the queue, and is left alone until the request has finished.
        unsafe { self.queues[number / DEPTH].submit((number % DEPTH) as Tag, request, plaintext) };
    }

    fn check(&mut self, number: usize, outcome: Outcome) {
        let (slot, mut store) = (&mut self.slots[number], self.store.borrow_mut());
        let (request, in_file) = slot.in_flight.take().expect("a request finishes once");
        let (offset, len) = (request.sector as usize * 512, request.len as usize);
        let range = HEADER + offset..HEADER + offset + len;
        let failed = store.failures.extract_if(.., |at| range.contains(at)).count() > 0;
        if outcome.is_err() {
            let flushes = request.op == Op::Flush || request.durable && request.op != Op::Read;
            assert!(failed || flushes && store.flush_failed, "{request:?} failed for no reason");
            self.flush_has_failed |= request.op == Op::Flush;
            slot.is_torn = true;
            return;
        }
        assert!(!failed, "{request:?} hid a failure");
        if request.op == Op::Flush {
            assert!(!slot.flush_had_failed, "a flush succeeded after one had failed");
            let settled = std::mem::take(&mut slot.settled);
            for (number, slot) in self.slots.iter().enumerate() {
                let region = HEADER + number * REGION..HEADER + (number + 1) * REGION;
                let is_covered = settled[number] == Some(slot.writes) && !slot.is_torn;
                // Another queue's flush may have lost writes, and not have been collected yet.
                let is_durable = || store.bytes[region.clone()] == store.durable[region.clone()];
                assert!(!is_covered || store.flush_failed || is_durable(), "a flush left writes");
            }
            return;
        }
        let expected = &mut slot.memory[..len];
        match request.op {
            Op::WriteZeroes => expected.fill(0),
            Op::Read if in_file => slot.file.read_exact_at(expected, 7).unwrap(),
            _ => {}
        }
        self.xts.encrypt(offset as u64, expected);
        assert!(store.bytes[range.clone()] == *expected, "{request:?} has the wrong bytes");
        let promised = request.durable && request.op != Op::Read && !store.flush_failed;
        assert!(!promised || store.durable[range] == *expected, "{request:?} is not durable");
    }

    fn step(&mut self, index: usize) {
        self.queues[index].wait();
        self.handed_off += self.queues[index].handed_off;
        self.most_chunks = self.most_chunks.max(self.queues[index].ring.registered.len());
        while let Some(Event::Finished(tag, outcome)) = self.queues[index].next_event() {
            self.check(index * DEPTH + usize::from(tag), outcome);
        }
    }

    fn run(&mut self) {
        for _ in 0..300 {
            // Most requests come through the first queue, so that it falls behind.
            let index = self.random.usize(..2 * QUEUES).saturating_sub(QUEUES);
            for _ in 0..self.random.usize(..DEPTH) {
                let number = index * DEPTH + self.random.usize(..DEPTH);
                if self.slots[number].in_flight.is_none() {
                    self.submit(number);
                }
            }
            let index = self.random.usize(..QUEUES);
            self.step(index);
        }
        for turn in 0.. {
            assert!(turn < 100_000, "the queues never came to rest");
            self.step(turn % QUEUES);
            if self.queues.iter().all(|queue| queue.is_idle() && queue.ring.is_quiet()) {
                break;
            }
        }
    }
}

#[test]
fn short_failed_interrupted_and_reordered_io_ends_each_request_once_and_truthfully() {
    let (mut with_handoffs, mut with_loans, mut with_reserve_alone) = (0, 0, 0);
    let mut bytes = vec![0; HEADER + SIZE];
    fastrand::Rng::with_seed(0).fill(&mut bytes);
    for seed in 0..40 {
        println!("seed {seed}");
        let (volume, sharing) = (volume(), Sharing::new(QUEUES).unwrap());
        let store = RefCell::new(FakeStore::new(bytes.clone(), seed));
        let mut history = History::new(&volume, &sharing, &store);
        history.run();
        assert!(history.slots.iter().all(|slot| slot.in_flight.is_none()));
        assert!(store.borrow().bytes[..HEADER] == bytes[..HEADER]);
        // An idle queue has returned its loans, and has no timer left.
        assert!(history.queues.iter().all(|queue| queue.ring.registered.len() == 2));
        let memory_is_short = store.borrow().spare_memory.is_some_and(|spare| spare < 16 << 20);
        assert!(history.most_chunks == 2 || !memory_is_short);
        with_handoffs += usize::from(history.handed_off > 0);
        with_loans += usize::from(history.most_chunks > 2);
        with_reserve_alone += usize::from(history.most_chunks == 2);
    }
    assert!(with_handoffs > 20 && with_loans > 20 && with_reserve_alone > 3);
}
