//! vhost-user messages as bytes.
//!
//! The `vhost` crate defines the messages. Its request handler is not used, because it hides what
//! was negotiated, which has to survive `refresh`, and cannot announce a resize.

use std::io;
use std::os::unix::net::UnixStream;

use vhost::vhost_user::message::{BackendReq, FrontendReq, MAX_MSG_SIZE, VhostUserHeaderFlag};
use vm_memory::ByteValued;

use crate::sys::file::path_of;
use crate::sys::{Fd, receive_exact, send_all};

const VERSION: u32 = 1;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Io(#[from] io::Error),
    #[error("{0}")]
    Protocol(&'static str),
    #[error("request {0} is not supported")]
    Unsupported(u32),
}

pub(super) struct Message {
    pub code: u32,
    pub wants_ack: bool,
    pub body: Vec<u8>,
    pub descriptors: Vec<Fd>,
}

impl Message {
    pub fn receive(socket: &UnixStream) -> Result<Self, Error> {
        let mut descriptors = Vec::new();
        let mut header = [0; 12];
        receive_exact(socket, &mut header, &mut descriptors)?;
        let [code, flags, size] =
            [0, 1, 2].map(|field| u32::from_ne_bytes(header.as_chunks().0[field]));
        if flags & VhostUserHeaderFlag::VERSION.bits() != VERSION || size as usize > MAX_MSG_SIZE {
            return Err(Error::Protocol("a message has the wrong version or is too long"));
        }
        let mut body = vec![0; size as usize];
        receive_exact(socket, &mut body, &mut descriptors)?;
        Ok(Self {
            code,
            wants_ack: flags & VhostUserHeaderFlag::NEED_REPLY.bits() != 0,
            body,
            descriptors,
        })
    }

    pub fn request(&self) -> Result<FrontendReq, Error> {
        FrontendReq::try_from(self.code).map_err(|_| Error::Unsupported(self.code))
    }

    pub fn field_at<T: ByteValued + Default>(&self, offset: usize) -> Result<T, Error> {
        let bytes = self
            .body
            .get(offset..offset + size_of::<T>())
            .ok_or(Error::Protocol("a message is too short"))?;
        let mut value = T::default();
        value.as_mut_slice().copy_from_slice(bytes);
        Ok(value)
    }

    pub fn field<T: ByteValued + Default>(&self) -> Result<T, Error> {
        self.field_at(0)
    }

    pub fn descriptor(&self, index: usize) -> Result<Fd, Error> {
        self.descriptors
            .get(index)
            .cloned()
            .ok_or(Error::Protocol("a message lacks its descriptor"))
    }

    /// Any other kind of file could be ready for ever, or block whoever writes to it.
    pub fn eventfd(&self) -> Result<Fd, Error> {
        let descriptor = self.descriptor(0)?;
        match std::fs::read_link(path_of(&*descriptor))?.as_os_str() == "anon_inode:[eventfd]" {
            true => Ok(descriptor),
            false => Err(Error::Protocol("a ring's kick and call must be eventfds")),
        }
    }
}

pub(super) fn reply(
    socket: &UnixStream,
    code: u32,
    body: &[u8],
    descriptors: &[Fd],
) -> io::Result<()> {
    send(socket, code, VhostUserHeaderFlag::REPLY.bits(), body, descriptors)
}

pub(super) fn announce_config_change(socket: &UnixStream) -> io::Result<()> {
    send(socket, BackendReq::CONFIG_CHANGE_MSG.into(), 0, &[], &[])
}

fn send(
    socket: &UnixStream,
    code: u32,
    flags: u32,
    body: &[u8],
    descriptors: &[Fd],
) -> io::Result<()> {
    let header = [code, flags | VERSION, body.len() as u32].map(u32::to_ne_bytes);
    send_all(socket, &[header.as_flattened(), body].concat(), descriptors)
}
