//! A store in memory that completes operations late, out of order, in part or not at all.

use std::cell::RefCell;
use std::collections::{BTreeMap, VecDeque};
use std::io;
use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::Duration;

use io_uring::types::Timespec;

use super::ring::{Completion, Operation, Ring, Transfer};
use super::scatter::Span;
use crate::sys::first_ready;

pub struct FakeStore {
    pub bytes: Vec<u8>,
    /// What a power cut would leave.
    pub durable: Vec<u8>,
    /// Written since the last flush.
    dirty: Vec<Range<usize>>,
    pub random: fastrand::Rng,
    /// One operation in this many fails for good.
    pub failure_odds: u32,
    /// Where each transfer that failed began.
    pub failures: Vec<usize>,
    pub flush_failed: bool,
    pub refuses_loans: bool,
    pub spare_memory: Option<u64>,
}

impl FakeStore {
    pub fn new(bytes: Vec<u8>, seed: u64) -> Self {
        let mut random = fastrand::Rng::with_seed(seed);
        Self {
            durable: bytes.clone(),
            bytes,
            dirty: Vec::new(),
            failure_odds: [u32::MAX, 100][random.usize(..2)],
            refuses_loans: random.u8(..4) == 0,
            spare_memory: [None, None, Some(1 << 30), Some(8 << 20)][random.usize(..4)],
            random,
            failures: Vec::new(),
            flush_failed: false,
        }
    }

    fn perform(&mut self, operation: Operation) -> i32 {
        let fails = self.random.u32(..self.failure_odds) == 0;
        match operation {
            Operation::Populate(_) => -libc::ENOMEM * i32::from(self.refuses_loans),
            Operation::Transfer(_) | Operation::Flush if self.random.u8(..8) == 0 => {
                -[libc::EINTR, libc::EAGAIN, libc::ECANCELED][self.random.usize(..3)]
            }
            Operation::Transfer(transfer) if fails => {
                self.failures.push(transfer.position as usize);
                self.flush_failed |= transfer.is_write && transfer.durable;
                [-libc::EIO, 0][self.random.usize(..2)]
            }
            Operation::Transfer(transfer) => self.transfer(transfer),
            Operation::Flush if fails => {
                // As Linux does, it drops the writes and says so once.
                self.dirty.clear();
                self.flush_failed = true;
                -libc::EIO
            }
            Operation::Flush => {
                for range in self.dirty.drain(..) {
                    self.durable[range.clone()].copy_from_slice(&self.bytes[range]);
                }
                0
            }
            Operation::PunchHole { .. } | Operation::DiscardBlocks { .. } => -libc::EOPNOTSUPP,
        }
    }

    fn transfer(&mut self, transfer: Transfer) -> i32 {
        let Span { start, len } = transfer.memory;
        let len = if self.random.u8(..4) == 0 { self.random.usize(1..=len) } else { len };
        let range = transfer.position as usize..transfer.position as usize + len;
        // SAFETY: whoever started the transfer vouched for its memory.
        let memory = unsafe { std::slice::from_raw_parts_mut(start, len) };
        match (transfer.is_write, transfer.durable) {
            (false, _) => memory.copy_from_slice(&self.bytes[range]),
            (true, durable) => {
                self.bytes[range.clone()].copy_from_slice(memory);
                match durable {
                    true => self.durable[range].copy_from_slice(memory),
                    false => self.dirty.push(range),
                }
            }
        }
        len as i32
    }
}

pub struct FakeRing<'a> {
    store: &'a RefCell<FakeStore>,
    /// A timer has no operation.
    started: Vec<(u64, Option<Operation>)>,
    completed: VecDeque<Completion>,
    watched: Vec<(u64, OwnedFd)>,
    pub registered: BTreeMap<u8, Span>,
}

impl<'a> FakeRing<'a> {
    pub fn new(store: &'a RefCell<FakeStore>) -> Self {
        let (started, completed, watched, registered) = Default::default();
        Self { store, started, completed, watched, registered }
    }

    pub fn is_quiet(&self) -> bool {
        self.started.is_empty() && self.completed.is_empty()
    }

    fn complete_one(&mut self) {
        if !self.started.is_empty() {
            let mut store = self.store.borrow_mut();
            let (token, operation) =
                self.started.swap_remove(store.random.usize(..self.started.len()));
            let result = operation.map_or(-libc::ETIME, |operation| store.perform(operation));
            self.completed.push_back(Completion { token, result, more: false });
        }
    }
}

impl Ring for FakeRing<'_> {
    unsafe fn start(&mut self, token: u64, operation: Operation) {
        if let Operation::Transfer(Transfer { memory, chunk, .. }) = operation {
            let Span { start, len } = self.registered[&chunk];
            assert!(
                start <= memory.start && memory.start.addr() + memory.len <= start.addr() + len
            );
        }
        self.started.push((token, Some(operation)));
    }

    fn start_timer(&mut self, token: u64, _: &'static Timespec) {
        self.started.push((token, None));
    }

    fn watch(&mut self, token: u64, source: BorrowedFd<'_>) {
        self.watched.push((token, source.try_clone_to_owned().unwrap()));
    }

    unsafe fn register(&mut self, chunk: u8, memory: Span) -> io::Result<()> {
        self.registered.insert(chunk, memory);
        Ok(())
    }

    fn unregister(&mut self, chunk: u8) {
        let uses_it = |(_, operation): &(_, _)| matches!(operation, Some(Operation::Transfer(transfer)) if transfer.chunk == chunk);
        assert!(!self.started.iter().any(uses_it), "a chunk was freed under a transfer");
        self.registered.remove(&chunk);
    }

    fn spare_memory(&self) -> Option<u64> {
        self.store.borrow().spare_memory
    }

    fn poll(&mut self) {
        let count = self.store.borrow_mut().random.usize(..6).saturating_sub(2);
        (0..count).for_each(|_| self.complete_one());
        for (token, event) in &self.watched {
            if first_ready(&[Some(event.as_fd())], Some(Duration::ZERO)).unwrap().is_some() {
                nix::unistd::read(event, &mut [0; 8]).unwrap();
                self.completed.push_back(Completion { token: *token, result: 1, more: true });
            }
        }
    }

    fn wait(&mut self) {
        self.complete_one();
        self.poll();
    }

    fn completions(&mut self) -> usize {
        self.completed.len()
    }

    fn pop(&mut self) -> Option<Completion> {
        self.completed.pop_front()
    }
}
