//! Both ends of a benchmark over a channel, with default settings and one commit per message.

use anyhow::{Context, Result};
use clap::{Args, ValueEnum};
use ringwire::{ActiveEndpoint, Address, Channel, Hints, Receiver, Request, Sender, Wait, Worker};

use super::bulk::{self, Transfers};
use crate::harness::{self, Duplex, Job, Length, Measurement, Test, announce, pin};

pub(super) struct Ends(pub(super) Sender, pub(super) Receiver);

impl From<Channel> for Ends {
    fn from(channel: Channel) -> Self {
        let (sender, receiver) = channel.split();
        Self(sender, receiver)
    }
}

impl Duplex for Ends {
    #[inline(always)]
    fn send(&mut self, len: usize, fill: impl FnOnce(&mut [u8])) -> Result<()> {
        let mut slot = self.0.reserve(len)?;
        fill(&mut slot);
        slot.commit();
        Ok(())
    }

    #[inline(always)]
    fn recv<T>(&mut self, _: usize, read: impl FnOnce(&[u8]) -> T) -> Result<T> {
        Ok(read(&self.1.recv()?))
    }
}

/// How a program uses its channels.
#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Mode {
    /// Each process polls its own worker
    Poll,
    /// Each process has the default worker thread, as with `ringwire::connect`
    Worker,
}

impl Mode {
    /// The worker that this thread must keep, and the hints that choose it.
    fn worker(self) -> Result<(Option<Worker>, Hints)> {
        let worker = (self == Self::Poll).then(Worker::new).transpose()?;
        let hints = Hints { worker: worker.as_ref().map(Worker::handle), ..Hints::default() };
        Ok((worker, hints))
    }
}

fn encode(Job { test, size }: Job, mode: Mode) -> String {
    format!("{test:?} {size} {mode:?}")
}

fn decode(private_data: &[u8]) -> Option<(Job, Mode)> {
    let mut words = str::from_utf8(private_data).ok()?.split(' ');
    let job =
        Job { test: Test::from_str(words.next()?, true).ok()?, size: words.next()?.parse().ok()? };
    Some((job, Mode::from_str(words.next()?, true).ok()?))
}

pub(super) fn lead(address: &str, job: Job, mode: Mode, length: Length) -> Result<Measurement> {
    let (_worker, hints) = mode.worker()?;
    let mut ends =
        Ends::from(ActiveEndpoint::new(address, &hints)?.connect(encode(job, mode).as_bytes())?);
    let measurement = match job.test {
        Test::Read | Test::Write => bulk::access(&mut ends, job, length),
        Test::Transfer => harness::lead(
            &mut Transfers::new(&mut ends, job)?,
            Job { test: Test::Rate, ..job },
            length,
        ),
        _ => harness::lead(&mut ends, job, length),
    }?;
    ends.0.close()?;
    Ok(measurement)
}

/// The arguments of `ringwire serve`.
#[derive(Args, Debug)]
pub struct ServeOptions {
    /// Where to listen; port 0 picks a free one
    url: Address,
    /// The core to run on [default: the second]
    #[arg(long)]
    core: Option<usize>,
    /// Exit after one measurement
    #[arg(long)]
    once: bool,
}

/// Runs `ringwire serve`.
pub fn serve(options: &ServeOptions) -> Result<()> {
    pin(options.core.unwrap_or(harness::cores()[1]))?;
    let listener = ringwire::listen(&options.url)?;
    announce(listener.address());
    if options.once {
        // Its parent connects at once, or has died.
        return follow(listener.next_request(Wait::timeout(std::time::Duration::from_secs(60)))?);
    }
    loop {
        if let Err(error) = follow(listener.next_request(Wait::Forever)?) {
            eprintln!("ringwire: {error:#}");
        }
    }
}

fn follow(request: Request) -> Result<()> {
    let client = request.peer_address().clone();
    let Some((job, mode)) = decode(request.private_data()) else {
        request.reject(b"this is `ringwire serve`, for benchmarks")?;
        anyhow::bail!("{client} did not ask for a benchmark");
    };
    let (_worker, hints) = mode.worker()?;
    let channel = match &hints.worker {
        Some(worker) => ActiveEndpoint::from_request(request, worker)?.accept(&[]),
        None => request.accept(&[]),
    };
    let mut ends = Ends::from(channel?);
    let served = match job.test {
        Test::Read | Test::Write => bulk::grant(&mut ends, job),
        Test::Transfer => {
            harness::follow(&mut Transfers::new(&mut ends, job)?, Job { test: Test::Rate, ..job })
        }
        _ => harness::follow(&mut ends, job),
    };
    served.with_context(|| format!("serving {client}"))
}
