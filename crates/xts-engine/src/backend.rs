//! The back ends, and which of them this CPU has.

use std::fmt;

/// A set of CPU instructions to cipher with.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Backend {
    /// Four blocks per instruction: VAES and VPCLMULQDQ with AVX-512.
    Vaes512,
    /// Two blocks per instruction: VAES and VPCLMULQDQ with AVX2.
    Vaes256,
    /// One block per instruction: AES-NI and PCLMULQDQ.
    AesNi,
    /// One block per instruction: the AES and PMULL instructions of 64-bit Arm.
    Armv8,
    /// The `aes` and `xts-mode` crates, on any CPU.
    Portable,
}

impl Backend {
    /// Every back end, whether or not it runs here, fastest first.
    pub const ALL: [Self; 5] =
        [Self::Vaes512, Self::Vaes256, Self::AesNi, Self::Armv8, Self::Portable];

    /// The back ends that run here, fastest first.
    pub fn available() -> impl Iterator<Item = Self> {
        Self::ALL.into_iter().filter(|backend| backend.is_available())
    }

    /// The fastest back end that runs here.
    pub fn fastest() -> Self {
        Self::available().next().unwrap_or(Self::Portable)
    }

    /// Whether this CPU and this build have the back end.
    pub fn is_available(self) -> bool {
        #[cfg(all(feature = "x86", target_arch = "x86_64"))]
        {
            use std::is_x86_feature_detected as has;
            let aesni = has!("aes") && has!("pclmulqdq");
            let vaes = aesni && has!("avx2") && has!("vaes") && has!("vpclmulqdq");
            match self {
                Self::Vaes512 => return vaes && has!("avx512f") && has!("avx512bw"),
                Self::Vaes256 => return vaes,
                Self::AesNi => return aesni,
                _ => {}
            }
        }
        #[cfg(all(feature = "arm", target_arch = "aarch64", target_endian = "little"))]
        if self == Self::Armv8 {
            // Rust's name covers PMULL too.
            return std::arch::is_aarch64_feature_detected!("aes");
        }
        self == Self::Portable
    }

    /// The name that [`str::parse`] accepts.
    pub fn name(self) -> &'static str {
        match self {
            Self::Vaes512 => "vaes512",
            Self::Vaes256 => "vaes256",
            Self::AesNi => "aesni",
            Self::Armv8 => "armv8",
            Self::Portable => "portable",
        }
    }
}

impl fmt::Display for Backend {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}
