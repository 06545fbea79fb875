//! What the TPM2 plugin does not say: whether the TPM has locked itself after wrong PINs.

use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, Read, Write};
use std::os::unix::ffi::OsStrExt;

use super::plugins::Tpm2Paths;

/// TPM2_GetCapability, for the one property TPM_PT_PERMANENT.
const COMMAND: &[u8; 22] = b"\x80\x01\0\0\0\x16\0\0\x01\x7a\0\0\0\x06\0\0\x02\0\0\0\0\x01";
const IN_LOCKOUT: u32 = 1 << 9;

/// False also if the TPM cannot be asked.
pub(super) fn is_locked_out(paths: &Tpm2Paths) -> bool {
    let named = paths.device.as_ref().map(|path| OsStr::from_bytes(path.as_bytes()));
    let ask = || {
        let mut tpm =
            File::options().read(true).write(true).open(named.unwrap_or("/dev/tpmrm0".as_ref()))?;
        tpm.write_all(COMMAND)?;
        // A header, and a list with one property and its value. An error is shorter.
        let mut response = [0; 27];
        tpm.read_exact(&mut response)?;
        io::Result::Ok(u32::from_be_bytes(*response.last_chunk().expect("it is long enough")))
    };
    ask().is_ok_and(|attributes| attributes & IN_LOCKOUT != 0)
}
