//! ringwire beside its peers and the machine's floor, alternating in one run.
//!
//! `cargo run --release -p ringwire-benches -- compare [FILTER]`

mod bare_ring;
mod bare_socket;
mod cells;
mod libfabric;

use std::time::Duration;

use anyhow::Result;
use clap::Parser;
use ringwire_cli::bench::{self, ServeOptions};
use ringwire_cli::harness::{Job, Length, Test, pin};

use crate::cells::{Cell, Rival};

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
            pin(core).and_then(|()| rival.follow(Job { test, size }))
        }
        Command::Compare { filter, rounds, millis } => {
            println!(
                "| Cell | ringwire | Beside | Theirs | Ratio (range) |\n|---|---|---|---|---|"
            );
            let wanted = |cell: &Cell| filter.iter().all(|word| cell.name().contains(word));
            let length = Length::Time(Duration::from_millis(millis));
            cells::all()
                .into_iter()
                .filter(wanted)
                .try_for_each(|cell| compare(&cell, rounds.max(1), length))
        }
    }
}

/// The cores move between near and far by the second, so each ratio is of two neighbouring runs.
fn compare(cell: &Cell, rounds: usize, length: Length) -> Result<()> {
    for &rival in cell.rivals {
        let mut pairs = Vec::new();
        for round in 0..rounds {
            let run_rival = || rival.lead(cell.job, length).map(|it| cell.score(&it));
            let before = (round % 2 == 0).then(run_rival).transpose()?;
            let ours = cell.score(&cell.run_ringwire(length)?);
            pairs.push((ours, before.map_or_else(run_rival, Ok)?));
        }
        let sorted = |value: fn(&(f64, f64)) -> f64| {
            let mut values: Vec<_> = pairs.iter().map(value).collect();
            values.sort_by(f64::total_cmp);
            values
        };
        let [ours, theirs, ratios] =
            [sorted(|it| it.0), sorted(|it| it.1), sorted(|it| it.0 / it.1)];
        let (middle, last) = (rounds / 2, rounds - 1);
        println!(
            "| {} | {} | {} | {} | {:.2} ({:.2} to {:.2}) |",
            cell.name(),
            cell.show(ours[middle]),
            rival.name(),
            cell.show(theirs[middle]),
            ratios[middle],
            ratios[0],
            ratios[last],
        );
    }
    Ok(())
}
