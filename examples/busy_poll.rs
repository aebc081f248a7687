//! A thread-per-core server: one pinned worker on each core, and callbacks that answer there.
//!
//! `cargo run --release --example busy_poll [local|tcp]`

mod common;

use anyhow::{Result, ensure};
use ringwire::{CallbackContext, Callbacks, Hints, Listener, Parking, Wait, Worker};
use rustix::thread::{CpuSet, sched_getaffinity};

const CLIENTS: usize = 4;
const NUMBERS: u64 = 100_000;

/// Answers each number with the channel's running total.
fn add_up(total: &CallbackContext<u64>) -> Callbacks {
    Callbacks::default().on_receive(total, |total, messages, sender| {
        // With no room to answer, the rest of the batch is left for the next call.
        while let (Some(message), Ok(mut answer)) = (messages.peek(), sender.try_reserve(8)) {
            *total += message.try_into().map_or(0, u64::from_le_bytes);
            answer.copy_from_slice(&total.to_le_bytes());
            answer.commit();
            messages.next();
        }
    })
}

fn client(address: &ringwire::Address) -> Result<()> {
    let (mut sender, mut receiver) = ringwire::connect(address)?;
    (1..=NUMBERS).try_for_each(|number| sender.send(&number.to_le_bytes()).map(drop))?;
    for number in 1..=NUMBERS {
        ensure!(*receiver.recv()? == (number * (number + 1) / 2).to_le_bytes(), "a wrong total");
    }
    Ok(sender.close()?)
}

fn main() -> Result<()> {
    let allowed = sched_getaffinity(None)?;
    let cores = (0..CpuSet::MAX_CPU).filter(|&core| allowed.is_set(core)).take(CLIENTS);
    let workers = Worker::spawn_group(cores, Parking::Never)?;
    let listener = Listener::bind(
        common::url(),
        &Hints { worker: Some(workers.clone()), ..Hints::default() },
    )?;
    std::thread::scope(|scope| {
        let clients = [(); CLIENTS].map(|()| scope.spawn(|| client(listener.address())));
        let mut channels = Vec::new();
        for _ in 0..CLIENTS {
            let total = CallbackContext::new(0);
            channels.push((
                listener.next_request(Wait::Forever)?.accept(&[])?.serve(add_up(&total)),
                total,
            ));
        }
        clients.into_iter().try_for_each(|client| client.join().expect("a client panicked"))?;
        let totals: Vec<_> = channels.iter().map(|(_, total)| total.with(|total| *total)).collect();
        let spread: Vec<_> = workers.workers().map(|worker| worker.stats().channels).collect();
        println!("totals {totals:?}, with {spread:?} channels on the workers");
        Ok(())
    })
}
