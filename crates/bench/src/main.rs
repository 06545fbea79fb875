//! Races ublk-crypt against its peers. In each race the sides take turns, several times over.

mod chart;
mod commands;
mod devices;
mod engine;
mod fio;
mod host;
mod load;
mod migration;
mod report;
mod snapshot;
mod vhost_user;

use std::path::PathBuf;

use clap::{Parser, Subcommand};

#[derive(Parser)]
#[command(about, version)]
struct Program {
    #[command(subcommand)]
    race: Race,
    #[command(flatten)]
    settings: Settings,
}

#[derive(clap::Args)]
struct Settings {
    /// Print JSON in place of a table
    #[arg(long, global = true)]
    json: bool,
    /// Where the table, JSON, charts and raw output are kept
    #[arg(long, global = true, value_name = "DIR", default_value = "bench-results")]
    out: PathBuf,
    /// Run only the cases whose name contains this; may be repeated
    #[arg(long, global = true, value_name = "TEXT")]
    only: Vec<String>,
    /// How many turns each side gets
    #[arg(long, global = true, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    rounds: Option<u32>,
}

impl Settings {
    fn wants(&self, case: &str) -> bool {
        self.only.is_empty() || self.only.iter().any(|part| case.contains(part))
    }

    fn rounds(&self, usual: u32) -> std::ops::Range<u32> {
        0..self.rounds.unwrap_or(usual)
    }
}

#[derive(Subcommand)]
enum Race {
    /// The cipher, against aws-lc, OpenSSL, xts-mode and the CPU's limit
    Engine,
    /// A ublk device, against dm-crypt and the plain device. Needs root, both drivers and fio
    Devices(devices::Options),
    /// vhost-user-blk, against qemu-storage-daemon and the backing file itself
    VhostUser(vhost_user::Options),
    /// How long a vhost-user client waits when the server is killed or refreshed
    Recovery(Place),
    /// Our share of a live migration's downtime
    Migration(Place),
    /// `snapshot`, against cp, and what it costs a client
    Snapshot(snapshot::Options),
    /// Unlocking, against cryptsetup
    Unlock,
    /// `export` and `import`, against dd
    Transfer(Place),
}

#[derive(clap::Args)]
struct Place {
    /// The folder to make images in
    #[arg(long, default_value = "/dev/shm")]
    dir: PathBuf,
}

fn main() -> anyhow::Result<()> {
    let Program { race, settings } = Program::parse();
    host::catch_interrupts()?;
    std::fs::create_dir_all(&settings.out)?;
    let report = match race {
        Race::Engine => engine::race(&settings),
        Race::Devices(options) => devices::race(&settings, &options),
        Race::VhostUser(options) => vhost_user::race(&settings, &options),
        Race::Recovery(place) => vhost_user::recovery(&settings, &place.dir),
        Race::Migration(place) => migration::downtime(&settings, &place.dir),
        Race::Snapshot(options) => snapshot::race(&settings, &options),
        Race::Unlock => commands::unlock(&settings),
        Race::Transfer(place) => commands::transfer(&settings, &place.dir),
    };
    host::check_interrupt()?;
    report?.publish(&settings)
}
