//! A key schedule together with the kernels that were chosen for it.

#[cfg(target_arch = "aarch64")]
use super::arm::{Instructions, kernels};
use super::schedule::Schedule;
use super::sectors::Kernel;
#[cfg(target_arch = "x86_64")]
use super::x86::{Instructions, kernels};
use crate::backend::Backend;
use crate::pass::{MIN_SECTOR, Pass};

pub(crate) struct Keys {
    schedule: Schedule,
    encrypt: Kernel,
    decrypt: Kernel,
}

impl Keys {
    /// Returns `None` if the CPU lacks `backend`, so a `Keys` proves that its kernels can run.
    pub(crate) fn new(data: &[u8], tweak: &[u8], sector: usize, backend: Backend) -> Option<Self> {
        let [encrypt, decrypt] = match data.len() {
            16 => kernels::<10>(backend),
            24 => kernels::<12>(backend),
            _ => kernels::<14>(backend),
        }?;
        // SAFETY: every back end that has kernels includes the AES instructions.
        let schedule = unsafe { Schedule::new::<Instructions>(data, tweak, sector) };
        Some(Self { schedule, encrypt, decrypt })
    }

    /// The same keys, for kernels that this CPU would not choose.
    #[cfg(all(test, target_arch = "x86_64"))]
    pub(super) fn with_kernels(self, [encrypt, decrypt]: [Kernel; 2]) -> Self {
        Self { encrypt, decrypt, ..self }
    }

    /// # Safety
    ///
    /// The pointers of `pass` must be valid.
    #[inline]
    pub(crate) unsafe fn cipher<const ENCRYPT: bool>(&self, pass: Pass) {
        let kernel = if ENCRYPT { self.encrypt } else { self.decrypt };
        // SAFETY: the caller vouches for the pointers, and the kernel gets only aligned ranges.
        unsafe {
            if (pass.offset | pass.len as u64).is_multiple_of(MIN_SECTOR as u64) {
                kernel(&self.schedule, pass.offset, pass.source, pass.target, pass.len);
            } else {
                self.cipher_ragged(kernel, pass);
            }
        }
    }

    /// Takes the ends that are not on a 512-byte boundary through a scratch buffer.
    #[cold]
    unsafe fn cipher_ragged(&self, kernel: Kernel, mut pass: Pass) {
        let to_boundary = (pass.offset.wrapping_neg() % MIN_SECTOR as u64) as usize;
        let head = pass.take(pass.len.min(to_boundary));
        let body = pass.take(pass.len - pass.len % MIN_SECTOR);
        // SAFETY: the three parts tile the caller's range. `body` and each unit are aligned.
        unsafe {
            kernel(&self.schedule, body.offset, body.source, body.target, body.len);
            for end in [head, pass] {
                end.through_scratch(MIN_SECTOR, |offset, unit| {
                    let start = unit.as_mut_ptr();
                    kernel(&self.schedule, offset, start, start, MIN_SECTOR);
                });
            }
        }
    }
}
