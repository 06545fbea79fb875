//! The real `ublk` of ublksrv, in the folder that the host shares.

use crate::lab;
use crate::launcher::LAUNCH;
use crate::virtual_machine::SHARED;

#[test]
#[ignore = "runs in the guest"]
fn it_drives_us() {
    let lab = lab();
    lab.run(&format!("{SHARED}; cp $shared/ublk ."));
    lab.run(&format!("{LAUNCH}; modprobe ublk_drv; format image 1M; echo no >wrong; ./ublk help -t crypt | grep -- --key-file"));
    lab.run("fails ./ublk add -t crypt -f image --key-file wrong; ./ublk add -t crypt -f image --key-file key --name v -n 3 -q 2 -d 32 -r 1 -i 1");
    let listed = lab.run("./ublk list");
    assert!(
        ["queue_depth 32", "state LIVE", "queue 1: tid", r#""name":"crypt""#]
            .iter()
            .all(|part| listed.contains(part)),
        "{listed}"
    );
    lab.kill("v", "keeper");
    lab.kill("v", "server");
    lab.run("./ublk recover -n 3 --key-file key; head -c 4k /dev/ublk-crypt/v >/dev/null; ./ublk del -n 3; await test ! -e run/v; test ! -e /dev/ublkc3");
    lab.run(
        "format large 16M; ./ublk add -t crypt -f large --key-file key --name v -n 4 -r 0; mkfs.ext4 -q /dev/ublkb4; mount /dev/ublkb4 mnt
         echo cached >mnt/file; ./ublk del -n 4 & await test ! -e /dev/ublkb4; umount mnt; wait $!; await test ! -e run/v
         mount $(ublk-crypt open large v -d key) mnt; grep cached mnt/file",
    );
}
