//! The virtio-blk device that a client sees: its features and configuration space.

use std::mem::offset_of;

use vhost::vhost_user::message::VhostUserVirtioFeatures;
use virtio_bindings::virtio_blk::*;
use virtio_bindings::virtio_config::VIRTIO_F_VERSION_1;
use virtio_bindings::virtio_ring::{VIRTIO_RING_F_EVENT_IDX, VIRTIO_RING_F_INDIRECT_DESC};

use crate::frontend::properties::Properties;
use crate::frontend::tuning::Tuning;
use crate::queue::SECTOR;

/// The protocol numbers queues with one byte.
const MAX_QUEUES: u16 = 256;
/// With its header and status, a request this long fits QEMU's default ring of 128.
const MAX_SEGMENTS: u32 = 126;
const MAX_DISCARD_SECTORS: u32 = 1 << 21;
/// Zeros are encrypted and written like any data, so one request must not take for ever.
pub(super) const MAX_ZEROES_SECTORS: u32 = 1 << 16;

#[derive(Clone, Copy, Debug)]
pub struct Device {
    pub properties: Properties,
    pub queues: u16,
}

pub(super) fn most_queues(tuning: &Tuning) -> u16 {
    tuning.queues.unwrap_or(MAX_QUEUES)
}

impl Device {
    pub(super) fn features(&self) -> u64 {
        let policy = self.properties.policy;
        let bits = [
            (VIRTIO_F_VERSION_1, true),
            (VIRTIO_RING_F_EVENT_IDX, true),
            (VIRTIO_RING_F_INDIRECT_DESC, true),
            (VIRTIO_BLK_F_SEG_MAX, true),
            (VIRTIO_BLK_F_BLK_SIZE, true),
            (VIRTIO_BLK_F_TOPOLOGY, true),
            (VIRTIO_BLK_F_FLUSH, true),
            (VIRTIO_BLK_F_MQ, true),
            (VIRTIO_BLK_F_RO, policy.read_only),
            (VIRTIO_BLK_F_WRITE_ZEROES, !policy.read_only),
            (VIRTIO_BLK_F_DISCARD, !policy.read_only && policy.allow_discards),
        ];
        let offered = bits.iter().map(|&(bit, offered)| u64::from(offered) << bit);
        let transport =
            VhostUserVirtioFeatures::PROTOCOL_FEATURES | VhostUserVirtioFeatures::LOG_ALL;
        offered.sum::<u64>() | transport.bits()
    }

    pub(super) fn config_space(&self) -> Vec<u8> {
        let Properties {
            size,
            logical_block_size: logical,
            physical_block_size: physical,
            hints,
            ..
        } = self.properties;
        let mut space = vec![0; size_of::<virtio_blk_config>()];
        macro_rules! set {
            ($($field:ident = $value:expr;)*) => {$(
                let bytes = $value.to_le_bytes();
                space[offset_of!(virtio_blk_config, $field)..][..bytes.len()].copy_from_slice(&bytes);
            )*};
        }
        set! {
            capacity = size / SECTOR;
            seg_max = MAX_SEGMENTS;
            blk_size = logical;
            physical_block_exp = (physical / logical).ilog2() as u8;
            min_io_size = u16::try_from(hints.minimum_io.max(physical) / logical).unwrap_or(0);
            opt_io_size = hints.optimal_io / logical;
            wce = 1u8;
            num_queues = self.queues;
            max_discard_sectors = MAX_DISCARD_SECTORS;
            max_discard_seg = 1u32;
            discard_sector_alignment = physical / SECTOR as u32;
            max_write_zeroes_sectors = MAX_ZEROES_SECTORS;
            max_write_zeroes_seg = 1u32;
        }
        space
    }
}
