//! Both ends of a benchmark over a channel, with default settings and one commit per message.

use anyhow::{Context, Result};
use clap::{Args, ValueEnum};
use ringwire::{
    ActiveEndpoint, Address, Channel, Hints, Listener, Receiver, Request, Sender, Wait, Worker,
};

use crate::harness::{self, Duplex, Job, Length, Measurement, Test, announce, pin};

struct Ends(Sender, Receiver);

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

fn encode(Job { test, size }: Job) -> String {
    format!("{test:?} {size}")
}

fn decode(private_data: &[u8]) -> Option<Job> {
    let (test, size) = str::from_utf8(private_data).ok()?.split_once(' ')?;
    Some(Job { test: Test::from_str(test, true).ok()?, size: size.parse().ok()? })
}

pub(super) fn lead(address: &str, job: Job, length: Length) -> Result<Measurement> {
    let worker = Worker::new()?;
    let hints = Hints { worker: Some(worker.handle()), ..Hints::default() };
    let mut ends =
        Ends::from(ActiveEndpoint::new(address, &hints)?.connect(encode(job).as_bytes())?);
    let measurement = harness::lead(&mut ends, job, length)?;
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
    let worker = Worker::new()?;
    let hints = Hints { worker: Some(worker.handle()), ..Hints::default() };
    let listener = Listener::bind(&options.url, &hints)?;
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
    let Some(job) = decode(request.private_data()) else {
        request.reject(b"this is `ringwire serve`, for benchmarks")?;
        anyhow::bail!("{client} did not ask for a benchmark");
    };
    harness::follow(&mut Ends::from(request.accept(&[])?), job)
        .with_context(|| format!("serving {client}"))
}
