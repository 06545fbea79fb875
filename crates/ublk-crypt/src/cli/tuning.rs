//! Options that several commands share, and that never change a volume's data.

use clap::builder::{PossibleValuesParser, TypedValueParser};
use clap::{Args, value_parser};

use crate::daemon::Tuning;
use crate::sys::cpus::Cpus;

pub fn block_size() -> impl TypedValueParser<Value = u32> {
    PossibleValuesParser::new(["512", "1024", "2048", "4096"]).try_map(|size| size.parse::<u32>())
}

#[derive(Args, Default)]
#[command(next_help_heading = "Tuning")]
pub struct TuningArgs {
    /// ublk: 1 by default; more pin a thread to each, but can hang sleep and CPU hotplug. vhost-user: the most that a client may use
    #[arg(long, value_name = "N", value_parser = value_parser!(u16).range(1..=256))]
    pub queues: Option<u16>,
    /// Requests in flight on each ublk queue, or each vhost-user thread
    #[arg(long, value_name = "N", value_parser = value_parser!(u16).range(1..=4096))]
    pub queue_depth: Option<u16>,
    /// Run the queue threads on these CPUs, such as 0-3,8
    #[arg(long, value_name = "LIST")]
    pub cpus: Option<Cpus>,
    /// Spin for at most this long per request; 0 never spins [default: 50]
    #[arg(long, value_name = "MICROSECONDS", value_parser = value_parser!(u32).range(..=100_000))]
    pub poll: Option<u32>,
    /// ublk, for a queue with one CPU: use real-time priority while requests come one at a time [default: true]
    #[arg(long, value_name = "BOOL")]
    pub realtime: Option<bool>,
    /// The cipher's instructions [default: the fastest that this CPU has]
    #[arg(long, value_parser = xts_engine::Backend::ALL.map(xts_engine::Backend::name))]
    pub engine: Option<String>,
}

impl From<TuningArgs> for Tuning {
    fn from(arguments: TuningArgs) -> Self {
        let TuningArgs { queues, queue_depth: depth, cpus, poll: poll_micros, realtime, engine } =
            arguments;
        Self { engine, queues, depth, cpus, poll_micros, realtime }
    }
}
