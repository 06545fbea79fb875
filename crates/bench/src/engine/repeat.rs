//! Makes one side of the cipher race repeat one request, for an emulator to count instructions.

#[expect(dead_code, reason = "the race uses the rest")]
mod peers;

use anyhow::{Context, Result};
use clap::Parser;

#[derive(Parser)]
struct Arguments {
    /// As the race names it, such as xts-engine or aws-lc
    side: String,
    #[arg(value_parser = ["encrypt", "decrypt"])]
    direction: String,
    sector: usize,
    request: usize,
    times: u64,
}

fn main() -> Result<()> {
    let Arguments { side, direction, sector, request, times } = Arguments::parse();
    let mut sides = peers::all(&testkit::noise(2, 64), sector, direction == "encrypt")?;
    let (_, cipher) = sides.iter_mut().find(|(name, _)| *name == side).context("no such side")?;
    let mut data = vec![0; request.next_multiple_of(sector)];
    let start = data.as_mut_ptr();
    for turn in 0..times {
        // SAFETY: both pointers are the same live vector.
        unsafe { cipher.run(turn * data.len() as u64, start, start, data.len()) };
    }
    Ok(())
}
