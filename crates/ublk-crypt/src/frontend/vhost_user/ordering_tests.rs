//! The real [`Vring`] under loom, against a client with only the barriers that virtio requires.

use std::fs::File;
use std::io::Read;
use std::os::unix::net::UnixStream;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};

use loom::cell::Cell;
use loom::thread;
use virtio_bindings::virtio_ring::*;

use super::config::{DeviceConfig, MappedDevice, RingConfig, RingLayout};
use super::inflight::RecordFile;
use super::loom_atomics::{AtomicU16, AtomicU32, fence, model};
use super::region::Region;
use super::vring::Vring;
use crate::sys::Fd;

const MEMORY: u64 = 80;
const LAYOUT: RingLayout = RingLayout { size: 2, descriptors: 0, available: 32, used: 48 };

// The fields of the two rings, as offsets in the client's memory.
const AVAILABLE_FLAGS: usize = LAYOUT.available as usize;
const AVAILABLE_INDEX: usize = AVAILABLE_FLAGS + 2;
const AVAILABLE_ENTRIES: usize = AVAILABLE_FLAGS + 4;
const USED_EVENT: usize = AVAILABLE_ENTRIES + 2 * LAYOUT.size as usize;
const USED_FLAGS: usize = LAYOUT.used as usize;
const USED_INDEX: usize = USED_FLAGS + 2;
const USED_ENTRIES: usize = USED_FLAGS + 4;
const AVAILABLE_EVENT: usize = USED_ENTRIES + 8 * LAYOUT.size as usize;

/// Its `n`th request has the head descriptor `1 - n`, so that a stale zero is noticed.
#[derive(Clone, Copy)]
struct Client {
    memory: usize,
    event_index: bool,
}

impl Client {
    fn word(&self, offset: usize) -> &AtomicU16 {
        // SAFETY: the offsets are aligned and inside the memory, which outlives the model.
        unsafe { AtomicU16::from_ptr((self.memory + offset) as *mut u16) }
    }

    fn submit(self, request: u16) {
        self.word(AVAILABLE_ENTRIES + 2 * usize::from(request)).store(1 - request, Relaxed);
        self.word(AVAILABLE_INDEX).store(request + 1, Release);
    }

    fn must_kick(self, request: u16) -> bool {
        fence(SeqCst);
        match self.event_index {
            true => self.word(AVAILABLE_EVENT).load(Relaxed) == request,
            false => self.word(USED_FLAGS).load(Relaxed) != VRING_USED_F_NO_NOTIFY as u16,
        }
    }

    fn want_interrupt(self, wanted: bool) {
        match self.event_index {
            true => self.word(USED_EVENT).store(if wanted { 0 } else { u16::MAX }, Relaxed),
            false => self.word(AVAILABLE_FLAGS).store((!wanted).into(), Relaxed),
        }
    }

    /// The head and length of the first completion.
    fn completion(self) -> Option<[u32; 2]> {
        (self.word(USED_INDEX).load(Acquire) > 0).then(|| {
            [USED_ENTRIES, USED_ENTRIES + 4].map(|offset| {
                // SAFETY: the first used entry is aligned and inside the memory.
                unsafe { AtomicU32::from_ptr((self.memory + offset) as *mut u32) }.load(Relaxed)
            })
        })
    }
}

/// Models a new ring with and without an event index. The last argument of `test` tells whether
/// the client has been interrupted.
fn check(test: fn(Client, &mut Vring, &dyn Fn() -> bool)) {
    for event_index in [false, true] {
        let file: File = tempfile::tempfile().unwrap();
        file.set_len(MEMORY).unwrap();
        let file = Fd::new(file);
        let region =
            Region { file, file_offset: 0, guest_address: 0, client_address: 0, size: MEMORY };
        let features = u64::from(event_index) << VIRTIO_RING_F_EVENT_IDX;
        let config = DeviceConfig { features, regions: vec![region], ..Default::default() };
        let device = Arc::new(MappedDevice::default().succeeded_by(config).unwrap());
        let memory = device.memory.run_at(0, MEMORY).unwrap().start.expose_provenance();
        model(memory..memory + MEMORY as usize, move || {
            let (call, interrupts) = UnixStream::pair().unwrap();
            interrupts.set_nonblocking(true).unwrap();
            let interrupted = || (&interrupts).read(&mut [0; 8]).is_ok();
            let (call, record) = (Fd::new(call), RecordFile::create(1, LAYOUT.size).unwrap());
            let config = RingConfig {
                index: 0,
                layout: LAYOUT,
                kick: call.clone(),
                call: Some(call),
                record,
                used_in_log: None,
            };
            let mut ring = Vring::attach(&device, &config).unwrap().unwrap();
            // Attaching interrupts once, in case an earlier server died before it could.
            assert!(interrupted());
            test(Client { memory, event_index }, &mut ring, &interrupted);
        });
    }
}

#[test]
fn each_side_sees_what_the_other_wrote_before_moving_an_index() {
    check(|client, ring, _| {
        // Stands for descriptors, data and status. Loom panics if two accesses are unordered.
        let buffer = Rc::new(Cell::new("empty"));
        let clients_buffer = buffer.clone();
        let driver = thread::spawn(move || {
            clients_buffer.set("request");
            client.submit(0);
            thread::yield_now();
            if let Some(completion) = client.completion() {
                assert_eq!((completion, clients_buffer.get()), ([1, 513], "reply"));
            }
        });
        let head = loop {
            match ring.take_new().unwrap() {
                Some(head) => break head,
                None => thread::yield_now(),
            }
        };
        assert_eq!((head, buffer.replace("reply")), (1, "request"));
        ring.complete(head, 513);
        driver.join().unwrap();
    });
}

#[test]
fn a_server_about_to_sleep_sees_the_request_or_is_kicked() {
    check(|client, ring, _| {
        ring.disable_kicks();
        client.submit(0);
        assert_eq!(ring.take_new(), Ok(Some(1)));
        let driver = thread::spawn(move || {
            client.submit(1);
            client.must_kick(1)
        });
        // As a worker does before it sleeps.
        ring.enable_kicks();
        let seen = ring.has_new();
        let kicked = driver.join().unwrap();
        assert!(seen || kicked);
    });
}

#[test]
fn a_client_about_to_sleep_sees_the_completion_or_is_interrupted() {
    check(|client, ring, interrupted| {
        client.want_interrupt(false);
        client.submit(0);
        assert_eq!(ring.take_new(), Ok(Some(1)));
        let driver = thread::spawn(move || {
            client.want_interrupt(true);
            fence(SeqCst);
            client.completion().is_some()
        });
        ring.complete(1, 1);
        ring.notify();
        let seen = driver.join().unwrap();
        assert!(seen || interrupted());
    });
}
