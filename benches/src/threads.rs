//! Queues between threads, each with 4 MiB for messages of 64 bytes.

use std::sync::Arc;

use anyhow::Result;
use crossbeam_queue::ArrayQueue;
use ringwire::ring::{Reader, SharedWriter, Writer, records};
use ringwire_cli::harness::crowd::{self, Collect, Post};
use ringwire_cli::harness::{Job, Length, Measurement, cores, measure, pin};

const BYTES: usize = 4 << 20;
type Message = [u8; 64];

struct End<T>(T);

fn run(
    mut posts: Vec<impl Post + Send>,
    mut source: impl Collect,
    job: Job,
    length: Length,
) -> Result<Measurement> {
    pin(cores()[1])?;
    let mut consume = |count| crowd::consume(&mut source, job.size, job.producers, count);
    measure(length, |count| {
        Measurement::of(count, || crowd::produce(&mut posts, job.size, count, || consume(count)))
    })
}

pub fn ringwire(job: Job, length: Length) -> Result<Measurement> {
    let (writer, reader) = records(BYTES)?;
    if job.producers == 1 {
        return run(vec![End(writer)], End(reader), job, length);
    }
    run(
        std::iter::repeat_n(writer.into_shared(), job.producers).map(End).collect(),
        End(reader),
        job,
        length,
    )
}

pub fn rtrb(job: Job, length: Length) -> Result<Measurement> {
    let (producer, consumer) = rtrb::RingBuffer::new(BYTES / 64);
    run(vec![End(producer)], End(consumer), job, length)
}

pub fn array_queue(job: Job, length: Length) -> Result<Measurement> {
    let queue = Arc::new(ArrayQueue::new(BYTES / 64));
    run(
        std::iter::repeat_n(queue.clone(), job.producers).map(End).collect(),
        End(queue),
        job,
        length,
    )
}

/// Retries with crossbeam's back-off, which spins and then yields.
#[inline(always)]
fn retry<T>(mut attempt: impl FnMut() -> Option<T>) -> T {
    let backoff = crossbeam_utils::Backoff::new();
    loop {
        match attempt() {
            Some(outcome) => return outcome,
            None => backoff.snooze(),
        }
    }
}

macro_rules! in_place {
    ($($writer:ty),*) => {$(
        impl Post for End<$writer> {
            #[inline(always)]
            fn post(&mut self, len: usize, fill: impl FnOnce(&mut [u8])) -> Result<()> {
                let mut slot = self.0.reserve(len)?;
                fill(&mut slot);
                slot.commit();
                Ok(())
            }
        }
    )*};
}
in_place!(Writer, SharedWriter);

impl Collect for End<Reader> {
    #[inline(always)]
    fn collect<T>(&mut self, read: impl FnOnce(&[u8]) -> T) -> Result<T> {
        Ok(read(&self.0.recv()?))
    }
}

macro_rules! by_value {
    ($producer:ty, $consumer:ty, $popped:expr) => {
        impl Post for End<$producer> {
            #[inline(always)]
            fn post(&mut self, _: usize, fill: impl FnOnce(&mut [u8])) -> Result<()> {
                let mut message = [0; 64];
                fill(&mut message);
                retry(|| self.0.push(message).ok());
                Ok(())
            }
        }

        impl Collect for End<$consumer> {
            #[inline(always)]
            fn collect<T>(&mut self, read: impl FnOnce(&[u8]) -> T) -> Result<T> {
                let message: Message = retry(|| $popped(self.0.pop()));
                Ok(read(&message))
            }
        }
    };
}
by_value!(rtrb::Producer<Message>, rtrb::Consumer<Message>, Result::ok);
by_value!(Arc<ArrayQueue<Message>>, Arc<ArrayQueue<Message>>, std::convert::identity);
