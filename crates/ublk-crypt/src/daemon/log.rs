use std::io::Write;
use std::os::unix::net::UnixDatagram;

use crate::error::printable;

/// Writes to the system log, or to standard error where there is none. A full log is not waited
/// for, since it may itself be waiting for one of our disks.
pub fn log(message: impl std::fmt::Display) {
    const DAEMON_WARNING: u8 = 28;
    let line = format!("ublk-crypt[{}]: {}\n", std::process::id(), printable(&message.to_string()));
    let sent = UnixDatagram::unbound().and_then(|socket| {
        socket.set_nonblocking(true)?;
        socket.send_to(format!("<{DAEMON_WARNING}>{line}").as_bytes(), "/dev/log")
    });
    if sent.is_err_and(|error| error.kind() != std::io::ErrorKind::WouldBlock) {
        let _ = std::io::stderr().write_all(line.as_bytes());
    }
}
