//! What is compared with what.

use anyhow::Result;
use clap::ValueEnum;
use ringwire_cli::bench::{Link, Style, Target};
use ringwire_cli::harness::{self, Duplex, Follower, Job, Length, Measurement, Test, cores, pin};
use ringwire_cli::show_size;

use crate::bare_ring::BareRing;
use crate::bare_socket::BareSocket;
use crate::libfabric::Libfabric;
use crate::{allocator, sendto, threads};

pub struct Cell {
    /// `None` is within one process, or multicast.
    link: Option<Link>,
    pub job: Job,
    style: Style,
    pub rivals: Vec<Rival>,
}

pub fn all() -> Vec<Cell> {
    use Rival::*;
    use Test::*;
    let cell = |link, test, size, rivals: &[_]| Cell {
        link,
        job: Job::new(test, size),
        style: Style::PLAIN,
        rivals: rivals.to_vec(),
    };
    let (tcp, mut cells) = (Some(Link::Tcp), Vec::new());
    for (link, rivals) in [(Some(Link::Local), &[BareRing][..]), (tcp, &[BareSocket, Libfabric])] {
        cells.push(cell(link, Latency, 64, rivals));
        cells.extend([64, 4 << 10, 64 << 10, 1 << 20].map(|size| cell(link, Rate, size, rivals)));
    }
    for test in [Pool, Handoff] {
        cells.extend([64, 64 << 10].map(|size| cell(None, test, size, &[Mimalloc])));
    }
    cells.extend([Read, Write].map(|test| cell(tcp, test, 4 << 10, &[Libfabric])));
    cells.extend([Read, Write, Transfer].map(|test| cell(tcp, test, 1 << 20, &[BareSocket])));
    for (producers, rival) in [(1, Rtrb), (2, ArrayQueue), (8, ArrayQueue)] {
        cells.push(Cell {
            job: Job { producers, ..Job::new(Rate, 64) },
            ..cell(None, Rate, 64, &[rival])
        });
    }
    #[cfg(feature = "peers")]
    for &mode in ringwire_cli::bench::Mode::value_variants() {
        cells.push(Cell { style: Style { mode, channels: 1 }, ..cell(tcp, Rate, 64, &[Zeromq]) });
    }
    for (link, test) in
        [Link::Local, Link::Tcp].into_iter().flat_map(|link| [(link, Latency), (link, Rate)])
    {
        cells.push(Cell {
            style: Style { channels: 1001, ..Style::PLAIN },
            ..cell(Some(link), test, 64, &[Alone])
        });
    }
    for link in [Link::Local, Link::Tcp].map(Some) {
        cells.extend([64, 4 << 10].map(|size| cell(link, Replicate, size, &[Channel])));
        #[cfg(feature = "peers")]
        cells.push(Cell {
            job: Job { followers: 3, quorum: 2, ..Job::new(Replicate, 128) },
            ..cell(link, Replicate, 128, &[Tokio, Zeromq])
        });
    }
    cells.extend([RdmLatency, Rdm].map(|test| cell(tcp, test, 64, &[Libfabric])));
    cells.push(cell(None, Multicast, 64, &[Sendto]));
    cells
}

impl Cell {
    pub fn name(&self) -> String {
        let other = if self.job.test == Test::Multicast { "udp" } else { "threads" };
        let link = self.link.map_or(other.into(), |link| format!("{link:?}"));
        let mut name =
            format!("{link} {}, ", self.job.test.name()).to_lowercase() + &show_size(self.job.size);
        if self.style.mode != Style::PLAIN.mode {
            name += &format!(", {:?}", self.style.mode).to_lowercase();
        }
        for (count, what) in [
            (self.job.producers, "producers"),
            (self.style.channels, "channels"),
            (self.job.followers, "followers"),
        ] {
            name.extend((count > 1).then(|| format!(", {count} {what}")));
        }
        name
    }

    pub fn run_ringwire(&self, length: Length) -> Result<Measurement> {
        self.run_in(self.style, length)
    }

    fn run_in(&self, style: Style, length: Length) -> Result<Measurement> {
        match (self.link, self.job.test) {
            (None, Test::Rate) => threads::ringwire(self.job, length),
            (link, _) => {
                Target::on(link.unwrap_or(Link::Local), None)?.measure(self.job, style, length)
            }
        }
    }

    pub fn score(&self, measurement: &Measurement) -> f64 {
        if self.job.test.is_latency() { measurement.one_way_ns() } else { measurement.rate() }
    }

    pub fn show(&self, score: f64) -> String {
        match self.job.test {
            Test::Latency | Test::RdmLatency => format!("{score:.0} ns"),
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
    Sendto,
    Mimalloc,
    Rtrb,
    ArrayQueue,
    #[cfg(feature = "peers")]
    Zeromq,
    #[cfg(feature = "peers")]
    Tokio,
    /// A plain channel of ringwire's
    Channel,
    /// ringwire itself, with one channel
    Alone,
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

pub fn as_messages(job: Job) -> Job {
    if job.test.is_latency() { job } else { Job { test: Test::Rate, ..job } }
}

macro_rules! dispatch {
    ($rival:expr, $function:ident($($argument:expr),*), $alone:expr) => {
        match $rival {
            Rival::BareRing => $function::<BareRing>($($argument),*),
            Rival::BareSocket => $function::<BareSocket>($($argument),*),
            Rival::Libfabric => $function::<Libfabric>($($argument),*),
            #[cfg(feature = "peers")]
            Rival::Zeromq => $function::<crate::zeromq::ZeroMq>($($argument),*),
            _ => $alone,
        }
    };
}

impl Rival {
    pub fn name(self) -> String {
        self.to_possible_value().expect("none is hidden").get_name().into()
    }

    pub fn lead(self, cell: &Cell, length: Length) -> Result<Measurement> {
        fn start(name: &str, job: Job) -> Result<Follower> {
            Follower::start(&["follow", name, &job.test.name(), &job.size.to_string()])
        }
        fn lead<C: Contender>(name: &str, job: Job, length: Length) -> Result<Measurement> {
            let follower = start(name, job)?;
            let mut contender = C::connect(&follower.address, job)?;
            let measurement = contender.lead(job, length)?;
            follower.finish().map(|()| measurement)
        }
        pin(cores()[0])?;
        let job = cell.job;
        #[cfg(feature = "peers")]
        if job.followers > 1 {
            return crate::replicas::lead(self, job, length);
        }
        let in_process = || match self {
            Self::Channel => Target::on(cell.link.unwrap_or(Link::Local), None)?.measure(
                as_messages(job),
                cell.style,
                length,
            ),
            Self::Sendto => sendto::lead(start(&self.name(), job)?, job, length),
            Self::Mimalloc => allocator::run(job, length),
            Self::Rtrb => threads::rtrb(job, length),
            Self::ArrayQueue => threads::array_queue(job, length),
            _ => cell.run_in(Style::PLAIN, length),
        };
        dispatch!(self, lead(&self.name(), job, length), in_process())
    }

    pub fn follow(self, job: Job) -> Result<()> {
        fn follow<C: Contender>(job: Job) -> Result<()> {
            C::accept(job)?.follow(job)
        }
        #[cfg(feature = "peers")]
        if job.test == Test::Replicate {
            return crate::replicas::follow(self, job);
        }
        if job.test == Test::Multicast {
            return sendto::follow(job);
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
