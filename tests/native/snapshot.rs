//! `snapshot`.

use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use testkit::{Client, Io, Lab, Model, eventually, noise};

use crate::{connect, serve};

const BLOCK: usize = 4096;

/// Write number `n` fills a few blocks with `n`.
fn place_of(number: u64, blocks: usize) -> std::ops::Range<usize> {
    let mut random = fastrand::Rng::with_seed(number);
    let len = if random.u8(..16) == 0 { random.usize(1..100) } else { 1 };
    let start = random.usize(..=blocks - len);
    start..start + len
}

/// The number of the last write that a copy holds. Panics unless it holds every earlier write, and
/// of the last one either all or a part.
fn instant_of(copy: &[u8]) -> u64 {
    let number_in = |block: &[u8]| {
        assert!(block.chunks(8).all(|word| word == &block[..8]), "a block is torn or is noise");
        u64::from_le_bytes(block[..8].try_into().unwrap())
    };
    let found: Vec<_> = copy.chunks(BLOCK).map(number_in).collect();
    let last = *found.iter().max().unwrap();
    let mut expected = vec![0; found.len()];
    (1..last).for_each(|number| expected[place_of(number, found.len())].fill(number));
    for (block, (found_here, expected)) in found.iter().zip(expected).enumerate() {
        let in_flight = *found_here == last && place_of(last, found.len()).contains(&block);
        assert!(*found_here == expected || in_flight, "block {block} is from another instant");
    }
    last
}

/// Writes without a pause for as long as `during` runs, which is told how many are complete.
fn under_a_writer(client: &mut Client, during: impl FnOnce(&AtomicU64) + Send) {
    let completed = AtomicU64::new(0);
    let blocks = client.capacity() as usize / BLOCK;
    std::thread::scope(|scope| {
        let helper = scope.spawn(|| during(&completed));
        for number in 1u64.. {
            let place = place_of(number, blocks);
            let data = number.to_le_bytes().repeat(place.len() * BLOCK / 8);
            assert!(client.write((place.start * BLOCK) as u64, &data));
            completed.store(number, SeqCst);
            if helper.is_finished() {
                break;
            }
        }
    });
}

fn serve_zeros(lab: &Lab, size: &str) -> Client {
    lab.run(&format!(
        "format image {size}; head -c {size} /dev/zero | ublk-crypt import -q - image -d key
         ublk-crypt open image v -d key --vhost-user socket"
    ));
    connect(lab)
}

#[test]
fn each_snapshot_under_a_writer_is_one_instant_of_the_disk() {
    for lab in [Lab::on_disk(), Lab::in_memory()] {
        let mut client = serve_zeros(&lab, "64M");
        under_a_writer(&mut client, |completed| {
            for _ in 0..6 {
                let before = completed.load(SeqCst);
                lab.run("rm -f copy; ublk-crypt snapshot v copy");
                let after = completed.load(SeqCst);
                lab.run("cryptsetup open --test-passphrase copy -d key; ublk-crypt export copy /dev/stdout -d key | cat >plain");
                let instant = instant_of(&lab.read("plain"));
                assert!((before..=after + 1).contains(&instant), "{before} {instant} {after}");
            }
        });
        assert_eq!(lab.run("stat -c %a copy"), "600");
    }
}

#[test]
fn a_snapshot_keeps_holes_and_copies_a_detached_header() {
    let lab = Lab::on_disk();
    lab.run(
        "truncate -s 1T image; cryptsetup luksFormat $QUICK -d key image --header header
         ublk-crypt open image v -d key --header header --vhost-user socket",
    );
    let (mut client, data) = (connect(&lab), noise(1, 8192));
    assert!(client.write(4096, &data) && client.write((1 << 40) - 8192, &data));
    lab.refuses("ublk-crypt snapshot v bare", 0, "--header copies that too");
    lab.run(
        "ublk-crypt snapshot v copy --header header-copy; [ $(du -k copy | cut -f1) -lt 100 ]
         ublk-crypt close --force v; rm header; ublk-crypt open copy v -d key --header header-copy --vhost-user socket",
    );
    let mut client = connect(&lab);
    assert!(
        client.read(4096, 8192).unwrap() == data
            && client.read((1 << 40) - 8192, 8192).unwrap() == data
    );
}

#[test]
fn a_snapshot_overwrites_nothing_and_says_why_it_is_refused() {
    let lab = Lab::in_memory();
    serve(&lab, "1M", "");
    lab.run("cp image before; ln -s nowhere link");
    for (arguments, code, cause) in [
        ("v image", 5, "exists already"),
        ("v link", 5, "exists already"),
        ("v absent/copy", 1, "cannot create"),
        ("v copy --header header", 1, "not detached"),
        ("w copy", 4, "not open"),
    ] {
        lab.refuses(&format!("ublk-crypt snapshot {arguments}"), code, cause);
    }
    lab.refuses("ublk-crypt suspend v; ublk-crypt snapshot v copy", 5, "suspended");
    lab.run("cmp image before; test ! -e copy");
}

/// Stops the command as it begins its sixth write to the copy, as a stalled destination would.
const STALLED: &str = "strace -D -o /dev/null -e inject=pwrite64:signal=STOP:when=6 ublk-crypt snapshot v out/copy 2>said &
    await grep -qE '^State:.(T|t)' /proc/$!/status; sleep 0.3";

#[test]
fn whatever_befalls_a_snapshot_leaves_no_file_and_spares_the_client() {
    let lab = Lab::on_disk();
    serve(&lab, "32M", "--allow-discards");
    let mut client = connect(&lab);
    let mut model = Model::new(&mut client);
    model.during(&mut client, |progress| {
        for (upset, cause) in [
            ("kill -9 $!", ""),
            ("fails ublk-crypt snapshot v second 2>said; kill -9 $!", "under way"),
            ("sleep 4; kill -CONT $!", "kept its clients waiting"),
            ("kill -9 $(ublk-crypt status v | sed -n 's/server pid: *//p'); sleep 0.2; kill -CONT $!", "server ended"),
        ] {
            lab.run(&format!("mkdir -p out; {STALLED}; {upset}; fails wait $!; [ -z \"$(ls -A out)\" ]"));
            assert!(lab.run("cat said").contains(cause), "{upset}: {}", lab.run("cat said"));
            progress.await_more();
        }
        lab.refuses("trap '' XFSZ; ulimit -f 4096; ublk-crypt snapshot v out/copy", 1, "cannot write the snapshot");
    });

    // A discard behind the copy is followed too.
    let mut command = lab
        .command(&format!(
            "{STALLED}; touch stalled; await test -e discarded; kill -CONT $!; wait $!"
        ))
        .spawn()
        .unwrap();
    eventually("the snapshot has begun", || lab.path("stalled").exists().then_some(()));
    assert!(client.request(Io::Discard, 4096, 8192));
    lab.write("discarded", "");
    assert!(command.wait().unwrap().success());
    lab.run("cmp image out/copy");
}
