//! One connection of one follower, and where its bytes come from.

use std::io::Write;
use std::mem;
use std::pin::Pin;
use std::task::{Context, Poll, Waker};

use ringwire_ring::{Consumer, Fanout, Fault, Gauge, Producer, Ring};

use super::catch_up::{self, Reading};
use super::{LogError, Source};
use crate::{ActiveEndpoint, Error};

/// The most that one step copies for one follower.
const COPY_MAX: usize = 512 << 10;

/// A ring that the leader fills for one follower. Only the log's close ends it cleanly.
pub(super) struct Outflow(pub(super) Producer);

impl Drop for Outflow {
    fn drop(&mut self) {
        if !ringwire_sync::model_has_failed() {
            self.0.finish(Err(Fault::PeerLost));
        }
    }
}

pub(super) enum Supply {
    /// The wire, or the leader's own follower, reads the log's ring itself.
    Tap,
    /// It has reached the log's ring. A shared ring is copied to; a carried one is left to empty,
    /// and then gives way to a tap.
    Level(Outflow),
    /// It may need bytes that have left the ring.
    Behind(Outflow),
    Reading(Reading),
}

pub(super) struct Connection {
    pub(super) endpoint: ActiveEndpoint,
    pub(super) _upstream: Consumer,
}

pub(super) type Opening = Pin<Box<dyn Future<Output = Result<Connection, Error>>>>;

pub(super) enum Line {
    Own,
    Opening(Opening),
    Open(Box<Connection>),
}

/// What a step brought.
#[derive(Debug)]
pub(super) enum News {
    Nothing,
    Moved,
    Joined,
    CaughtUp,
    Ended(Option<LogError>),
}

/// Dropping it hangs up, unless it has been finished.
pub(super) struct Feed {
    /// The ring that the follower, or the wire to it, reads.
    pub(super) ring: Ring,
    supply: Supply,
    line: Line,
    is_finished: bool,
}

impl Feed {
    pub(super) fn new(ring: Ring, supply: Supply, line: Line) -> Self {
        Self { ring, supply, line, is_finished: false }
    }

    pub(super) fn is_own(&self) -> bool {
        matches!(self.line, Line::Own)
    }

    pub(super) fn is_catching_up(&self) -> bool {
        matches!(self.supply, Supply::Behind(_) | Supply::Reading(_))
    }

    /// Whether it still needs the worker in order to get the bytes up to `position`.
    pub(super) fn is_owed(&self, position: u64) -> bool {
        matches!(&self.supply, Supply::Level(outflow) if outflow.0.committed() < position)
    }

    /// Takes the answers of the handshake and of the source.
    pub(super) fn hear(&mut self, waker: &Waker) -> News {
        let context = &mut Context::from_waker(waker);
        if let Supply::Reading(reading) = &mut self.supply {
            match Pin::new(reading).poll(context) {
                Poll::Pending => {}
                Poll::Ready(Some((outflow, Ok(())))) => self.supply = Supply::Behind(outflow),
                Poll::Ready(other) => return News::Ended(other.and_then(|(_, read)| read.err())),
            }
        }
        let Line::Opening(opening) = &mut self.line else { return News::Nothing };
        match opening.as_mut().poll(context) {
            Poll::Pending => News::Nothing,
            Poll::Ready(Ok(connection)) => {
                self.line = Line::Open(Box::new(connection));
                News::Joined
            }
            Poll::Ready(Err(Error::Unreachable { .. } | Error::TimedOut)) => News::Ended(None),
            Poll::Ready(Err(error)) => News::Ended(Some(error.into())),
        }
    }

    /// Moves bytes that a tap does not. `is_kept` says whether the ring keeps its bytes for it.
    #[inline]
    pub(super) fn supply(
        &mut self,
        fanout: &mut Fanout,
        source: Option<&Source>,
        is_kept: bool,
        waker: &Waker,
    ) -> News {
        let oldest = fanout.protect_start();
        match &mut self.supply {
            Supply::Level(Outflow(producer)) if producer.ring().is_shared() => {
                let Some(bytes) = fanout.bytes_from(producer.committed()) else {
                    return News::Ended(None);
                };
                copy(&bytes[..bytes.len().min(COPY_MAX)], producer)
            }
            Supply::Level(Outflow(producer))
                if self.ring.protect_start() == producer.committed() =>
            {
                let position = producer.committed();
                self.go_over_to_tap(fanout, position)
            }
            Supply::Behind(Outflow(producer)) => {
                let missing = oldest.saturating_sub(producer.committed());
                if !is_kept && missing < fanout.ring().capacity() as u64 / 8 {
                    return News::Nothing;
                }
                let Supply::Behind(outflow) = mem::replace(&mut self.supply, Supply::Tap) else {
                    unreachable!()
                };
                let Some(source) = source.filter(|_| missing > 0) else {
                    self.supply = Supply::Level(outflow);
                    return News::CaughtUp;
                };
                self.supply = Supply::Reading(catch_up::read(source.clone(), outflow, oldest));
                // So that the reading is polled.
                waker.wake_by_ref();
                News::Moved
            }
            _ => News::Nothing,
        }
    }

    fn go_over_to_tap(&mut self, fanout: &mut Fanout, position: u64) -> News {
        let Line::Open(connection) = &self.line else { return News::Nothing };
        let (Some(tap), Supply::Level(outflow)) =
            (fanout.tap(position), mem::replace(&mut self.supply, Supply::Tap))
        else {
            return News::Ended(None);
        };
        tap.ring().raise(Gauge::Quorum, self.ring.gauge(Gauge::Quorum));
        self.ring = tap.ring().clone();
        connection.endpoint.on_link(move |link| {
            link.into_iter().zip([tap]).for_each(|(link, tap)| link.redirect(tap));
            drop(outflow);
        });
        News::Moved
    }

    /// Lets the connection deliver what it has been given, and then end with `ending`.
    pub(super) fn finish(&mut self, ending: Result<(), Fault>) {
        if let Supply::Level(outflow) = &mut self.supply {
            outflow.0.finish(ending);
        }
        self.is_finished = !self.is_catching_up();
    }
}

#[inline]
fn copy(bytes: &[u8], producer: &mut Producer) -> News {
    if producer.room() < bytes.len() {
        producer.refresh();
    }
    match producer.space().write(bytes) {
        Ok(len @ 1..) => {
            producer.commit(len);
            News::Moved
        }
        _ => News::Nothing,
    }
}

impl Drop for Feed {
    fn drop(&mut self) {
        if self.is_finished || ringwire_sync::model_has_failed() {
            return;
        }
        self.ring.fail(Fault::PeerLost);
        if let Line::Open(connection) = &self.line {
            // Only closing the endpoint takes bytes in flight back from the provider.
            connection.endpoint.on_link(|link| link.into_iter().for_each(|link| link.abort()));
        }
    }
}
