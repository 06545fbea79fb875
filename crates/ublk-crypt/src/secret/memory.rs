//! Locked pages and stacks.

use std::hint::black_box;
use std::io::{self, Read};
use std::marker::PhantomData;
use std::mem::MaybeUninit;
use std::ops::{Deref, DerefMut};

use memmap2::{Advice, MmapMut};
use nix::sys::prctl;
use nix::sys::resource::{Resource, setrlimit};

/// Ordinary users may lock 8 MiB. Larger things than this (Argon2's work memory, huge key files,
/// transfer buffers) are locked where the limit allows, and anything smaller always.
const ALWAYS_LOCKED: usize = 1 << 20;

/// Deeper than any call that handles a key.
const STACK_DEPTH: usize = 128 << 10;

/// Enough for a thread that calls [`on_locked_stack`].
pub const THREAD_STACK: usize = 2 * STACK_DEPTH;

/// Stops core dumps, and debuggers run by the same user.
pub fn protect_process() -> nix::Result<()> {
    setrlimit(Resource::RLIMIT_CORE, 0, 0)?;
    prctl::set_dumpable(false)
}

/// Page-aligned secret bytes.
pub struct Secret {
    pages: MmapMut,
    len: usize,
}

impl Secret {
    pub fn zeroed(len: usize) -> io::Result<Self> {
        let pages = MmapMut::map_anon(len.max(1))?;
        pages.advise(Advice::DontDump)?;
        let locked = lock_on_fault(pages.as_ptr(), pages.len());
        if len <= ALWAYS_LOCKED {
            locked?;
        } else {
            // Only a matter of speed, and absent from some kernels.
            let _ = pages.advise(Advice::HugePage);
        }
        Ok(Self { pages, len })
    }

    pub fn copy_of(bytes: &[u8]) -> io::Result<Self> {
        let mut secret = Self::zeroed(bytes.len())?;
        secret.copy_from_slice(bytes);
        Ok(secret)
    }

    pub fn truncate(&mut self, len: usize) {
        self.len = self.len.min(len);
    }

    /// Reads up to `limit` bytes from an unbuffered source, and nothing past `terminator`, which is
    /// dropped. Also tells whether the terminator was seen.
    pub fn read(
        mut source: impl Read,
        limit: usize,
        terminator: Option<u8>,
    ) -> io::Result<(Self, bool)> {
        let mut buffer = Self::zeroed(limit.min(4096))?;
        let (mut filled, mut terminated) = (0, false);
        while filled < limit && !terminated {
            if filled == buffer.len {
                let mut larger = Self::zeroed(limit.min(2 * filled))?;
                larger[..filled].copy_from_slice(&buffer);
                buffer = larger;
            }
            let end = if terminator.is_some() { filled + 1 } else { buffer.len };
            match source.read(&mut buffer[filled..end]) {
                Ok(0) => break,
                Ok(_) if Some(buffer[filled]) == terminator => terminated = true,
                Ok(count) => filled += count,
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                Err(error) => return Err(error),
            }
        }
        buffer.len = filled;
        Ok((buffer, terminated))
    }
}

impl Deref for Secret {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.pages[..self.len]
    }
}

impl DerefMut for Secret {
    fn deref_mut(&mut self) -> &mut [u8] {
        &mut self.pages[..self.len]
    }
}

impl Drop for Secret {
    fn drop(&mut self) {
        // SAFETY: the mapping is ours, and is this long.
        unsafe { libc::explicit_bzero(self.pages.as_mut_ptr().cast(), self.pages.len()) };
    }
}

/// A value that holds secrets inline, moved into secret memory.
pub struct Locked<T> {
    memory: Secret,
    value: PhantomData<T>,
}

impl<T> Locked<T> {
    /// `make` runs on a locked stack, which is wiped once the value has moved.
    pub fn new<E>(make: impl FnOnce() -> Result<T, E>) -> io::Result<Result<Self, E>> {
        const { assert!(align_of::<T>() <= 4096) };
        let mut memory = Secret::zeroed(size_of::<T>())?;
        let place = memory.as_mut_ptr().cast::<T>();
        // SAFETY: the place is page-aligned and as large as a `T`.
        let made = on_locked_stack(|| make().map(|value| unsafe { place.write(value) }))?;
        Ok(made.map(|()| Self { memory, value: PhantomData }))
    }
}

impl<T> Deref for Locked<T> {
    type Target = T;

    fn deref(&self) -> &T {
        // SAFETY: `new` wrote a `T` here.
        unsafe { &*self.memory.as_ptr().cast() }
    }
}

impl<T> Drop for Locked<T> {
    fn drop(&mut self) {
        // SAFETY: `new` wrote a `T` here, and nothing else drops it.
        unsafe { self.memory.as_mut_ptr().cast::<T>().drop_in_place() };
    }
}

/// Runs `work` with the stack below it locked and left out of core dumps, and wipes that stack
/// afterwards. Compilers and libraries copy keys there as they please.
pub fn on_locked_stack<T>(work: impl FnOnce() -> T) -> io::Result<T> {
    #[inline(never)]
    fn with_area<R>(action: impl FnOnce(*mut u8) -> R) -> R {
        let mut area = MaybeUninit::<[u8; STACK_DEPTH]>::uninit();
        action(black_box(area.as_mut_ptr().cast()))
    }
    #[inline(never)]
    fn in_own_frame<R>(work: impl FnOnce() -> R) -> R {
        work()
    }
    with_area(|area| {
        lock_on_fault(area, STACK_DEPTH).and_then(|()| keep_from_dumps(area, STACK_DEPTH))
    })?;
    let result = in_own_frame(work);
    // SAFETY: the area is a live local of `with_area`.
    with_area(|area| unsafe { libc::explicit_bzero(area.cast(), STACK_DEPTH) });
    Ok(result)
}

pub fn lock_on_fault(start: *const u8, len: usize) -> io::Result<()> {
    // SAFETY: locking changes no memory, and a bad range is an error.
    if unsafe { libc::mlock2(start.cast(), len, libc::MLOCK_ONFAULT) } == 0 {
        return Ok(());
    }
    let message = "cannot lock memory for keys; raise the limit to 8 MiB (ulimit -l 8192)";
    Err(io::Error::new(io::ErrorKind::OutOfMemory, message))
}

fn keep_from_dumps(start: *mut u8, len: usize) -> io::Result<()> {
    let into_page = start.addr() % crate::sys::page_size();
    // SAFETY: the advice changes no memory, and a bad range is an error.
    let result = unsafe {
        libc::madvise(start.wrapping_sub(into_page).cast(), len + into_page, libc::MADV_DONTDUMP)
    };
    Ok(nix::errno::Errno::result(result).map(drop)?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reading_stops_at_the_terminator_and_leaves_the_rest() {
        let mut source = &b"one\r\0\ntwo"[..];
        let (line, terminated) = Secret::read(&mut source, 100, Some(b'\n')).unwrap();
        assert_eq!((&*line, terminated, source), (&b"one\r\0"[..], true, &b"two"[..]));
    }

    #[test]
    fn reading_grows_up_to_the_limit() {
        let bytes: Vec<u8> = (0..20_000).map(|at| at as u8).collect();
        assert_eq!(*Secret::read(&bytes[..], 1 << 20, None).unwrap().0, bytes);
        assert_eq!(*Secret::read(&bytes[..], 9000, None).unwrap().0, bytes[..9000]);
    }
}
