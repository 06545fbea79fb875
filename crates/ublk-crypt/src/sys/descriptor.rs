//! File descriptors that travel over Unix sockets, alone or inside serialised messages.

use std::cell::RefCell;
use std::fs::File;
use std::io::{self, IoSlice, IoSliceMut};
use std::ops::Deref;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::sync::Arc;

use nix::errno::Errno;
use nix::sys::socket::{ControlMessage, ControlMessageOwned, MsgFlags, recvmsg, sendmsg};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

/// The most that the kernel passes in one message.
const MAX_PER_MESSAGE: usize = 253;

/// A shared descriptor. It serialises as an index into the list of [`with_descriptors`].
#[derive(Clone, Debug)]
pub struct Fd(Arc<File>);

impl Fd {
    pub fn new(descriptor: impl Into<OwnedFd>) -> Self {
        Self(Arc::new(descriptor.into().into()))
    }

    /// A duplicate, as the type that the descriptor really has.
    pub fn duplicate<T: From<OwnedFd>>(&self) -> io::Result<T> {
        Ok(OwnedFd::from(self.0.try_clone()?).into())
    }
}

impl PartialEq for Fd {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl Deref for Fd {
    type Target = File;

    fn deref(&self) -> &File {
        &self.0
    }
}

thread_local! {
    static IN_TRANSIT: RefCell<Vec<Fd>> = const { RefCell::new(Vec::new()) };
}

/// Runs a serialiser or deserialiser with `list` as the descriptors beside its message.
pub fn with_descriptors<T>(list: Vec<Fd>, work: impl FnOnce() -> T) -> (T, Vec<Fd>) {
    IN_TRANSIT.set(list);
    (work(), IN_TRANSIT.take())
}

impl Serialize for Fd {
    fn serialize<S: Serializer>(&self, output: S) -> Result<S::Ok, S::Error> {
        IN_TRANSIT.with_borrow_mut(|list| {
            list.push(self.clone());
            (list.len() - 1).serialize(output)
        })
    }
}

impl<'de> Deserialize<'de> for Fd {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        let index = usize::deserialize(input)?;
        let found = IN_TRANSIT.with_borrow(|list| list.get(index).cloned());
        found.ok_or_else(|| serde::de::Error::custom("a descriptor did not arrive"))
    }
}

/// Sends all of `bytes`, with the descriptors attached to the first few.
pub fn send_all(socket: &UnixStream, mut bytes: &[u8], descriptors: &[Fd]) -> io::Result<()> {
    let numbers: Vec<_> = descriptors.iter().map(|fd| fd.as_raw_fd()).collect();
    let mut unsent = &numbers[..];
    while !bytes.is_empty() {
        let (batch, later) = unsent.split_at(unsent.len().min(MAX_PER_MESSAGE));
        let rights = [ControlMessage::ScmRights(batch)];
        let control = if batch.is_empty() { &[][..] } else { &rights };
        let data = [IoSlice::new(if later.is_empty() { bytes } else { &bytes[..1] })];
        match sendmsg::<()>(socket.as_raw_fd(), &data, control, MsgFlags::MSG_NOSIGNAL, None) {
            Ok(count) => (bytes, unsent) = (&bytes[count..], later),
            Err(Errno::EINTR) => {}
            Err(error) => return Err(error.into()),
        }
    }
    Ok(())
}

/// Fills `buffer`, and adds the descriptors that came with it to `descriptors`.
pub fn receive_exact(
    socket: &UnixStream,
    mut buffer: &mut [u8],
    descriptors: &mut Vec<Fd>,
) -> io::Result<()> {
    while !buffer.is_empty() {
        let mut control = nix::cmsg_space!([libc::c_int; MAX_PER_MESSAGE]);
        let mut data = [IoSliceMut::new(buffer)];
        let flags = MsgFlags::MSG_CMSG_CLOEXEC;
        let message = match recvmsg::<()>(socket.as_raw_fd(), &mut data, Some(&mut control), flags)
        {
            Err(Errno::EINTR) => continue,
            other => other?,
        };
        for item in message.cmsgs()? {
            if let ControlMessageOwned::ScmRights(numbers) = item {
                // SAFETY: the kernel has just made these descriptors for us alone.
                descriptors.extend(
                    numbers.into_iter().map(|fd| Fd::new(unsafe { OwnedFd::from_raw_fd(fd) })),
                );
            }
        }
        match message.bytes {
            0 => return Err(io::ErrorKind::UnexpectedEof.into()),
            count => buffer = &mut buffer[count..],
        }
    }
    Ok(())
}
