//! What a leader and a follower can choose.

use std::sync::Arc;
use std::time::Duration;
use std::{fmt, io};

use super::Lineage;
use crate::{Config, Hints};

/// A leader's settings.
#[derive(Clone, Debug)]
pub struct LogConfig {
    /// How many followers must acknowledge a position, the leader's [own](super::Log::follow) among
    /// them.
    pub quorum: usize,
    /// What to do about a follower that holds up a full ring.
    pub laggards: Laggards,
    /// Where to read bytes that have left the ring.
    pub source: Option<Source>,
    /// The worker that runs the log, and how its listeners are opened.
    pub hints: Hints,
    /// The ring, and the connections' timeouts. Followers' rings take the same size.
    pub channel: Config,
}

impl LogConfig {
    /// The most followers that a log keeps track of. Further ones are refused.
    pub const FOLLOWERS_MAX: usize = 1024;

    /// The defaults.
    pub fn with_quorum(quorum: usize) -> Self {
        let laggards = Laggards::DetachAfter(Duration::from_millis(100));
        Self { quorum, laggards, source: None, hints: Hints::default(), channel: Config::default() }
    }
}

/// What a leader does when its ring is full, and only followers outside the quorum need the oldest
/// bytes. Its own follower is always waited for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Laggards {
    /// Detaches those that have been half a ring behind the quorum for this long; 100 ms by default.
    DetachAfter(Duration),
    /// Waits for them, even while they are disconnected, until they leave or are removed.
    Wait,
}

/// Reads a log's stored bytes for a follower that is catching up, on a thread that the log starts
/// for that follower.
#[derive(Clone)]
pub struct Source(pub(super) Arc<ReadAt>);

type ReadAt = dyn Fn(u64, &mut [u8]) -> io::Result<()> + Send + Sync;

impl Source {
    /// `read` fills a buffer with the bytes from a position on, as `FileExt::read_exact_at` does. It
    /// is asked only for bytes from earlier epochs, and those that a quorum has acknowledged, as has
    /// the leader's own follower while there is one.
    /// Address, length and position are multiples of the block size.
    pub fn new(read: impl Fn(u64, &mut [u8]) -> io::Result<()> + Send + Sync + 'static) -> Self {
        Self(Arc::new(read))
    }
}

impl fmt::Debug for Source {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Source").finish_non_exhaustive()
    }
}

/// A follower's settings.
#[derive(Clone, Debug)]
pub struct FollowerConfig {
    /// Names it to the leader. Connections with one number count as one follower.
    pub id: u64,
    /// The lineage that it stored last or, if it has no bytes, one with no epochs.
    pub lineage: Lineage,
    /// The end of the bytes that it has on disk, as [`Scanner::end`](super::Scanner::end) gives it.
    /// This counts as acknowledged. 0 stands for wherever the log starts.
    pub position: u64,
    /// It refuses leaders of earlier epochs, as it may have promised in an election.
    pub epoch_min: u64,
    /// Its worker, and how its connections are opened.
    pub hints: Hints,
    /// Its pool, pages and timeouts.
    pub channel: Config,
}

impl FollowerConfig {
    /// The defaults.
    pub fn new(id: u64, lineage: Lineage, position: u64) -> Self {
        let (hints, channel) = Default::default();
        Self { id, lineage, position, epoch_min: 0, hints, channel }
    }
}
