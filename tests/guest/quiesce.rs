//! Stopping a server cleanly, on a kernel that can hold new requests meanwhile.

use crate::lab_with_volume;

/// The kernel takes back whatever a server still holds when it closes its device.
#[test]
#[ignore = "runs in the guest"]
fn a_server_that_is_stopped_under_load_holds_no_request_when_it_ends() {
    let lab = lab_with_volume("8M", "");
    let taken_back = lab.run(
        "trace=/sys/kernel/tracing; mount -t tracefs none $trace; event=$trace/events/block/block_rq_requeue
         fio --name=load --filename=disk --direct=1 --ioengine=io_uring --iodepth=8 --rw=randread --time_based --runtime=600 >/dev/null &
         await sh -c 'ublk-crypt stats v | grep -E \"read +[1-9][0-9]{3}\"'
         echo stacktrace >$event/trigger; echo 1 >$event/enable
         count() { grep -c ublk_ch_release $trace/trace || true; echo >$trace/trace; }
         for _ in 1 2 3; do ublk-crypt refresh v; ublk-crypt suspend v; ublk-crypt resume v -d key; done; count
         server=$(ublk-crypt status v | sed -n 's/server pid: *//p'); kill -9 $server; ublk-crypt refresh v; count
         echo 0 >$event/enable; echo '!stacktrace' >$event/trigger; kill $!; wait; umount $trace",
    );
    // The kill shows that the trace would have them.
    let (stopped, killed) = taken_back.split_once('\n').unwrap();
    assert!(stopped == "0" && killed != "0", "{taken_back}");
}
