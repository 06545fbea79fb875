//! Memory for the processes of a volume that holds swap, when the machine has none left.
//!
//! The kernel allocates on their behalf, for a new thread, a ring or a first request, and such an
//! allocation waits until this very volume has swapped something out. But Linux keeps some memory
//! free, and lets only real-time threads take half of it. So these processes run at that priority.

use std::sync::atomic::Ordering::Relaxed;

use super::servers::Servers;
use crate::sys::process::set_realtime_of_process;
use crate::volume::State;

/// Takes in what an inspection found.
pub fn follow_swap(holds_swap: bool, shared: &State, servers: &Servers) {
    if shared.holds_swap.swap(holds_swap, Relaxed) && !holds_swap {
        let all = servers.processes().map(|(pid, _)| pid).chain([std::process::id()]);
        all.for_each(|pid| set_realtime_of_process(pid, false));
    }
}

/// To be called whenever a server may have come, gone or become ready.
pub fn grant(shared: &State, servers: &Servers) {
    if shared.holds_swap.load(Relaxed) {
        set_realtime_of_process(std::process::id(), true);
        // Starting takes megabytes. A server that can wait for those leaves the reserve to the others.
        servers.processes().for_each(|(pid, can_wait)| set_realtime_of_process(pid, !can_wait));
    }
}
