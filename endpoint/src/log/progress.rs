//! What a log's worker shows the application.

use std::collections::VecDeque;
use std::future::poll_fn;
use std::task::Poll;

use ringwire_sync::{AtomicU64, Mutex, Ordering, Wakers, is_spinning, lock};

use super::LogError;
use crate::Error;

/// Beyond this many unread events, the oldest is dropped.
const EVENTS_MAX: usize = 1024;

/// A follower, as its leader sees it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct FollowerStatus {
    /// Its number.
    pub id: u64,
    /// How far it has acknowledged. That counts in any state.
    pub acknowledged: u64,
    /// How it is being served.
    pub state: FollowerState,
}

/// How a follower is being served.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FollowerState {
    /// From the ring.
    Live,
    /// From the log's source.
    CatchingUp,
    /// Not at all, but the ring keeps its bytes for it.
    Disconnected,
    /// Not at all.
    Detached,
}

/// Something that happened to a log's follower, which it names.
#[derive(Debug)]
#[non_exhaustive]
pub enum LogEvent {
    /// It has connected, for the first time or again.
    Joined(u64),
    /// It has gone over from the source to the ring.
    CaughtUp(u64),
    /// Its connection has ended.
    Disconnected(u64),
    /// It held up a full ring. It can connect again, and catch up from the source.
    Detached(u64),
    /// It has left, or has been removed.
    Left(u64),
    /// It could not be served, or knows that this leader is stale.
    Failed(u64, LogError),
}

#[derive(Debug, Default)]
pub(super) struct Board {
    /// The furthest first.
    pub(super) followers: Vec<FollowerStatus>,
    pub(super) events: VecDeque<LogEvent>,
    pub(super) is_over: bool,
}

#[derive(Debug, Default)]
pub(super) struct Progress {
    pub(super) board: Mutex<Board>,
    /// Only a figure: no bytes are read on the strength of it. The lock orders it before a wake-up.
    quorum: AtomicU64,
    waiters: Wakers,
}

impl Progress {
    #[inline]
    pub(super) fn quorum(&self) -> u64 {
        self.quorum.load(Ordering::Relaxed)
    }

    pub(super) fn raise_quorum(&self, position: u64) {
        self.quorum.fetch_max(position, Ordering::Relaxed);
    }

    pub(super) fn change<T>(&self, change: impl FnOnce(&mut Board) -> T) -> T {
        let outcome = change(&mut lock(&self.board));
        self.waiters.wake_all();
        outcome
    }

    pub(super) fn report(&self, event: LogEvent) {
        match &event {
            LogEvent::Failed(follower, error) => {
                tracing::warn!(follower, "a follower failed: {error}")
            }
            LogEvent::Detached(follower) => {
                tracing::warn!(follower, "a lagging follower was detached")
            }
            event => tracing::debug!(?event, "a log's followers changed"),
        }
        self.change(|board| {
            board.events.drain(..board.events.len().saturating_sub(EVENTS_MAX - 1));
            board.events.push_back(event);
        });
    }

    /// Waits until `look` finds something.
    pub(super) async fn until<T>(
        &self,
        mut look: impl FnMut(&mut Board) -> Option<T>,
    ) -> Result<T, LogError> {
        poll_fn(|context| {
            let mut board = lock(&self.board);
            match look(&mut board) {
                Some(found) => return Poll::Ready(Ok(found)),
                None if board.is_over => return Poll::Ready(Err(Error::WorkerStopped.into())),
                None if is_spinning(context.waker()) => {}
                None => self.waiters.register(context.waker()),
            }
            Poll::Pending
        })
        .await
    }
}
