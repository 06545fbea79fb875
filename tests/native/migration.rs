//! What a live migration asks of both ends, with clients that do exactly as they are told.

use std::fs::File;
use std::os::unix::fs::FileExt;

use testkit::Lab;
use testkit::migration::*;
use vhost::VhostBackend;

use crate::raw_guest::*;
use crate::serve;

/// Runs `work`, and returns the pages that were marked meanwhile.
fn dirtied(log: &File, work: impl FnOnce()) -> Vec<u64> {
    let mut bits = [0; PAGES as usize / 8];
    log.write_all_at(&bits, 0).unwrap();
    work();
    log.read_exact_at(&mut bits, 0).unwrap();
    (0..PAGES).filter(|page| bits[*page as usize / 8] >> (page % 8) & 1 == 1).collect()
}

#[test]
fn exactly_the_pages_that_are_written_are_logged_even_by_a_later_server() {
    let lab = Lab::in_memory();
    serve(&lab, "1M", "");
    let guest = RawGuest::connect(&lab, 1, LOG_ALL);
    let log = start_logging(&guest);
    let (used, status, seam) = (2, FREE / 4096, SEAM / 4096);
    for upset in
        ["", "ublk-crypt refresh v", "kill -9 $(ublk-crypt status v | sed -n 's/server pid: *//p')"]
    {
        lab.run(upset);
        let read = chain(&[(FREE, 16, 0), (SEAM - 512, 5120, WRITABLE), (FREE + 16, 1, WRITABLE)]);
        guest.put(FREE, &header(READ, 0));
        assert_eq!(
            dirtied(&log, || _ = guest.run(0, &read)),
            [used, status, seam - 1, seam, seam + 1],
            "{upset}"
        );
    }
    assert_eq!(dirtied(&log, || _ = guest.request(0, WRITE, 0, 4096, 0)), [used, status]);
    assert_eq!(
        dirtied(&log, || _ = guest.request(0, 8, 0, 20, WRITABLE)),
        [used, status, status + 1]
    );
    guest.frontend.set_features(guest.features).unwrap();
    assert_eq!(dirtied(&log, || _ = guest.request(0, READ, 0, 4096, WRITABLE)), [0; 0]);
}

#[test]
fn a_log_that_comes_after_the_rings_have_run_starts_all_dirty() {
    let lab = Lab::in_memory();
    serve(&lab, "1M", "");
    let mut bits = [0; PAGES as usize / 8];
    start_logging(&RawGuest::connect(&lab, 1, 0)).read_exact_at(&mut bits, 0).unwrap();
    assert_eq!(bits, [0xff; PAGES as usize / 8]);
}

#[test]
fn the_right_to_write_passes_to_the_destination_and_back_and_is_never_shared() {
    let lab = Lab::on_disk();
    serve(&lab, "1M", "");
    let mut source = RawGuest::connect(&lab, 1, LOG_ALL);
    assert!(source.await_used(0, begin_write(&source, 1)));
    lab.refuses("ublk-crypt open image w -d key --vhost-user far", 5, "in use");
    lab.run("ublk-crypt open image w -d key --vhost-user far --incoming");
    let mut destination = RawGuest::connect_to(&lab.path("far"), 1, LOG_ALL);
    let done = begin_write(&destination, 2);
    assert_waits(&lab, "w", &destination, done);
    lab.refuses("ublk-crypt snapshot w copy", 5, "not the one that writes");
    // Neither a crash nor a refresh lets it slip.
    lab.kill("v", "server");
    lab.run("ublk-crypt refresh v; ublk-crypt refresh w");
    assert_reads(&source, 1);

    source.pause();
    assert!(destination.await_used(0, done));
    // A source that is wrongly resumed gets nothing, even from a destination that is paused.
    destination.pause();
    source.start();
    let done = begin_write(&source, 3);
    assert_waits(&lab, "v", &source, done);
    destination.start();
    assert_reads(&destination, 2);
    // Unless the migration has failed, and the destination is gone.
    drop(destination);
    assert!(source.await_used(0, done));

    // Any volume can be the next destination, and a dead source holds nothing back.
    let destination = RawGuest::connect_to(&lab.path("far"), 1, LOG_ALL);
    lab.kill("v", "keeper");
    lab.kill("v", "server");
    assert_reads(&destination, 3);
    lab.refuses("ublk-crypt open image v -d key --vhost-user socket", 5, "in use");
    lab.run("ublk-crypt open image v -d key --vhost-user socket --incoming; ublk-crypt close v");
    drop(destination);
    lab.refuses("ublk-crypt export image out -d key", 5, "in use");
    lab.run("ublk-crypt close w; ublk-crypt export image out -d key");
}

#[test]
fn a_suspended_source_passes_the_turn_on_only_once_its_client_has_stopped() {
    for stops_first in [true, false] {
        let lab = Lab::on_disk();
        serve(&lab, "1M", "");
        let mut source = RawGuest::connect(&lab, 1, LOG_ALL);
        assert!(source.await_used(0, begin_write(&source, 1)));
        lab.run("ublk-crypt open image w -d key --vhost-user far --incoming");
        if stops_first {
            source.pause();
        }
        lab.run("ublk-crypt suspend v");
        let destination = RawGuest::connect_to(&lab.path("far"), 1, LOG_ALL);
        let done = begin_write(&destination, 2);
        if !stops_first {
            assert_waits(&lab, "w", &destination, done);
            drop(source);
        }
        assert!(destination.await_used(0, done));

        lab.run("ublk-crypt resume v -d key");
        assert_reads(&destination, 2);
        assert!(lab.status("w")["reason"].is_null() && lab.status("v")["reason"].is_null());
    }
}

#[test]
fn a_migration_fails_a_snapshot_that_is_under_way() {
    let lab = Lab::on_disk();
    serve(&lab, "32M", "");
    let mut source = RawGuest::connect(&lab, 1, LOG_ALL);
    let mut command = crate::snapshot::held_halfway(&lab);
    // No destination asks for the turn, as on a store whose hosts do not share locks.
    start_logging(&source);
    source.pause();
    lab.write("go-on", "");
    assert!(!command.wait().unwrap().success() && lab.run("cat said").contains("migrated"));
}
