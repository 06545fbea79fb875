//! Versioned JSON messages between our processes, with descriptors and keys beside them.

use std::io::{self, Read};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::secret::Secret;
use crate::sys::{receive_exact, send_all, with_descriptors};

/// Of messages and of the record. A keeper of version 1 takes messages of no other.
pub(super) const VERSION: u32 = 2;
const MAX_MESSAGE: u32 = 4 << 20;

pub(super) struct Channel(UnixStream, u32);

impl Channel {
    pub fn pair() -> io::Result<(Self, Self)> {
        UnixStream::pair().map(|(near, far)| (Self(near, VERSION), Self(far, VERSION)))
    }

    /// The channel that our parent gave us as standard input.
    pub fn inherited() -> io::Result<Self> {
        let channel = io::stdin().as_fd().try_clone_to_owned()?;
        nix::unistd::dup2_stdin(std::fs::File::open("/dev/null")?)?;
        Ok(channel.into())
    }

    /// For a process that wrote a record of this version.
    pub fn speaking(self, version: u32) -> Self {
        Self(self.0, version.min(VERSION))
    }

    pub fn set_timeout(&self, limit: Option<Duration>) -> io::Result<()> {
        self.0.set_read_timeout(limit)?;
        self.0.set_write_timeout(limit)
    }

    pub fn send(&self, message: &impl Serialize) -> io::Result<()> {
        let (json, descriptors) = with_descriptors(Vec::new(), || serde_json::to_vec(message));
        let json = json?;
        let header = [self.1, json.len() as u32].map(u32::to_le_bytes);
        send_all(&self.0, &[header.as_flattened(), &json].concat(), &descriptors)
    }

    pub fn receive<T: DeserializeOwned>(&self) -> io::Result<T> {
        self.receive_upgraded(|_, _| {})
    }

    /// `upgrade` is told the sender's version, and may bring the message up to date.
    pub fn receive_upgraded<T: DeserializeOwned>(
        &self,
        upgrade: fn(u32, &mut Value),
    ) -> io::Result<T> {
        let mut descriptors = Vec::new();
        let mut header = [[0; 4]; 2];
        receive_exact(&self.0, header.as_flattened_mut(), &mut descriptors)?;
        let [version, len] = header.map(u32::from_le_bytes);
        let unreadable = |why: &dyn std::fmt::Display| {
            let message = format!(
                "version {VERSION} cannot read a message of version {version} ({why}); try `refresh` first"
            );
            io::Error::new(io::ErrorKind::InvalidData, message)
        };
        if len > MAX_MESSAGE {
            return Err(unreadable(&"it is too long"));
        }
        let mut json = vec![0; len as usize];
        receive_exact(&self.0, &mut json, &mut descriptors)?;
        let parse = || {
            let mut message = serde_json::from_slice(&json)?;
            upgrade(version, &mut message);
            serde_json::from_value(message)
        };
        with_descriptors(descriptors, parse).0.map_err(|error| unreadable(&error))
    }

    /// Straight from locked memory, with no copy in this process.
    pub fn send_key(&self, key: &[u8]) -> io::Result<()> {
        self.send(&(key.len() as u8))?;
        send_all(&self.0, key, &[])
    }

    pub fn receive_key(&self) -> io::Result<Secret> {
        let mut key = Secret::zeroed(self.receive::<u8>()?.into())?;
        (&self.0).read_exact(&mut key)?;
        Ok(key)
    }

    /// Reads the key that follows one message, into memory that exists. This needs no new memory or
    /// descriptor, so it works after the shortage that made an exec fail.
    pub fn take_back_key(&self, key: &mut [u8]) -> io::Result<()> {
        for _message_and_key_length in 0..2 {
            let mut header = [[0; 4]; 2];
            (&self.0).read_exact(header.as_flattened_mut())?;
            io::copy(&mut (&self.0).take(u32::from_le_bytes(header[1]).into()), &mut io::sink())?;
        }
        (&self.0).read_exact(key)
    }
}

impl From<OwnedFd> for Channel {
    fn from(socket: OwnedFd) -> Self {
        Self(socket.into(), VERSION)
    }
}

impl From<Channel> for OwnedFd {
    fn from(channel: Channel) -> Self {
        channel.0.into()
    }
}

impl AsFd for Channel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::sys::Fd;

    #[test]
    fn more_descriptors_than_one_system_call_takes_arrive_in_order() {
        let (near, far) = Channel::pair().unwrap();
        let files =
            ["/dev/null", "/dev/zero"].map(|path| Fd::new(std::fs::File::open(path).unwrap()));
        near.send(&(0..600).map(|index| files[index % 2].clone()).collect::<Vec<_>>()).unwrap();
        let received: Vec<Fd> = far.receive().unwrap();
        let lengths: Vec<_> =
            received.iter().map(|file| (&**file).read(&mut [0]).unwrap()).collect();
        assert_eq!(lengths, [0, 1].repeat(300));
    }

    #[test]
    fn another_version_is_read_if_it_can_be_and_otherwise_named() {
        let (near, far) = Channel::pair().unwrap();
        send_all(&near.0, &[9, 0, 0, 0, 1, 0, 0, 0, b'1'].repeat(2), &[]).unwrap();
        assert_eq!(far.receive::<u8>().unwrap(), 1);
        assert!(far.receive::<String>().unwrap_err().to_string().contains("version 9"));
    }
}
