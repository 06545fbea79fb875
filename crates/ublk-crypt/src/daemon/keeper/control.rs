//! The control socket, and the commands that are waiting for their replies.

use std::collections::BTreeMap;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixListener;
use std::time::Duration;

use super::open_volume::OpenVolume;
use crate::daemon::channel::Channel;
use crate::daemon::error::{Error, Reply, Result};
use crate::daemon::lifecycle::{ClientId, CloseMode, Command};
use crate::daemon::messages::{Request, answer};
use crate::frontend::Tuning;
use crate::luks::VolumeKey;
use crate::sys::Fd;

/// A command is sent as soon as its connection is made. One that is later is sent again.
const READ_TIMEOUT: Duration = Duration::from_secs(2);

/// What came with a command.
pub enum Payload {
    None,
    Key(VolumeKey),
    Program(Tuning, Fd),
}

pub struct Control {
    pub listener: UnixListener,
    waiting: BTreeMap<ClientId, (Channel, Payload)>,
    last_id: ClientId,
}

impl Control {
    pub fn new(listener: UnixListener) -> Self {
        Self { listener, waiting: BTreeMap::new(), last_id: 0 }
    }

    pub fn add(&mut self, channel: Channel, payload: Payload) -> ClientId {
        self.last_id += 1;
        self.waiting.insert(self.last_id, (channel, payload));
        self.last_id
    }

    /// `None` if the request has been answered already.
    pub fn accept(
        &mut self,
        volume: &OpenVolume,
        has_key: bool,
    ) -> io::Result<Option<(ClientId, Command)>> {
        let channel = Channel::from(OwnedFd::from(self.listener.accept()?.0));
        Ok(match read_request(&channel, volume, has_key) {
            Ok(Some((command, payload))) => Some((self.add(channel, payload), command)),
            Ok(None) => None,
            Err(error) => {
                let is_late =
                    matches!(&error, Error::Io(it) if it.kind() == io::ErrorKind::WouldBlock);
                let _ =
                    channel.send(&answer::<()>(Err(if is_late { Error::TryAgain } else { error })));
                None
            }
        })
    }

    /// Each becomes readable when its client gives up.
    pub fn connections(&self) -> impl Iterator<Item = (ClientId, BorrowedFd<'_>)> {
        self.waiting.iter().map(|(&client, (channel, _))| (client, channel.as_fd()))
    }

    pub fn take_payload(&mut self, client: ClientId) -> Payload {
        let waiting = self.waiting.get_mut(&client);
        waiting.map_or(Payload::None, |(_, payload)| std::mem::replace(payload, Payload::None))
    }

    pub fn channel(&self, client: ClientId) -> Option<&Channel> {
        self.waiting.get(&client).map(|(channel, _)| channel)
    }

    pub fn remove(&mut self, client: ClientId) -> Option<Channel> {
        self.waiting.remove(&client).map(|(channel, _)| channel)
    }

    pub fn reply(&mut self, client: ClientId, reply: Reply) {
        // It may have been interrupted.
        self.remove(client).map(|channel| channel.send(&answer(reply)));
    }
}

fn read_request(
    channel: &Channel,
    volume: &OpenVolume,
    has_key: bool,
) -> Result<Option<(Command, Payload)>> {
    channel.set_timeout(Some(READ_TIMEOUT))?;
    let plain = |command| (command, Payload::None);
    Ok(Some(match channel.receive()? {
        Request::Close { force: true } => plain(Command::Close(CloseMode::Force)),
        Request::Close { force: false } => plain(Command::Close(CloseMode::IfUnused)),
        Request::CloseWhenUnused => plain(Command::Close(CloseMode::WhenUnused)),
        Request::CancelDeferredClose => plain(Command::CancelDeferredClose),
        Request::Resize => plain(Command::Resize),
        Request::Suspend => plain(Command::Suspend),
        Request::Refresh { tuning, program } => {
            (Command::Refresh, Payload::Program(tuning, program))
        }
        Request::PrepareResume if has_key => return Err(Error::NotSuspended),
        Request::PrepareResume => {
            channel.send(&answer(Ok(volume.store.descriptor())))?;
            return Ok(None);
        }
        Request::Resume { fingerprint, checksum } => {
            let bytes = channel.receive_key()?;
            if fingerprint != volume.record.fingerprint {
                return Err(Error::OtherVolume);
            }
            (Command::Resume, Payload::Key(VolumeKey::received(bytes, &fingerprint, checksum)?))
        }
    }))
}
