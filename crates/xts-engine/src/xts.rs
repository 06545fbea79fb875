//! The public cipher, which checks its arguments and passes them to a back end.

use std::fmt;
use std::mem::MaybeUninit;

use crate::backend::Backend;
use crate::error::Error;
use crate::pass::{BLOCK_SIZE, MAX_SECTOR, MIN_SECTOR, Pass};
use crate::{portable, vector};

/// The cipher of one volume. Offsets count bytes from the start of the volume's data.
///
/// # Panics
///
/// Every ciphering method panics if the offset or length is not a multiple of [`BLOCK_SIZE`], or
/// if their sum overflows a `u64`.
pub struct Xts(
    /// Always initialised. The wrapper lets all of it be wiped, including padding, which a move
    /// fills with whatever was on the stack.
    MaybeUninit<State>,
);

struct State {
    keys: Keys,
    backend: Backend,
    sector_size: usize,
}

#[allow(clippy::large_enum_variant, reason = "a box would escape locked memory")]
enum Keys {
    Portable(portable::Keys),
    Vector(vector::Keys),
}

impl Xts {
    /// Uses the fastest back end that this CPU has. `key` is the data key, then the tweak key.
    pub fn new(key: &[u8], sector_size: usize) -> Result<Self, Error> {
        Self::with_backend(key, sector_size, Backend::fastest())
    }

    /// Uses the given back end. All of them produce the same bytes.
    pub fn with_backend(key: &[u8], sector_size: usize, backend: Backend) -> Result<Self, Error> {
        if ![32, 48, 64].contains(&key.len()) {
            return Err(Error::KeyLength(key.len()));
        }
        if !sector_size.is_power_of_two() || !(MIN_SECTOR..=MAX_SECTOR).contains(&sector_size) {
            return Err(Error::SectorSize(sector_size));
        }
        let (data_key, tweak_key) = key.split_at(key.len() / 2);
        let keys = match backend {
            Backend::Portable => Some(Keys::Portable(portable::Keys::new(data_key, tweak_key))),
            _ => vector::Keys::new(data_key, tweak_key, sector_size, backend).map(Keys::Vector),
        };
        let keys = keys.ok_or(Error::Unavailable(backend))?;
        Ok(Self(MaybeUninit::new(State { keys, backend, sector_size })))
    }

    #[inline]
    fn state(&self) -> &State {
        // SAFETY: it is initialised from construction until drop.
        unsafe { self.0.assume_init_ref() }
    }

    /// The back end in use.
    pub fn backend(&self) -> Backend {
        self.state().backend
    }

    /// The sector size in bytes.
    pub fn sector_size(&self) -> usize {
        self.state().sector_size
    }

    /// Encrypts `data` in place.
    #[inline]
    pub fn encrypt(&self, offset: u64, data: &mut [u8]) {
        let start = data.as_mut_ptr();
        // SAFETY: both pointers are the same live slice.
        unsafe { self.encrypt_raw(offset, start, start, data.len()) }
    }

    /// Decrypts `data` in place.
    #[inline]
    pub fn decrypt(&self, offset: u64, data: &mut [u8]) {
        let start = data.as_mut_ptr();
        // SAFETY: both pointers are the same live slice.
        unsafe { self.decrypt_raw(offset, start, start, data.len()) }
    }

    /// Encrypts `source` into `target`. Also panics if their lengths differ.
    #[inline]
    pub fn encrypt_to(&self, offset: u64, source: &[u8], target: &mut [u8]) {
        assert_eq!(source.len(), target.len(), "source and target lengths differ");
        // SAFETY: the borrows prove that the slices are live and apart.
        unsafe { self.encrypt_raw(offset, source.as_ptr(), target.as_mut_ptr(), source.len()) }
    }

    /// Decrypts `source` into `target`. Also panics if their lengths differ.
    #[inline]
    pub fn decrypt_to(&self, offset: u64, source: &[u8], target: &mut [u8]) {
        assert_eq!(source.len(), target.len(), "source and target lengths differ");
        // SAFETY: the borrows prove that the slices are live and apart.
        unsafe { self.decrypt_raw(offset, source.as_ptr(), target.as_mut_ptr(), source.len()) }
    }

    /// Encrypts memory that another process may be watching or changing, such as a guest's. Each
    /// block is loaded once, and only its final value is stored.
    ///
    /// # Safety
    ///
    /// `source` must be readable and `target` writable for `len` bytes. They must be equal or not
    /// overlap. They need no alignment.
    #[inline]
    pub unsafe fn encrypt_raw(&self, offset: u64, source: *const u8, target: *mut u8, len: usize) {
        // SAFETY: the caller's promise is the same.
        unsafe { self.cipher::<true>(Pass { offset, source, target, len }) }
    }

    /// The inverse of [`encrypt_raw`](Self::encrypt_raw).
    ///
    /// # Safety
    ///
    /// As for [`encrypt_raw`](Self::encrypt_raw).
    #[inline]
    pub unsafe fn decrypt_raw(&self, offset: u64, source: *const u8, target: *mut u8, len: usize) {
        // SAFETY: the caller's promise is the same.
        unsafe { self.cipher::<false>(Pass { offset, source, target, len }) }
    }

    #[inline]
    unsafe fn cipher<const ENCRYPT: bool>(&self, pass: Pass) {
        let len = pass.len as u64;
        assert!(
            (pass.offset | len).is_multiple_of(BLOCK_SIZE as u64)
                && pass.offset.checked_add(len).is_some(),
            "the range is not whole 16-byte blocks below 2^64"
        );
        // SAFETY: the caller vouches for the pointers, and the range was just checked.
        unsafe {
            match &self.state().keys {
                Keys::Portable(keys) => keys.cipher(ENCRYPT, self.state().sector_size, pass),
                Keys::Vector(keys) => keys.cipher::<ENCRYPT>(pass),
            }
        }
    }
}

impl Drop for Xts {
    fn drop(&mut self) {
        // SAFETY: it is initialised, and is not used again. Zeros are a valid `MaybeUninit`.
        unsafe {
            self.0.assume_init_drop();
            zeroize::zeroize_flat_type(&raw mut self.0);
        }
    }
}

impl fmt::Debug for Xts {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Xts")
            .field("backend", &self.state().backend)
            .field("sector_size", &self.state().sector_size)
            .finish_non_exhaustive()
    }
}
