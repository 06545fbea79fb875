//! I/O limits on a volume's unit.

use std::time::{Duration, Instant};

use testkit::{Client, Lab, example};

use crate::admin;

/// The volume `vm` of the crypttab is open.
pub fn slow_a_vm_down(lab: &Lab) {
    const WRITES: u32 = 400;
    let limit = example(include_str!("../../../docs/virtual-machines.md"), "I/O limits");
    assert!(limit.contains("IOWriteIOPSMax='/srv/vm.img 100'"));
    let mut client = Client::new("/run/vm.sock".as_ref());
    let mut time_writes = || {
        let start = Instant::now();
        (0..WRITES).for_each(|_| assert!(client.write(0, &[1; 4096])));
        start.elapsed()
    };
    let free = time_writes();
    // A new server is under the same limit.
    admin(lab, &format!("{limit} ublk-crypt refresh vm"));
    let limited = time_writes();
    let due = Duration::from_secs(1) * WRITES / 100;
    assert!(
        limited > due * 3 / 4 && limited > free,
        "{free:?} without a limit, {limited:?} with one"
    );
}
