use std::{fmt, str::FromStr};

use crate::Error;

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
    /// The `aes` and `xts-mode` crates, on any CPU.
    Portable,
}

impl Backend {
    const FASTEST_FIRST: [Self; 4] = [Self::Vaes512, Self::Vaes256, Self::AesNi, Self::Portable];

    /// The back ends that run here, fastest first.
    pub fn available() -> impl Iterator<Item = Self> {
        Self::FASTEST_FIRST.into_iter().filter(|backend| backend.is_available())
    }

    /// The fastest back end that runs here.
    pub fn fastest() -> Self {
        Self::available().next().unwrap_or(Self::Portable)
    }

    /// Whether this CPU and this build have the back end.
    pub fn is_available(self) -> bool {
        #[cfg(all(feature = "x86", target_arch = "x86_64"))]
        if crate::vector::cpu_has(self) {
            return true;
        }
        self == Self::Portable
    }

    /// The name that [`FromStr`] accepts.
    pub fn name(self) -> &'static str {
        match self {
            Self::Vaes512 => "vaes512",
            Self::Vaes256 => "vaes256",
            Self::AesNi => "aesni",
            Self::Portable => "portable",
        }
    }
}

impl fmt::Display for Backend {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl FromStr for Backend {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self, Error> {
        let known = Self::FASTEST_FIRST.into_iter().find(|backend| backend.name() == name);
        known.ok_or_else(|| Error::UnknownBackend(name.to_owned()))
    }
}
