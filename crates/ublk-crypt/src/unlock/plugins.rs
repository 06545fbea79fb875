//! cryptsetup's token plugins, such as systemd's for TPM2, FIDO2 and PKCS#11.
//!
//! A plugin needs a `crypt_device`, so libcryptsetup is loaded to make one. It is given a sealed
//! copy of the header, so neither it nor a plugin can write to the real one.

use std::ffi::{CString, c_char, c_int, c_void};
use std::fs::File;
use std::io::{self, Read};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::path::Path;
use std::ptr::{null, null_mut};

use libloading::Library;
use nix::errno::Errno;
use nix::fcntl::{FcntlArg, SealFlag, fcntl};
use nix::sys::memfd::{MFdFlags, memfd_create};
use nix::unistd::{dup2_stderr, dup2_stdout};

use crate::error::IoContext;
use crate::luks::{Header, Token};
use crate::secret::{Secret, on_locked_stack};

const LIBRARY: &str = "libcryptsetup.so.12";
/// Two copies of the metadata, and the keyslots, at cryptsetup's limits.
const LARGEST_HEADER: u64 = 136 << 20;
const LARGEST_KEY: usize = 64;
const ANY_KEYSLOT: c_int = -1;

pub const TPM2: &str = "systemd-tpm2";

/// Where the TPM2 plugin looks, if not in its usual places.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Tpm2Paths {
    pub device: Option<CString>,
    pub signature: Option<CString>,
    pub pcrlock: Option<CString>,
}

/// `systemd_tpm2_plugin_params`. It has only ever grown at the end, with null for a default.
#[repr(C)]
struct Tpm2Parameters {
    pcr_mask: u32,
    paths: [*const c_char; 3],
    later_fields: [usize; 16],
}

/// `struct crypt_device *` or `struct crypt_keyslot_context *`.
type Handle = *mut c_void;

struct Functions {
    metadata_locking: unsafe extern "C" fn(Handle, c_int) -> c_int,
    init: unsafe extern "C" fn(*mut Handle, *const c_char) -> c_int,
    load: unsafe extern "C" fn(Handle, *const c_char, *mut c_void) -> c_int,
    free: unsafe extern "C" fn(Handle),
    context_by_token: unsafe extern "C" fn(
        Handle,
        c_int,
        *const c_char,
        *const u8,
        usize,
        *mut c_void,
        *mut Handle,
    ) -> c_int,
    token_status: unsafe extern "C" fn(Handle, c_int, *mut *const c_char) -> c_int,
    context_free: unsafe extern "C" fn(Handle),
    volume_key_get: unsafe extern "C" fn(Handle, c_int, *mut u8, *mut usize, Handle) -> c_int,
}

impl Functions {
    fn load() -> Result<Self, libloading::Error> {
        // SAFETY: the library's initialisers ask nothing of us, and the types are those of
        // libcryptsetup.h. It is never unloaded, so the functions stay valid.
        unsafe {
            let library = Box::leak(Box::new(Library::new(LIBRARY)?));
            Ok(Self {
                metadata_locking: *library.get(b"crypt_metadata_locking")?,
                init: *library.get(b"crypt_init")?,
                load: *library.get(b"crypt_load")?,
                free: *library.get(b"crypt_free")?,
                context_by_token: *library.get(b"crypt_keyslot_context_init_by_token")?,
                token_status: *library.get(b"crypt_token_status")?,
                context_free: *library.get(b"crypt_keyslot_context_free")?,
                volume_key_get: *library.get(b"crypt_volume_key_get_by_keyslot_context")?,
            })
        }
    }
}

pub(super) struct Plugins {
    functions: Functions,
    device: Handle,
    /// libcryptsetup opens it again, by its path, for each keyslot.
    _header_copy: File,
}

impl Plugins {
    /// `path` is where `header` was read from.
    pub fn load(header: &Header, path: &Path) -> io::Result<Self> {
        let functions = Functions::load().map_err(|error| {
            io::Error::other(format!("token plugins need libcryptsetup 2.6 or later: {error}"))
        })?;
        let copy = sealed_copy(path, header.end.min(LARGEST_HEADER)).doing(path.display())?;
        let copy_path = CString::new(format!("/proc/self/fd/{}", copy.as_raw_fd()))?;
        let mut device = null_mut();
        // SAFETY: the strings end in NUL and outlive the calls, and `device` is used only once it
        // has been made.
        let status = with_output_to(io::stderr(), || unsafe {
            // With locking on, loading would try to repair a damaged copy of the metadata.
            (functions.metadata_locking)(null_mut(), 0);
            match (functions.init)(&raw mut device, copy_path.as_ptr()) {
                0 => (functions.load)(device, c"LUKS2".as_ptr(), null_mut()),
                error => error,
            }
        })?;
        let plugins = Self { functions, device, _header_copy: copy };
        checked(status).doing("libcryptsetup cannot read the header")?;
        Ok(plugins)
    }

    pub fn is_installed_for(&self, token: &Token) -> bool {
        const EXTERNAL: c_int = 4;
        // SAFETY: the device is loaded, and null asks for no name.
        unsafe {
            (self.functions.token_status)(self.device, token.id as c_int, null_mut()) == EXTERNAL
        }
    }

    /// What libcryptsetup takes for the volume key. It has not passed our own digest yet.
    pub fn volume_key(
        &self,
        token: &Token,
        keyslot: Option<u32>,
        pin: Option<&[u8]>,
        tpm2: &Tpm2Paths,
    ) -> io::Result<Result<Secret, Errno>> {
        let paths = [&tpm2.device, &tpm2.signature, &tpm2.pcrlock];
        let mut parameters = Tpm2Parameters {
            pcr_mask: u32::MAX,
            paths: paths.map(|path| path.as_ref().map_or(null(), |path| path.as_ptr())),
            later_fields: [0; 16],
        };
        let parameters = match token.kind == TPM2 && *tpm2 != Tpm2Paths::default() {
            true => (&raw mut parameters).cast(),
            false => null_mut(),
        };
        // Naming the type keeps the parameters from any other plugin.
        let kind = CString::new(token.kind.as_str())?;
        let (pin, pin_len) = pin.map_or((null(), 0), |pin| (pin.as_ptr(), pin.len()));
        let keyslot = keyslot.map_or(ANY_KEYSLOT, |id| id as c_int);
        let (mut key, mut len) = (Secret::zeroed(LARGEST_KEY)?, LARGEST_KEY);
        let Functions { context_by_token, context_free, volume_key_get, .. } = self.functions;
        // SAFETY: the device is loaded. The type, PIN and parameters outlive the context, which is
        // freed once, and `len` is the size of `key`.
        let unlock = || unsafe {
            let (id, kind, mut context) = (token.id as c_int, kind.as_ptr(), null_mut());
            let made =
                context_by_token(self.device, id, kind, pin, pin_len, parameters, &raw mut context);
            checked(made)?;
            let status =
                volume_key_get(self.device, keyslot, key.as_mut_ptr(), &raw mut len, context);
            context_free(context);
            checked(status)
        };
        // The TPM's libraries print several lines at each failure, whose cause we name ourselves. Other
        // plugins may have to ask for a touch.
        let output: OwnedFd = match token.kind == TPM2 {
            true => File::options().write(true).open("/dev/null")?.into(),
            false => io::stderr().as_fd().try_clone_to_owned()?,
        };
        let outcome = with_output_to(output, || on_locked_stack(unlock))??;
        key.truncate(len);
        Ok(outcome.map(|()| key))
    }
}

impl Drop for Plugins {
    fn drop(&mut self) {
        // SAFETY: the device is ours alone, or null, which is allowed.
        unsafe { (self.functions.free)(self.device) };
    }
}

fn checked(status: c_int) -> Result<(), Errno> {
    if status < 0 { Err(Errno::from_raw(-status)) } else { Ok(()) }
}

fn sealed_copy(path: &Path, len: u64) -> io::Result<File> {
    let flags = MFdFlags::MFD_CLOEXEC | MFdFlags::MFD_ALLOW_SEALING;
    let mut copy = File::from(memfd_create(c"luks-header", flags)?);
    io::copy(&mut File::open(path)?.take(len), &mut copy)?;
    copy.set_len(len)?;
    let seals = SealFlag::F_SEAL_WRITE | SealFlag::F_SEAL_GROW | SealFlag::F_SEAL_SHRINK;
    fcntl(&copy, FcntlArg::F_ADD_SEALS(seals))?;
    Ok(copy)
}

/// Sends all that C code prints to `output`. Standard output may carry exported data.
fn with_output_to<T>(output: impl AsFd, work: impl FnOnce() -> T) -> io::Result<T> {
    let stdout = io::stdout().as_fd().try_clone_to_owned()?;
    let stderr = io::stderr().as_fd().try_clone_to_owned()?;
    dup2_stdout(&output).and_then(|()| dup2_stderr(&output))?;
    let result = work();
    // SAFETY: null stands for all streams.
    unsafe { libc::fflush(null_mut()) };
    dup2_stdout(stdout).and_then(|()| dup2_stderr(stderr))?;
    Ok(result)
}
