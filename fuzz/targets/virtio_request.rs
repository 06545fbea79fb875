//! Descriptor chains in a guest's memory. A request's data must be exactly as long as it says, and
//! all of it mapped.
#![no_main]

use std::os::unix::fs::FileExt;

use ublk_crypt::frontend::vhost_user::{Action, Chain, GuestMemory, Region};
use ublk_crypt::queue::Op;
use ublk_crypt::sys::Fd;

const SIZE: usize = 4096;

thread_local! {
    /// Two regions that meet, and one at the very top of the address space.
    static GUEST: (Fd, GuestMemory) = {
        let file = Fd::new(tempfile::tempfile_in("/dev/shm").unwrap());
        file.set_len(SIZE as u64).unwrap();
        let regions = [(0, 0, 200), (200, 200, SIZE as u64 - 200), (u64::MAX - 1023, 0, 1023)].map(|(guest_address, file_offset, size)| {
            Region { file: file.clone(), file_offset, guest_address, client_address: 0, size }
        });
        (file, GuestMemory::default().remapped(&regions).unwrap())
    };
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    GUEST.with(|(file, memory)| {
        let mut contents = input.to_vec();
        contents.resize(SIZE, 0);
        file.write_all_at(&contents, 0).unwrap();
        let mut chain = Chain::default();
        let Ok((action, status)) = chain.parse(memory, 0, 16, 0) else { return };
        // SAFETY: that this is mapped is what is being tested.
        unsafe { status.write_volatile(0) };
        if let Action::Submit(request) = action
            && matches!(request.op, Op::Read | Op::Write)
        {
            assert_eq!(chain.data().iter().map(|span| span.len as u64).sum::<u64>(), request.len);
            for span in chain.data().iter().filter(|span| span.len > 0) {
                assert!(span.start as usize % SIZE + span.len <= SIZE);
                // SAFETY: as above.
                unsafe { span.start.add(span.len - 1).read_volatile() };
            }
        }
    });
});
