//! A thread for discards on a block device before Linux 6.12, whose rings cannot send them.

use std::sync::mpsc::{Receiver, Sender};

use super::job::Job;
use super::sharing::Sharing;
use crate::sys::file::discard_blocks;
use crate::volume::{Change, Volume};

pub struct BlockingDiscard {
    pub(super) job: Job,
    /// The queue that it goes back to.
    pub(super) queue: usize,
    pub(super) start: u64,
    pub(super) len: u64,
}

pub type Discarder = Sender<BlockingDiscard>;

/// Returns once every [`Discarder`] has been dropped.
pub fn serve_discards(discards: Receiver<BlockingDiscard>, volume: &Volume, sharing: &Sharing) {
    for BlockingDiscard { mut job, queue, start, len } in discards {
        job.error = discard_blocks(volume.store.file(), start, len).err();
        job.timing.back_from_store();
        if job.error.is_none() {
            volume.write_log.record(&volume.shared, start, Change::Discarded(len));
        }
        sharing.0[queue].return_job(job);
    }
}
