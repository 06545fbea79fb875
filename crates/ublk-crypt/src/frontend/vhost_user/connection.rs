//! The keeper's side of a client: everything that it has negotiated, and the answer to each message.

use std::collections::BTreeMap;
use std::io;
use std::os::unix::fs::FileExt;
use std::os::unix::net::UnixStream;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use vhost::vhost_user::message::*;
use vm_memory::ByteValued;

use super::config::{DeviceConfig, RingConfig, RingLayout};
use super::device::Device;
use super::dirty_log::DirtyLogFile;
use super::inflight::{self, RecordFile};
use super::region::Region;
use super::wire::{self, Error, Message};
use crate::sys::Fd;

const MAX_REGIONS: usize = 256;
const MAX_RING_SIZE: u32 = 32768;
/// How long a client may take over the rest of a message, or over reading a reply.
const TIMEOUT: Duration = Duration::from_secs(5);
const NO_DESCRIPTOR: u64 = 1 << 8;
const RING_IS_RUNNING: Error = Error::Protocol("a running ring cannot be moved or resized");

const PROTOCOL_FEATURES: VhostUserProtocolFeatures = VhostUserProtocolFeatures::MQ
    .union(VhostUserProtocolFeatures::LOG_SHMFD)
    .union(VhostUserProtocolFeatures::REPLY_ACK)
    .union(VhostUserProtocolFeatures::BACKEND_REQ)
    .union(VhostUserProtocolFeatures::CONFIG)
    .union(VhostUserProtocolFeatures::INFLIGHT_SHMFD)
    .union(VhostUserProtocolFeatures::RESET_DEVICE)
    .union(VhostUserProtocolFeatures::CONFIGURE_MEM_SLOTS);

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
struct RingState {
    layout: RingLayout,
    base: u16,
    call: Option<Fd>,
    enabled: bool,
    used_in_log: Option<u64>,
    /// The kick, and the record of requests in flight, from when the ring is started.
    started: Option<(Fd, RecordFile)>,
}

/// Memory that the client keeps for us, so that it outlives this process too.
#[derive(Clone, Debug, Serialize, Deserialize)]
struct ClientRecords {
    first: RecordFile,
    queues: u16,
    ring_size: u16,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Connection {
    socket: Fd,
    back_channel: Option<Fd>,
    features: u64,
    regions: Vec<Region>,
    rings: BTreeMap<u16, RingState>,
    records: Option<ClientRecords>,
    dirty_log: Option<DirtyLogFile>,
    #[serde(default)]
    has_paused: bool,
    #[serde(default)]
    memory_removed: bool,
    /// The disk has grown since the client last read its size.
    #[serde(default)]
    resized: bool,
}

/// What to send once the server has caught up with a message.
#[derive(Clone)]
pub struct Answer {
    code: u32,
    kind: AnswerKind,
}

#[derive(Clone)]
enum AnswerKind {
    Nothing,
    Body(Vec<u8>, Option<Fd>),
    /// The position of a ring, which is known only once it has drained.
    StoppedRing(u16),
}

fn body(value: impl ByteValued) -> AnswerKind {
    AnswerKind::Body(value.as_slice().to_vec(), None)
}

impl Connection {
    pub fn new(socket: UnixStream) -> io::Result<Self> {
        socket.set_nonblocking(false)?;
        socket.set_read_timeout(Some(TIMEOUT))?;
        socket.set_write_timeout(Some(TIMEOUT))?;
        let socket = Fd::new(socket);
        Ok(Self {
            socket,
            back_channel: None,
            features: 0,
            regions: Vec::new(),
            rings: BTreeMap::new(),
            records: None,
            dirty_log: None,
            has_paused: false,
            memory_removed: false,
            resized: false,
        })
    }

    pub fn socket(&self) -> &Fd {
        &self.socket
    }

    fn running_rings(&self) -> impl Iterator<Item = RingConfig> {
        let always_enabled = self.features & VhostUserVirtioFeatures::PROTOCOL_FEATURES.bits() == 0;
        let enabled = self.rings.iter().filter(move |(_, ring)| ring.enabled || always_enabled);
        enabled.filter_map(|(&index, ring)| {
            let (kick, record) = ring.started.clone()?;
            let RingState { layout, used_in_log, .. } = *ring;
            Some(RingConfig { index, layout, kick, call: ring.call.clone(), record, used_in_log })
        })
    }

    fn is_running(&self) -> bool {
        self.running_rings().next().is_some()
    }

    fn is_logging(&self) -> bool {
        self.features & VhostUserVirtioFeatures::LOG_ALL.bits() != 0
    }

    /// What the server should be serving now.
    pub fn device_config(&self) -> DeviceConfig {
        let connection = Some(self.socket.clone());
        let stopped =
            DeviceConfig { connection, has_paused: self.has_paused, ..Default::default() };
        if !self.is_running() {
            return stopped;
        }
        DeviceConfig {
            features: self.features,
            regions: self.regions.clone(),
            rings: self.running_rings().collect(),
            dirty_log: self.dirty_log.clone().filter(|_| self.is_logging()),
            memory_removed: self.memory_removed,
            ..stopped
        }
    }

    /// Returns false if the client cannot be told.
    pub fn announce_resize(&mut self) -> bool {
        self.resized = true;
        let announce = |channel: &Fd| {
            let channel: UnixStream = channel.duplicate()?;
            channel.set_write_timeout(Some(TIMEOUT))?;
            wire::announce_config_change(&channel)
        };
        self.back_channel.as_ref().is_some_and(|channel| announce(channel).is_ok())
    }

    fn follow_start_and_stop(&mut self, was_running: bool, was_logging: bool) {
        let running = self.is_running();
        self.has_paused |= was_running && !running;
        // Each start, and each migration, brings a log of its own.
        if was_running && !running || was_logging && !self.is_logging() {
            self.dirty_log = None;
        }
        // QEMU ignores the news while its device is stopped.
        if running && !was_running && self.resized {
            self.announce_resize();
        }
    }

    fn set_dirty_log(&mut self, message: &Message) -> Result<AnswerKind, Error> {
        let VhostUserLog { mmap_size: size, mmap_offset: offset } = message.field()?;
        let log = DirtyLogFile { file: message.descriptor(0)?, offset, size };
        log.check()?;
        // A device that starts during a migration gets its log only after its rings have run.
        if self.is_logging() && self.is_running() && self.dirty_log.is_none() {
            log.mark_all()?;
        }
        self.dirty_log = Some(log);
        Ok(AnswerKind::Body(message.body.clone(), None))
    }

    /// Takes in one message. After an error the client must be dropped.
    pub fn receive(&mut self, device: &Device) -> Result<Answer, Error> {
        let socket = self.socket.duplicate()?;
        let message = Message::receive(&socket)?;
        let (was_running, was_logging) = (self.is_running(), self.is_logging());
        let kind = match self.apply(&message, device) {
            Ok(AnswerKind::Nothing) if message.wants_ack => body(0u64),
            Ok(kind) => kind,
            Err(error) => {
                if message.wants_ack {
                    wire::reply(&socket, message.code, 1u64.as_slice(), &[])?;
                }
                return Err(error);
            }
        };
        self.follow_start_and_stop(was_running, was_logging);
        Ok(Answer { code: message.code, kind })
    }

    pub fn answer(&mut self, answer: Answer) -> Result<(), Error> {
        let (bytes, descriptor) = match answer.kind {
            AnswerKind::Nothing => return Ok(()),
            AnswerKind::Body(bytes, descriptor) => (bytes, descriptor),
            AnswerKind::StoppedRing(index) => {
                let ring = self.rings.entry(index).or_default();
                ring.base = used_index(&self.regions, ring.layout).unwrap_or(ring.base);
                (VhostUserVringState::new(index.into(), ring.base.into()).as_slice().to_vec(), None)
            }
        };
        Ok(wire::reply(&self.socket.duplicate()?, answer.code, &bytes, descriptor.as_slice())?)
    }

    fn apply(&mut self, message: &Message, device: &Device) -> Result<AnswerKind, Error> {
        use FrontendReq::*;
        match message.request()? {
            GET_FEATURES => return Ok(body(device.features())),
            GET_PROTOCOL_FEATURES => return Ok(body(PROTOCOL_FEATURES.bits())),
            GET_QUEUE_NUM => return Ok(body(u64::from(device.queues))),
            GET_MAX_MEM_SLOTS => return Ok(body(MAX_REGIONS as u64)),
            GET_CONFIG => {
                self.resized = false;
                return read_config(message, device);
            }
            SET_LOG_BASE => return self.set_dirty_log(message),
            GET_INFLIGHT_FD => return make_records(message, device),
            SET_FEATURES => self.features = message.field::<u64>()? & device.features(),
            // Nothing in the configuration space is writable, and every offered feature is always on.
            SET_OWNER | SET_PROTOCOL_FEATURES | SET_CONFIG | SET_VRING_ERR | SET_LOG_FD => {}
            RESET_OWNER | RESET_DEVICE => self.rings.clear(),
            SET_BACKEND_REQ_FD => self.back_channel = Some(message.descriptor(0)?),
            SET_INFLIGHT_FD => {
                let VhostUserInflight { mmap_offset, num_queues, queue_size, .. } =
                    message.field()?;
                let first = RecordFile { file: message.descriptor(0)?, offset: mmap_offset };
                self.records =
                    Some(ClientRecords { first, queues: num_queues, ring_size: queue_size });
            }
            SET_MEM_TABLE => {
                self.regions.clear();
                for index in 0..message.field::<u32>()? as usize {
                    let offset =
                        size_of::<VhostUserMemory>() + index * size_of::<VhostUserMemoryRegion>();
                    self.add_region(message.field_at(offset)?, message.descriptor(index)?)?;
                }
            }
            ADD_MEM_REG => self.add_region(
                *message.field::<VhostUserSingleMemoryRegion>()?,
                message.descriptor(0)?,
            )?,
            REM_MEM_REG => {
                let removed = *message.field::<VhostUserSingleMemoryRegion>()?;
                let (start, size) = (removed.guest_phys_addr, removed.memory_size);
                self.regions.retain(|region| (region.guest_address, region.size) != (start, size));
                self.memory_removed = true;
            }
            request => return self.apply_to_ring(request, message, device),
        }
        Ok(AnswerKind::Nothing)
    }

    fn apply_to_ring(
        &mut self,
        request: FrontendReq,
        message: &Message,
        device: &Device,
    ) -> Result<AnswerKind, Error> {
        use FrontendReq::*;
        let index = match request {
            SET_VRING_KICK | SET_VRING_CALL => (message.field::<u64>()? & 0xff) as u32,
            SET_VRING_NUM | SET_VRING_ADDR | SET_VRING_BASE | GET_VRING_BASE | SET_VRING_ENABLE => {
                message.field()?
            }
            _ => return Err(Error::Unsupported(message.code)),
        };
        if index >= device.queues.into() {
            return Err(Error::Protocol("the client wants more queues than --queues allows"));
        }
        let index = index as u16;
        let ring = self.rings.entry(index).or_default();
        let number = message.field::<VhostUserVringState>()?.num;
        match request {
            SET_VRING_NUM if ring.started.is_some() => return Err(RING_IS_RUNNING),
            SET_VRING_NUM if number.is_power_of_two() && number <= MAX_RING_SIZE => {
                ring.layout.size = number as u16
            }
            SET_VRING_NUM => {
                return Err(Error::Protocol("a ring's size must be a power of two up to 32768"));
            }
            SET_VRING_ADDR => {
                let VhostUserVringAddr { descriptor, available, used, flags, log, .. } =
                    message.field()?;
                let translate = |address| {
                    let found = self.regions.iter().find_map(|region| region.to_guest(address));
                    found.ok_or(Error::Protocol("a ring lies outside the memory that the client has shared; give the VM shared memory, \
                         with share=on in QEMU or <access mode='shared'/> in libvirt"))
                };
                let (descriptors, available, used) =
                    (translate(descriptor)?, translate(available)?, translate(used)?);
                let layout = RingLayout { size: ring.layout.size, descriptors, available, used };
                // A migration sends the same addresses again, to turn logging on.
                if ring.started.is_some() && layout != ring.layout {
                    return Err(RING_IS_RUNNING);
                }
                let is_logged = flags & VhostUserVringAddrFlags::VHOST_VRING_F_LOG.bits() != 0;
                (ring.layout, ring.used_in_log) = (layout, is_logged.then_some(log));
            }
            SET_VRING_BASE => ring.base = number as u16,
            SET_VRING_ENABLE => ring.enabled = number != 0,
            SET_VRING_CALL if message.field::<u64>()? & NO_DESCRIPTOR != 0 => ring.call = None,
            SET_VRING_CALL => ring.call = Some(message.eventfd()?),
            SET_VRING_KICK => {
                if !ring.layout.fits(&self.regions) {
                    return Err(Error::Protocol(
                        "a ring is misaligned or lies outside the client's memory",
                    ));
                }
                let record = match (ring.started.take(), &self.records) {
                    (Some((_, record)), _) => record,
                    (None, Some(kept))
                        if index < kept.queues && ring.layout.size <= kept.ring_size =>
                    {
                        kept.first.nth(index, kept.ring_size)
                    }
                    (None, _) => RecordFile::create(1, ring.layout.size)?,
                };
                ring.started = Some((message.eventfd()?, record));
            }
            _ if ring.started.take().is_some() => return Ok(AnswerKind::StoppedRing(index)),
            _ => return Ok(body(VhostUserVringState::new(index.into(), ring.base.into()))),
        }
        Ok(AnswerKind::Nothing)
    }

    fn add_region(&mut self, raw: VhostUserMemoryRegion, file: Fd) -> Result<(), Error> {
        let region = Region {
            file,
            file_offset: raw.mmap_offset,
            guest_address: raw.guest_phys_addr,
            client_address: raw.user_addr,
            size: raw.memory_size,
        };
        region.check()?;
        if self.regions.len() == MAX_REGIONS
            || self.regions.iter().any(|other| other.overlaps(&region))
        {
            return Err(Error::Protocol("memory regions overlap, or there are more than 256"));
        }
        self.regions.push(region);
        self.memory_removed = false;
        Ok(())
    }
}

/// A drained ring has used all that it took, so this is also its place in the available ring.
fn used_index(regions: &[Region], layout: RingLayout) -> Option<u16> {
    let region = regions.iter().find(|region| region.holds(layout.used, 4))?;
    let mut index = [0; 2];
    region
        .file
        .read_exact_at(&mut index, region.file_offset + (layout.used - region.guest_address) + 2)
        .ok()?;
    Some(u16::from_le_bytes(index))
}

/// Clients that know a longer configuration space get zeros for the rest.
fn read_config(message: &Message, device: &Device) -> Result<AnswerKind, Error> {
    let offset = message.field::<VhostUserConfig>()?.offset as usize;
    let mut reply = message.body.clone();
    let mut space = device.config_space().into_iter().skip(offset);
    reply[size_of::<VhostUserConfig>()..].fill_with(|| space.next().unwrap_or(0));
    Ok(AnswerKind::Body(reply, None))
}

fn make_records(message: &Message, device: &Device) -> Result<AnswerKind, Error> {
    let VhostUserInflight { num_queues, queue_size, .. } = message.field()?;
    if num_queues > device.queues || u32::from(queue_size) > MAX_RING_SIZE {
        return Err(Error::Protocol("the client wants too many or too large queues"));
    }
    let size = u64::from(num_queues) * inflight::record_size(queue_size);
    let mut reply = message.body.clone();
    reply[..16].copy_from_slice([size, 0].map(u64::to_ne_bytes).as_flattened());
    Ok(AnswerKind::Body(reply, Some(RecordFile::create(num_queues, queue_size)?.file)))
}
