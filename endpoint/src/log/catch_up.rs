//! Reading a log's source for one follower, off the worker's thread.

use std::io;
use std::panic::{AssertUnwindSafe, catch_unwind};

use ringwire_ring::Wait;

use super::feed::Outflow;
use super::{LogError, Source};
use crate::worker::reply::{self, Reply};

const READ_MAX: usize = 1 << 20;

/// Gives the outflow back, unless its follower has gone.
pub(super) type Reading = Reply<(Outflow, Result<(), LogError>)>;

/// Fills `outflow` from `source`, up to `target`.
pub(super) fn read(source: Source, mut outflow: Outflow, target: u64) -> Reading {
    let (responder, reading) = reply::pair();
    let run = move || {
        let producer = &mut outflow.0;
        let piece = READ_MAX.min(producer.ring().capacity() / 8);
        while producer.committed() < target {
            let position = producer.committed();
            let len = piece.min((target - position) as usize);
            if producer.wait_for_room(len, Wait::Forever).is_err() {
                return;
            }
            let read = AssertUnwindSafe(|| source.0(position, &mut producer.space()[..len]));
            if let Err(cause) =
                catch_unwind(read).unwrap_or_else(|_| Err(io::Error::other("it panicked")))
            {
                return responder.answer((outflow, Err(LogError::Source { position, cause })));
            }
            producer.commit(len);
        }
        responder.answer((outflow, Ok(())));
    };
    if let Err(error) = std::thread::Builder::new().name("ringwire-source".into()).spawn(run) {
        tracing::warn!("no thread could be started to read a log's source: {error}");
    }
    reading
}
