//! A request in flight.

use nix::errno::Errno;

use super::backlog::LONG;
use super::plaintext::{HeldPlaintext, Position};
use super::request::{DataOffset, Op, Request, Tag};
use super::timing::Timing;

#[derive(Default)]
pub(super) struct Job {
    pub request: Request,
    pub plaintext: HeldPlaintext,
    /// Where the next piece starts, and how much has not been cut into pieces yet.
    pub next: DataOffset,
    pub next_in_plaintext: Position,
    pub uncut: u64,
    pub pieces_in_flight: u16,
    pub error: Option<Errno>,
    pub timing: Timing,
    /// The queue that took the request, and its tag there, while another queue has it.
    pub origin: Option<(usize, Tag)>,
    pub busy: bool,
}

// SAFETY: whoever submits a request keeps its plaintext valid until it finishes, on whichever thread.
unsafe impl Send for Job {}

impl Job {
    /// Moves the request out, for another thread to serve. Its tag in `queue` stays busy.
    pub fn take_for_another(&mut self, queue: usize, tag: Tag) -> Self {
        let absent = Self { busy: true, ..Self::default() };
        Self { origin: Some((queue, tag)), ..std::mem::replace(self, absent) }
    }

    /// Whether ciphering it takes longer than a system call.
    #[inline(always)]
    pub fn is_long(&self) -> bool {
        self.request.len >= LONG && !matches!(self.request.op, Op::Flush | Op::Discard)
    }
}
