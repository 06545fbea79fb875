//! A broken client gets an error or is dropped, and harms nothing.

use std::io::{Read, Write};
use std::os::unix::net::UnixStream;

use testkit::{Lab, process_figure};

use crate::raw_guest::*;
use crate::{connect, serve};

const IO_ERROR: Option<u8> = Some(1);
const UNSUPPORTED: Option<u8> = Some(2);
const DROPPED: Option<u8> = None;

#[test]
fn bad_requests_change_nothing() {
    let lab = Lab::on_disk();
    serve(&lab, "1M", "--allow-discards");
    // Bytes after the data segment, which nothing may touch.
    lab.run("head -c 1M /dev/urandom >>image; cp image before");
    let (head, data, status) = ((FREE, 16, 0), (FREE + 4096, 512, 0), (FREE + 16, 1, WRITABLE));
    let writable_data = (FREE + 4096, 512, WRITABLE);
    let range =
        |sector: u64, sectors: u32| (u128::from(sector) | u128::from(sectors) << 64).to_le_bytes();
    let huge = [&[head][..], &[(0, END as u32, 0); 250], &[status]].concat();
    let cases = [
        ("past the end", header(WRITE, 2048), range(0, 0), chain(&[head, data, status]), IO_ERROR),
        (
            "across the end",
            header(WRITE, 2047),
            range(0, 0),
            chain(&[head, data, data, status]),
            IO_ERROR,
        ),
        (
            "sector overflows",
            header(WRITE, 1 << 55),
            range(0, 0),
            chain(&[head, data, status]),
            IO_ERROR,
        ),
        (
            "end overflows",
            header(WRITE, (1 << 55) - 1),
            range(0, 0),
            chain(&[head, data, data, status]),
            IO_ERROR,
        ),
        (
            "wraps to the header",
            header(WRITE, u64::MAX - 4095),
            range(0, 0),
            chain(&[head, data, status]),
            IO_ERROR,
        ),
        (
            "part of a sector",
            header(WRITE, 0),
            range(0, 0),
            chain(&[head, (FREE, 500, 0), status]),
            IO_ERROR,
        ),
        (
            "write from writable",
            header(WRITE, 0),
            range(0, 0),
            chain(&[head, writable_data, status]),
            IO_ERROR,
        ),
        (
            "read into readable",
            header(READ, 0),
            range(0, 0),
            chain(&[head, data, status]),
            IO_ERROR,
        ),
        (
            "readable after writable",
            header(WRITE, 0),
            range(0, 0),
            chain(&[head, status, data]),
            IO_ERROR,
        ),
        (
            "outside memory",
            header(WRITE, 0),
            range(0, 0),
            chain(&[head, (END - 256, 512, 0), status]),
            IO_ERROR,
        ),
        (
            "address overflows",
            header(WRITE, 0),
            range(0, 0),
            chain(&[head, (u64::MAX - 255, 512, 0), status]),
            IO_ERROR,
        ),
        (
            "huge descriptor",
            header(READ, 0),
            range(0, 0),
            chain(&[head, (0, u32::MAX - 511, WRITABLE), status]),
            IO_ERROR,
        ),
        ("huge request", header(WRITE, 0), range(0, 0), chain(&huge), IO_ERROR),
        ("short header", header(READ, 0), range(0, 0), chain(&[(FREE, 8, 0), status]), IO_ERROR),
        (
            "discard past the end",
            header(11, 0),
            range(2047, 2),
            chain(&[head, (FREE + 32, 16, 0), status]),
            IO_ERROR,
        ),
        (
            "zeros overflow",
            header(13, 0),
            range(u64::MAX, 8),
            chain(&[head, (FREE + 32, 16, 0), status]),
            IO_ERROR,
        ),
        ("unknown type", header(99, 0), range(0, 0), chain(&[head, status]), UNSUPPORTED),
        ("no status", header(WRITE, 0), range(0, 0), chain(&[head, data]), DROPPED),
        (
            "status outside memory",
            header(WRITE, 0),
            range(0, 0),
            chain(&[head, data, (END, 1, WRITABLE)]),
            DROPPED,
        ),
        (
            "loop",
            header(WRITE, 0),
            range(0, 0),
            vec![(FREE, 16, NEXT, 1), (FREE, 512, NEXT, 1)],
            DROPPED,
        ),
        (
            "next outside the table",
            header(WRITE, 0),
            range(0, 0),
            vec![(FREE, 16, NEXT, RING_SIZE)],
            DROPPED,
        ),
        ("indirect loop", header(WRITE, 0), range(0, 0), vec![(0, 16, INDIRECT, 0)], DROPPED),
    ];
    for (name, header, range, descriptors, expected) in cases {
        let guest = RawGuest::connect(&lab, 1, 0);
        guest.put(FREE, &[header, [0xff; 16], range].concat());
        assert_eq!(
            guest.run(0, &descriptors).map(|_| guest.get(FREE + 16, 1)[0]),
            expected,
            "{name}"
        );
    }
    for heads in [&[RING_SIZE][..], &[0, 0], &[0; 300]] {
        let guest = RawGuest::connect(&lab, 1, 0);
        guest.offer(0, &chain(&[head, writable_data, status]), heads);
        assert!(!guest.await_used(0, heads.len() as u16), "{heads:?}");
    }
    for _ in 0..20 {
        RawGuest::connect(&lab, 1, 0).offer(
            0,
            &chain(&[head, (SEAM, 1 << 20, WRITABLE), status]),
            &[0],
        );
    }

    assert!(connect(&lab).read(0, 4096).is_some());
    assert_eq!(lab.status("v")["restarts"], 0);
    assert!(process_figure(lab.pid("v", "server"), "VmHWM") < 32 << 10);
    lab.run("cmp image before");
}

#[test]
fn bad_messages_drop_only_their_sender() {
    let lab = Lab::in_memory();
    serve(&lab, "1M", "");
    let message = |code: u32, size: u32, body: &[u32]| {
        [&[code, 1, size], body].concat().into_iter().flat_map(u32::to_ne_bytes).collect::<Vec<_>>()
    };
    for bytes in [
        b"GET / HTTP/1.1\r\n\r\n".to_vec(),
        message(999, 0, &[]),
        message(1, u32::MAX, &[]),
        message(2, 0, &[]),
        message(5, 8, &[u32::MAX, 0]),
        message(8, 8, &[0, 3]),
        message(8, 8, &[70_000, 128]),
        message(12, 8, &[0, 0]),
        message(2, 8, &[0]),
    ] {
        let mut socket = UnixStream::connect(lab.path("socket")).unwrap();
        socket.write_all(&bytes).unwrap();
        assert_eq!(socket.read(&mut [0]).unwrap_or(0), 0, "{bytes:?}");
    }

    // Memory that vanishes does kill a server, but not the volume.
    let guest = RawGuest::connect(&lab, 1, 0);
    guest.memory.set_len(0).unwrap();
    guest.eventfds[0].0.write(1).unwrap();
    assert!(connect(&lab).write(0, &[1; 4096]));
    assert_eq!(lab.status("v")["state"], "active");
}
