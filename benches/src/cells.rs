//! What is compared with what.

use anyhow::Result;
use clap::ValueEnum;
use ringwire_cli::bench::{Link, Mode, Target};
use ringwire_cli::harness::{self, Duplex, Follower, Job, Length, Measurement, Test, cores, pin};
use ringwire_cli::show_size;

use crate::bare_ring::BareRing;
use crate::bare_socket::BareSocket;
use crate::libfabric::Libfabric;

pub struct Cell {
    link: Link,
    pub job: Job,
    pub rivals: &'static [Rival],
}

pub fn all() -> Vec<Cell> {
    let mut cells = Vec::new();
    for link in [Link::Local, Link::Tcp] {
        let rivals: &[_] = if link == Link::Local {
            &[Rival::BareRing]
        } else {
            &[Rival::BareSocket, Rival::Libfabric]
        };
        cells.push(Cell { link, job: Job { test: Test::Latency, size: 64 }, rivals });
        for size in [64, 4 << 10, 64 << 10, 1 << 20] {
            cells.push(Cell { link, job: Job { test: Test::Rate, size }, rivals });
        }
    }
    for (test, size) in
        [(Test::Pool, 64), (Test::Pool, 64 << 10), (Test::Handoff, 64), (Test::Handoff, 64 << 10)]
    {
        cells.push(Cell { link: Link::Local, job: Job { test, size }, rivals: &[Rival::Mimalloc] });
    }
    for test in [Test::Read, Test::Write] {
        cells.push(Cell {
            link: Link::Tcp,
            job: Job { test, size: 4 << 10 },
            rivals: &[Rival::Libfabric],
        });
    }
    for test in [Test::Read, Test::Write, Test::Transfer] {
        cells.push(Cell {
            link: Link::Tcp,
            job: Job { test, size: 1 << 20 },
            rivals: &[Rival::BareSocket],
        });
    }
    cells
}

impl Cell {
    pub fn name(&self) -> String {
        format!("{:?} {:?}, ", self.link, self.job.test).to_lowercase() + &show_size(self.job.size)
    }

    pub fn run_ringwire(&self, length: Length) -> Result<Measurement> {
        Target::on(self.link, None)?.measure(self.job, Mode::Poll, length)
    }

    pub fn score(&self, measurement: &Measurement) -> f64 {
        if self.job.test == Test::Latency { measurement.one_way_ns() } else { measurement.rate() }
    }

    pub fn show(&self, score: f64) -> String {
        match self.job.test {
            Test::Latency => format!("{score:.0} ns"),
            Test::Pool | Test::Handoff => format!("{:.1} ns", 1e9 / score),
            _ if self.job.size < 1024 => format!("{:.2} M/s", score / 1e6),
            _ => format!("{:.2} GB/s", score * self.job.size as f64 / 1e9),
        }
    }
}

#[derive(Clone, Copy, Debug, ValueEnum)]
pub enum Rival {
    BareRing,
    BareSocket,
    Libfabric,
    Mimalloc,
}

/// A rival that connects two processes.
pub trait Contender: Duplex + Sized {
    /// Announces an address and waits for the leader.
    fn accept(job: Job) -> Result<Self>;
    fn connect(address: &str, job: Job) -> Result<Self>;

    /// One that has only messages streams them, in place of any other way of moving bytes.
    fn lead(&mut self, job: Job, length: Length) -> Result<Measurement> {
        harness::lead(self, as_messages(job), length)
    }

    fn follow(&mut self, job: Job) -> Result<()> {
        harness::follow(self, as_messages(job))
    }
}

fn as_messages(job: Job) -> Job {
    if job.test == Test::Latency { job } else { Job { test: Test::Rate, ..job } }
}

macro_rules! dispatch {
    ($rival:expr, $function:ident($($argument:expr),*), $alone:expr) => {
        match $rival {
            Rival::BareRing => $function::<BareRing>($($argument),*),
            Rival::BareSocket => $function::<BareSocket>($($argument),*),
            Rival::Libfabric => $function::<Libfabric>($($argument),*),
            Rival::Mimalloc => $alone,
        }
    };
}

impl Rival {
    pub fn name(self) -> String {
        self.to_possible_value().expect("none is hidden").get_name().into()
    }

    pub fn lead(self, job: Job, length: Length) -> Result<Measurement> {
        fn lead<C: Contender>(name: &str, job: Job, length: Length) -> Result<Measurement> {
            let (test, size) = (format!("{:?}", job.test), job.size.to_string());
            let follower = Follower::start(&["follow", name, &test, &size])?;
            let mut contender = C::connect(&follower.address, job)?;
            let measurement = contender.lead(job, length)?;
            follower.finish().map(|()| measurement)
        }
        pin(cores()[0])?;
        dispatch!(self, lead(&self.name(), job, length), crate::allocator::run(job, length))
    }

    pub fn follow(self, job: Job) -> Result<()> {
        fn follow<C: Contender>(job: Job) -> Result<()> {
            C::accept(job)?.follow(job)
        }
        dispatch!(self, follow(job), anyhow::bail!("{self:?} runs in one process"))
    }
}

/// Spins until `ready` has something, and fails rather than outlive a dead peer.
#[inline(always)]
pub fn spin<T>(mut ready: impl FnMut() -> Result<Option<T>>) -> Result<T> {
    let mut began = None;
    for spins in 1u64.. {
        if let Some(outcome) = ready()? {
            return Ok(outcome);
        }
        std::hint::spin_loop();
        if spins % (1 << 16) == 0
            && began.get_or_insert_with(std::time::Instant::now).elapsed().as_secs() > 20
        {
            break;
        }
    }
    anyhow::bail!("the other process has been silent for 20 s")
}
