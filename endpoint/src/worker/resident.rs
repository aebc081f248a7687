//! What a worker serves.

use std::time::Instant;

use ringwire_ring::Ring;

use super::Link;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Step {
    Idle,
    /// Only heartbeats and the like, which are no reason to stay awake.
    Tended,
    Worked,
    Closed,
}

/// A connection, or anything else that lives on a worker's thread.
pub(crate) trait Resident {
    /// Does what there is to do. `now` may be stale, which only delays timers; set deadlines from
    /// the clock.
    fn step(&mut self, now: Instant) -> Step;

    /// Has its rings wake it, and returns a private one whose barrier is needed before its next step.
    fn arm(&mut self) -> Option<Ring>;

    /// When it must be stepped, even if nothing happens.
    fn deadline(&self) -> Option<Instant>;

    /// The worker is stopping, or its owner has gone, so it must close within a bounded time.
    /// Returns whether that is news.
    fn stop(&mut self) -> bool;

    /// Whether it has a queue of its own to poll. It is then stepped for as long as the worker is
    /// awake, and armed only before a sleep.
    fn is_polled(&self) -> bool {
        false
    }

    /// Whether it gives links bytes to send, and so must close before they are stopped.
    fn feeds_links(&self) -> bool {
        false
    }

    /// Follows [`Step::Closed`].
    fn close(self: Box<Self>) {}

    fn as_link(&mut self) -> Option<&mut Link> {
        None
    }
}
