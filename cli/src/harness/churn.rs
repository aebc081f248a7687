//! Times taking memory and giving it back.

use std::hint::black_box;
use std::sync::mpsc;

use anyhow::Result;

use super::{Job, Length, Measurement, Test, cores, measure, pin};

/// Memory crosses between threads in batches, so that the queue's own cost hardly counts.
const BATCH: usize = 256;
const BATCHES: usize = 4;

/// Runs [`Test::Pool`] or [`Test::Handoff`] on whatever `take` returns.
#[inline(always)]
pub fn run<T: Send>(job: Job, length: Length, take: impl Fn() -> Result<T>) -> Result<Measurement> {
    if job.test == Test::Pool {
        let pair = |_| take().map(|taken| _ = black_box(&taken));
        return measure(length, |count| Measurement::of(count, || (0..count).try_for_each(pair)));
    }
    let batch_len = BATCH.min((64 << 20) / job.size.max(1)).max(1);
    let ((hand_over, full), (hand_back, empty)) = (mpsc::channel::<Vec<T>>(), mpsc::channel());
    (0..BATCHES).for_each(|_| _ = hand_back.send(Vec::with_capacity(batch_len)));
    std::thread::scope(|scope| {
        scope.spawn(move || {
            pin(cores()[1])?;
            while let Some(mut batch) = next(&full) {
                batch.clear();
                _ = hand_back.send(batch);
            }
            anyhow::Ok(())
        });
        let hand_off = |len| {
            let mut batch =
                next(&empty).ok_or_else(|| anyhow::anyhow!("the other thread failed"))?;
            (0..len).try_for_each(|_| take().map(|taken| batch.push(taken)))?;
            _ = hand_over.send(batch);
            Ok(())
        };
        let batches = |count: u64| {
            (0..count).step_by(batch_len).map(move |done| (count - done).min(batch_len as u64))
        };
        let measurement = measure(length, |count| {
            Measurement::of(count, || batches(count).try_for_each(hand_off))
        });
        drop(hand_over);
        measurement
    })
}

/// Polls, since a sleep and a wake-up would cost more than a batch does.
fn next<T>(queue: &mpsc::Receiver<T>) -> Option<T> {
    loop {
        match queue.try_recv() {
            Err(mpsc::TryRecvError::Empty) => std::thread::yield_now(),
            next => return next.ok(),
        }
    }
}
