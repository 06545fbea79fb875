//! The device's side of a split virtqueue.
//!
//! Its position is never stored. It is the used index plus the requests in flight, both of which
//! survive the server. (`virtio-queue` cannot take up a request again from its head index.)

use std::io::{self, Write};
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
#[cfg(not(test))]
use std::sync::atomic::{AtomicU16, AtomicU32, fence};

use virtio_bindings::virtio_ring::*;

use super::config::{MappedDevice, RingConfig};
use super::dirty_log::DirtyLog;
use super::inflight::Record;
#[cfg(test)]
use super::loom_atomics::{AtomicU16, AtomicU32, fence};
use crate::sys::Fd;

/// The client broke the ring's rules, and no request on it can be trusted.
#[derive(Debug, PartialEq, Eq)]
pub struct Broken;

pub(super) struct Vring {
    pub index: u16,
    pub size: u16,
    /// The guest address of the descriptor table.
    pub descriptors: u64,
    available: *mut u16,
    used: *mut u16,
    /// Keeps both mapped.
    _device: Arc<MappedDevice>,
    record: Record,
    pub kick: Fd,
    call: Option<Fd>,
    event_index: bool,
    /// What an earlier server took and did not complete.
    replay: Vec<u16>,
    /// Taken, and to be tried again later.
    parked: Vec<u16>,
    /// With the used ring's address in it.
    dirty_log: Option<(Arc<DirtyLog>, u64)>,
    next_available: u16,
    /// The client's index when last read. Reading it each time would fight over its cache line.
    known_available: u16,
    next_used: u16,
    /// `next_used` when the client last had the chance to be notified.
    announced: u16,
}

impl Vring {
    /// `None` if the ring's memory is absent, as it may be for a moment while the map changes.
    pub fn attach(device: &Arc<MappedDevice>, config: &RingConfig) -> io::Result<Option<Self>> {
        let layout = config.layout;
        if !layout.fits(&device.config.regions) {
            return Ok(None);
        }
        let [_, available, used] = layout.parts().map(|(address, len, _)| {
            device.memory.run_at(address, len).expect("the layout fits").start.cast::<u16>()
        });
        let mut ring = Self {
            size: layout.size,
            descriptors: layout.descriptors,
            available,
            used,
            _device: device.clone(),
            record: Record::map(&config.record, layout.size)?,
            kick: config.kick.clone(),
            call: config.call.clone(),
            event_index: device.config.features & 1 << VIRTIO_RING_F_EVENT_IDX != 0,
            replay: Vec::new(),
            parked: Vec::new(),
            dirty_log: device.dirty_log.clone().zip(config.used_in_log),
            index: config.index,
            next_available: 0,
            known_available: 0,
            next_used: 0,
            announced: 0,
        };
        ring.next_used = u16::from_le(ring.used_word(1).load(Acquire));
        ring.announced = ring.next_used;
        ring.replay = ring.record.recover(ring.next_used);
        ring.next_available = ring.next_used.wrapping_add(ring.replay.len() as u16);
        ring.known_available = ring.next_available;
        // The last server may have died between a completion and its notification or its mark.
        ring.wrote_used(0, layout.parts()[2].1);
        ring.signal_client();
        Ok(Some(ring))
    }

    /// Word 0 is the flags, 1 the index, then come the entries and the event index.
    #[inline]
    fn available_word(&self, index: u16) -> &AtomicU16 {
        // SAFETY: `attach` checked that the ring is mapped and aligned, and callers stay inside it.
        unsafe { AtomicU16::from_ptr(self.available.add(index.into())) }
    }

    #[inline]
    fn used_word(&self, index: usize) -> &AtomicU16 {
        // SAFETY: `attach` checked that the ring is mapped and aligned, and callers stay inside it.
        unsafe { AtomicU16::from_ptr(self.used.add(index)) }
    }

    #[inline]
    fn wrote_used(&self, offset: usize, len: u64) {
        if let Some((log, address)) = &self.dirty_log {
            log.mark(address.saturating_add(offset as u64), len);
        }
    }

    #[inline]
    fn set_used_word(&self, index: usize, value: u16) {
        self.used_word(index).store(value.to_le(), Release);
        self.wrote_used(2 * index, 2);
    }

    pub fn park(&mut self, head: u16) {
        self.parked.push(head);
    }

    pub fn has_parked(&self) -> bool {
        !self.parked.is_empty()
    }

    pub fn replay_parked(&mut self) {
        self.replay.append(&mut self.parked);
    }

    #[inline]
    pub fn take_replay(&mut self) -> Option<u16> {
        self.replay.pop()
    }

    pub fn has_replay(&self) -> bool {
        !self.replay.is_empty()
    }

    #[inline]
    pub fn has_new(&mut self) -> bool {
        if self.known_available == self.next_available {
            self.known_available = u16::from_le(self.available_word(1).load(Acquire));
        }
        self.known_available != self.next_available
    }

    /// The head descriptor of the next request.
    #[inline]
    pub fn take_new(&mut self) -> Result<Option<u16>, Broken> {
        if !self.has_new() {
            return Ok(None);
        }
        let head = u16::from_le(
            self.available_word(2 + (self.next_available & (self.size - 1))).load(Relaxed),
        );
        let waiting = self.known_available.wrapping_sub(self.next_available);
        if waiting > self.size || head >= self.size || !self.record.taken(head) {
            return Err(Broken);
        }
        self.next_available = self.next_available.wrapping_add(1);
        Ok(Some(head))
    }

    #[inline]
    pub fn complete(&mut self, head: u16, written: u32) {
        let slot = usize::from(self.next_used & (self.size - 1));
        for (field, value) in [u32::from(head), written].into_iter().enumerate() {
            // SAFETY: the slot is inside the used ring, whose entries are 4-byte aligned.
            unsafe { AtomicU32::from_ptr(self.used.cast::<u32>().add(1 + 2 * slot + field)) }
                .store(value.to_le(), Relaxed);
        }
        self.wrote_used(4 + 8 * slot, 8);
        self.record.completing(head);
        self.next_used = self.next_used.wrapping_add(1);
        self.set_used_word(1, self.next_used);
        self.record.completed(head, self.next_used);
    }

    /// Tells the client of completions, if it has asked to be told.
    #[inline]
    pub fn notify(&mut self) {
        let completed = self.next_used.wrapping_sub(self.announced);
        if completed == 0 {
            return;
        }
        fence(SeqCst);
        let wanted = match self.event_index {
            true => {
                u16::from_le(self.available_word(2 + self.size).load(Relaxed))
                    .wrapping_sub(self.announced)
                    < completed
            }
            false => {
                u16::from_le(self.available_word(0).load(Relaxed))
                    & VRING_AVAIL_F_NO_INTERRUPT as u16
                    == 0
            }
        };
        self.announced = self.next_used;
        if wanted {
            self.signal_client();
        }
    }

    fn signal_client(&self) {
        if let Some(call) = &self.call {
            // A client that gave us a descriptor we cannot write to only misses its notifications.
            let _ = (&**call).write(&1u64.to_ne_bytes());
        }
    }

    /// Asks to be kicked for the next request. Look at the ring again afterwards.
    pub fn enable_kicks(&self) {
        match self.event_index {
            true => self.set_used_word(2 + 4 * usize::from(self.size), self.next_available),
            false => self.set_used_word(0, 0),
        }
        fence(SeqCst);
    }

    /// With an event index there is nothing to do: the client has passed it, or soon will.
    pub fn disable_kicks(&self) {
        if !self.event_index {
            self.set_used_word(0, VRING_USED_F_NO_NOTIFY as u16);
        }
    }
}
