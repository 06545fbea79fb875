//! Each library behind one interface, at its best: the key schedule is kept between sectors.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::ptr::{null, null_mut};
use std::sync::LazyLock;

use aes::cipher::{BlockCipherDecrypt, BlockCipherEncrypt, BlockSizeUser, KeyInit, consts::U16};
use anyhow::{Result, ensure};
use libloading::Library;
use xts_engine::{Backend, Xts};
use xts_mode::{Xts128, get_tweak_default};

pub const OURS: &str = "xts-engine";

pub trait Cipher {
    /// # Safety
    ///
    /// The pointers must be valid for `len` bytes, and equal or apart.
    unsafe fn run(&mut self, offset: u64, source: *const u8, target: *mut u8, len: usize);
}

pub fn all(
    key: &[u8],
    sector: usize,
    encrypt: bool,
) -> Result<Vec<(&'static str, Box<dyn Cipher>)>> {
    let mut sides: Vec<(_, Box<dyn Cipher>)> =
        vec![(OURS, Box::new((Xts::new(key, sector)?, encrypt)))];
    // aws-lc has no AES-128-XTS.
    if key.len() == 64 {
        sides.push(("aws-lc", Box::new(Evp::new(aws_lc(), key, sector, encrypt)?)));
    }
    if let Some(functions) = openssl(key.len()) {
        sides.push(("OpenSSL", Box::new(Evp::new(functions, key, sector, encrypt)?)));
    }
    let xts_mode =
        if key.len() == 64 { XtsMode::<aes::Aes256>::boxed } else { XtsMode::<aes::Aes128>::boxed };
    sides.push(("xts-mode", xts_mode(key, sector, encrypt)?));
    for backend in
        [Backend::Vaes256, Backend::AesNi].into_iter().filter(|backend| backend.is_available())
    {
        sides.push((backend.name(), Box::new((Xts::with_backend(key, sector, backend)?, encrypt))));
    }
    Ok(sides)
}

impl Cipher for (Xts, bool) {
    unsafe fn run(&mut self, offset: u64, source: *const u8, target: *mut u8, len: usize) {
        // SAFETY: the caller's promise is the same.
        unsafe {
            match self {
                (xts, true) => xts.encrypt_raw(offset, source, target, len),
                (xts, false) => xts.decrypt_raw(offset, source, target, len),
            }
        }
    }
}

struct XtsMode<C> {
    xts: Xts128<C>,
    sector: usize,
    encrypt: bool,
}

impl<
    C: KeyInit + BlockCipherEncrypt + BlockCipherDecrypt + BlockSizeUser<BlockSize = U16> + 'static,
> XtsMode<C>
{
    fn boxed(key: &[u8], sector: usize, encrypt: bool) -> Result<Box<dyn Cipher>> {
        let (data, tweak) = key.split_at(key.len() / 2);
        Ok(Box::new(Self {
            xts: Xts128::new(C::new_from_slice(data)?, C::new_from_slice(tweak)?),
            sector,
            encrypt,
        }))
    }
}

impl<C: BlockCipherEncrypt + BlockCipherDecrypt + BlockSizeUser<BlockSize = U16>> Cipher
    for XtsMode<C>
{
    unsafe fn run(&mut self, offset: u64, source: *const u8, target: *mut u8, len: usize) {
        // SAFETY: the caller vouches for both ranges. This library works only in place.
        let data = unsafe {
            if source != target {
                target.copy_from_nonoverlapping(source, len);
            }
            std::slice::from_raw_parts_mut(target, len)
        };
        let tweak = |index| {
            get_tweak_default(u128::from(offset / 512) + index * (self.sector / 512) as u128)
        };
        match self.encrypt {
            true => self.xts.encrypt_area(data, self.sector, 0, tweak),
            false => self.xts.decrypt_area(data, self.sector, 0, tweak),
        }
    }
}

type Context = *mut c_void;
type Init =
    unsafe extern "C" fn(Context, *const c_void, *mut c_void, *const u8, *const u8, c_int) -> c_int;
type Update = unsafe extern "C" fn(Context, *mut u8, *mut c_int, *const u8, c_int) -> c_int;

/// The EVP interface, which aws-lc and OpenSSL share.
struct Functions {
    context: Context,
    algorithm: *const c_void,
    init: Init,
    update: Update,
    free: unsafe extern "C" fn(Context),
}

fn aws_lc() -> Functions {
    use aws_lc_sys::*;
    use std::mem::transmute;
    // SAFETY: these signatures differ from ours only in the names of pointer types.
    unsafe {
        Functions {
            context: EVP_CIPHER_CTX_new().cast(),
            algorithm: EVP_aes_256_xts().cast(),
            init: transmute::<*const (), Init>(EVP_CipherInit_ex as *const ()),
            update: transmute::<*const (), Update>(EVP_CipherUpdate as *const ()),
            free: transmute::<*const (), unsafe extern "C" fn(Context)>(
                EVP_CIPHER_CTX_free as *const (),
            ),
        }
    }
}

// SAFETY: loading libcrypto runs only its own initialisers.
static OPENSSL: LazyLock<Option<Library>> =
    LazyLock::new(|| unsafe { Library::new("libcrypto.so.3") }.ok());

fn openssl(key_len: usize) -> Option<Functions> {
    let library = OPENSSL.as_ref()?;
    let algorithm: &[u8] = if key_len == 64 { b"EVP_aes_256_xts" } else { b"EVP_aes_128_xts" };
    // SAFETY: these are the signatures in OpenSSL's evp.h.
    unsafe {
        Some(Functions {
            context: library
                .get::<unsafe extern "C" fn() -> Context>(b"EVP_CIPHER_CTX_new")
                .ok()?(),
            algorithm: library.get::<unsafe extern "C" fn() -> *const c_void>(algorithm).ok()?(),
            init: *library.get(b"EVP_CipherInit_ex").ok()?,
            update: *library.get(b"EVP_CipherUpdate").ok()?,
            free: *library.get(b"EVP_CIPHER_CTX_free").ok()?,
        })
    }
}

pub fn openssl_version() -> Option<String> {
    // SAFETY: this is the signature in OpenSSL's crypto.h, and the string is static.
    unsafe {
        let version = OPENSSL
            .as_ref()?
            .get::<unsafe extern "C" fn(c_int) -> *const c_char>(b"OpenSSL_version")
            .ok()?;
        Some(CStr::from_ptr(version(0)).to_string_lossy().into_owned())
    }
}

/// Later versions have VAES code, and are no measure for the AES-NI back end.
pub fn openssl_uses_aesni() -> bool {
    openssl_version().is_some_and(|version| version.starts_with("OpenSSL 3.0"))
}

struct Evp {
    functions: Functions,
    sector: usize,
}

impl Evp {
    fn new(functions: Functions, key: &[u8], sector: usize, encrypt: bool) -> Result<Self> {
        let Functions { context, algorithm, init, .. } = functions;
        // SAFETY: the key has the algorithm's length.
        let status =
            unsafe { init(context, algorithm, null_mut(), key.as_ptr(), null(), encrypt.into()) };
        ensure!(status == 1, "a peer refused the key");
        Ok(Self { functions, sector })
    }
}

impl Cipher for Evp {
    unsafe fn run(&mut self, offset: u64, source: *const u8, target: *mut u8, len: usize) {
        let Functions { context, init, update, .. } = self.functions;
        for at in (0..len).step_by(self.sector) {
            let mut iv = [0u8; 16];
            // SAFETY: the IV has 16 bytes, and the caller vouches for the data.
            unsafe {
                store_iv(&mut iv, (offset + at as u64) / 512);
                init(context, null(), null_mut(), null(), iv.as_ptr(), -1);
                update(context, target.add(at), &mut 0, source.add(at), self.sector as c_int);
            }
        }
    }
}

/// With one store: a peer that loads all 16 bytes would stall on two halves.
fn store_iv(iv: &mut [u8; 16], sector: u64) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: SSE2 is always present, and the array has 16 bytes.
    unsafe {
        use std::arch::x86_64::{__m128i, _mm_cvtsi64_si128, _mm_storeu_si128};
        _mm_storeu_si128(
            iv.as_mut_ptr().cast::<__m128i>(),
            std::hint::black_box(_mm_cvtsi64_si128(sector as i64)),
        );
    }
    #[cfg(not(target_arch = "x86_64"))]
    iv.copy_from_slice(&u128::from(sector).to_le_bytes());
}

impl Drop for Evp {
    fn drop(&mut self) {
        // SAFETY: the context is ours, and is freed once.
        unsafe { (self.functions.free)(self.functions.context) };
    }
}
