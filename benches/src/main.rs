//! ringwire beside its peers and the machine's floor, alternating in one run.
//!
//! `cargo run --release -p ringwire-benches --features peers -- compare [FILTER]`

mod allocator;
mod bare_ring;
mod bare_socket;
mod cells;
mod distance;
mod libfabric;
#[cfg(feature = "peers")]
mod replicas;
mod sendto;
mod threads;
#[cfg(feature = "peers")]
mod zeromq;

use std::time::Duration;

use anyhow::Result;
use clap::Parser;
use ringwire_cli::bench::{self, ServeOptions};
use ringwire_cli::harness::{Job, Length, Test, isolate, pin};

use crate::cells::{Cell, Rival};
use crate::distance::{FAR_NS, cache_line_ns};

#[derive(Parser)]
enum Command {
    /// Print a Markdown table
    Compare {
        /// Only the cells whose names contain all of these
        filter: Vec<String>,
        /// How many times each contender runs in each cell
        #[arg(long, default_value_t = 9)]
        rounds: usize,
        /// The length of each run
        #[arg(long, default_value_t = 200)]
        millis: u64,
    },
    /// ringwire's other process
    #[command(hide = true)]
    Serve(ServeOptions),
    /// A rival's other process
    #[command(hide = true)]
    Follow {
        rival: Rival,
        #[arg(ignore_case = true)]
        test: Test,
        size: usize,
        #[arg(long)]
        core: usize,
    },
}

fn main() -> Result<()> {
    match Command::parse() {
        Command::Serve(options) => bench::serve(&options),
        Command::Follow { rival, test, size, core } => {
            pin(core).and_then(|()| rival.follow(Job::new(test, size)))
        }
        Command::Compare { filter, rounds, millis } => {
            let mut cells = cells::all();
            cells.retain(|cell| filter.iter().all(|word| cell.name().contains(word)));
            if cells.iter().any(|cell| cell.job.test == Test::Multicast) {
                isolate()?;
            }
            println!(
                "| Cell | Cores | ringwire | Beside | Theirs | Ratio | Pairs |\n|{}",
                "---|".repeat(7)
            );
            let length = Length::Time(Duration::from_millis(millis));
            cells.iter().try_for_each(|cell| compare(cell, rounds.max(1), length))
        }
    }
}

/// The cores move between near and far by the second. So each ratio is of two neighbouring runs,
/// and counts only if the distance was the same before and after them.
fn compare(cell: &Cell, rounds: usize, length: Length) -> Result<()> {
    for &rival in &cell.rivals {
        let mut samples = Vec::new();
        for round in 0..rounds {
            let line_ns = cache_line_ns()?;
            let run_rival = || rival.lead(cell, length).map(|it| cell.score(&it));
            let before = (round % 2 == 0).then(run_rival).transpose()?;
            let ours = cell.score(&cell.run_ringwire(length)?);
            let theirs = before.map_or_else(run_rival, Ok)?;
            if (line_ns < FAR_NS) == (cache_line_ns()? < FAR_NS) {
                samples.push([line_ns, ours, theirs, ours / theirs]);
            }
        }
        let (near, far): (Vec<_>, _) = samples.iter().partition(|sample| sample[0] < FAR_NS);
        for (distance, samples) in [("near", near), ("far", far)] {
            if !samples.is_empty() {
                let [line_ns, ours, theirs, ratio] = [0, 1, 2, 3].map(|it| median(&samples, it));
                let (ours, theirs, pairs) = (cell.show(ours), cell.show(theirs), samples.len());
                let (cell, rival) = (cell.name(), rival.name());
                println!(
                    "| {cell} | {distance}, {line_ns:.0} ns | {ours} | {rival} | {theirs} | {ratio:.2} | {pairs} |"
                );
            }
        }
    }
    Ok(())
}

fn median(samples: &[[f64; 4]], column: usize) -> f64 {
    let mut values: Vec<_> = samples.iter().map(|sample| sample[column]).collect();
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}
