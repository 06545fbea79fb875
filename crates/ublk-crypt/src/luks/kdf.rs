//! Key derivation, within limits that keep a forged header from using up time or memory.

use std::{fmt, io, slice, thread};

use argon2::{Algorithm, Argon2, Block, Params, Version};

use super::error::Error;
use super::hash::Hash;
use crate::secret::{Secret, THREAD_STACK, on_locked_stack};
use crate::sys::memory::MemoryGauge;

const MAX_ITERATIONS: u32 = 1 << 29;
const MAX_MEMORY_KIB: u32 = 16 << 20;
/// Memory times passes: 1 TiB.
const MAX_WORK_KIB: u64 = 1 << 30;
const MAX_LANES: u32 = 64;

#[derive(Clone, Debug)]
pub enum Kdf {
    Pbkdf2 { hash: Hash, iterations: u32, salt: Vec<u8> },
    Argon2 { algorithm: Algorithm, params: Params, salt: Vec<u8> },
}

impl Kdf {
    pub(super) fn pbkdf2(hash: &str, iterations: u32, salt: Vec<u8>) -> Result<Self, String> {
        if !(1..=MAX_ITERATIONS).contains(&iterations) {
            return Err(format!(
                "{iterations} PBKDF2 iterations are outside the limit of 1 to {MAX_ITERATIONS}"
            ));
        }
        Ok(Self::Pbkdf2 { hash: Hash::named(hash)?, iterations, salt })
    }

    pub(super) fn argon2(
        algorithm: Algorithm,
        memory_kib: u32,
        passes: u32,
        lanes: u32,
        salt: Vec<u8>,
    ) -> Result<Self, String> {
        if memory_kib > MAX_MEMORY_KIB {
            return Err(format!("{memory_kib} KiB of Argon2 memory is over the limit of 16 GiB"));
        }
        if u64::from(memory_kib) * u64::from(passes) > MAX_WORK_KIB || passes > 1 << 24 {
            return Err(format!(
                "{passes} Argon2 passes over {memory_kib} KiB are over the limit of 1 TiB or 2^24 passes"
            ));
        }
        if lanes > MAX_LANES {
            return Err(format!("{lanes} Argon2 lanes are over the limit of {MAX_LANES}"));
        }
        let params = Params::new(memory_kib, passes, lanes, None).map_err(invalid_argon2)?;
        Ok(Self::Argon2 { algorithm, params, salt })
    }

    /// The bytes of work memory that it needs.
    pub fn memory(&self) -> u64 {
        match self {
            Self::Pbkdf2 { .. } => 0,
            Self::Argon2 { params, .. } => (params.block_count() * Block::SIZE) as u64,
        }
    }

    /// The caller provides a locked stack.
    pub(super) fn derive(&self, password: &[u8], len: usize) -> Result<Secret, Error> {
        let mut key = Secret::zeroed(len)?;
        match self {
            Self::Pbkdf2 { hash, iterations, salt } => {
                (hash.pbkdf2)(password, salt, *iterations, &mut key)
            }
            Self::Argon2 { algorithm, params, salt } => {
                let argon2 = Argon2::new(*algorithm, Version::V0x13, params.clone());
                run_argon2(&argon2, password, salt, &mut key)?;
            }
        }
        Ok(key)
    }
}

impl fmt::Display for Kdf {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Pbkdf2 { hash, iterations, .. } => {
                write!(f, "pbkdf2-{}, {iterations} iterations", hash.name)
            }
            Self::Argon2 { algorithm, params, .. } => {
                let (memory, passes, lanes) = (params.m_cost(), params.t_cost(), params.p_cost());
                write!(f, "{algorithm}, {memory} KiB, {passes} passes, {lanes} lanes")
            }
        }
    }
}

fn invalid_argon2(error: argon2::Error) -> String {
    format!("invalid Argon2 parameters: {error}")
}

fn run_argon2(argon2: &Argon2, password: &[u8], salt: &[u8], key: &mut [u8]) -> Result<(), Error> {
    let count = argon2.params().block_count();
    let bytes = count * Block::SIZE;
    let starved = || Error::Memory { needed_mib: bytes.div_ceil(1 << 20) as u64 };
    // The kernel would grant the mapping, and then kill something to fill it.
    if MemoryGauge::open().attainable().is_some_and(|most| bytes as u64 > most) {
        return Err(starved());
    }
    let mut memory = Secret::zeroed(bytes).map_err(|_| starved())?;
    // SAFETY: the memory is page-aligned and `count` blocks long, and a block is plain integers.
    let blocks = unsafe { slice::from_raw_parts_mut(memory.as_mut_ptr().cast::<Block>(), count) };

    let cpus = thread::available_parallelism().map_or(1, usize::from);
    let threads = cpus.min(argon2.params().p_cost() as usize).min(8);
    let run_lane = |lane: rayon::ThreadBuilder| {
        let mut lane = Some(lane);
        // Like the work memory, these stacks are locked only where the limit allows.
        let _ = on_locked_stack(|| lane.take().map(rayon::ThreadBuilder::run));
        if let Some(lane) = lane {
            lane.run();
        }
    };
    rayon::ThreadPoolBuilder::new()
        .num_threads(threads)
        .stack_size(THREAD_STACK)
        .build_scoped(run_lane, |pool| {
            pool.install(|| argon2.hash_password_into_with_memory(password, salt, key, blocks))
        })
        .map_err(io::Error::other)?
        .map_err(|error| Error::Unsupported(invalid_argon2(error)))
}
