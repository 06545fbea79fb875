//! Borrowing memory while throughput needs it, and returning it.
//!
//! Under memory pressure an allocation can wait for the very writes that this thread serves. So a
//! kernel worker faults each loan in, while the queue goes on with the buffers that it has.

use io_uring::types::Timespec;

use super::buffers::Size;
use super::ring::{Operation, Ring};
use super::state::{LOAN, LOAN_REVIEW, Queue};

/// The store's filesystem needs memory to write. If loans took the last that is not dirty, nothing
/// could be written and nothing freed, for ever.
const LEAST_SPARE_MEMORY: u64 = 64 << 20;

static REVIEW_INTERVAL: Timespec = Timespec::new().nsec(500_000_000);

impl<R: Ring> Queue<'_, R> {
    #[cold]
    pub(super) fn borrow(&mut self, size: Size) {
        let Some(chunk) = self.buffers.request_loan(size) else { return };
        self.loans_on_the_way += 1;
        if self.ring.spare_memory().is_some_and(|spare| spare < LEAST_SPARE_MEMORY) {
            return self.loan_arrived(chunk, false);
        }
        let populate = Operation::Populate(self.buffers.memory(chunk));
        // SAFETY: dropping the queue waits for it.
        unsafe { self.ring.start(LOAN | u64::from(chunk), populate) };
    }

    #[cold]
    pub(super) fn loan_arrived(&mut self, chunk: u8, populated: bool) {
        self.loans_on_the_way -= 1;
        // SAFETY: a review unregisters the chunk before it frees it.
        let usable =
            populated && unsafe { self.ring.register(chunk, self.buffers.memory(chunk)) }.is_ok();
        self.buffers.loan_arrived(chunk, usable);
        self.plan_review();
    }

    #[cold]
    pub(super) fn review_loans(&mut self) {
        self.review_planned = false;
        if self.buffers.review_loans(|chunk| self.ring.unregister(chunk)) {
            self.plan_review();
        }
    }

    fn plan_review(&mut self) {
        if !std::mem::replace(&mut self.review_planned, true) {
            self.ring.start_timer(LOAN_REVIEW, &REVIEW_INTERVAL);
        }
    }
}
