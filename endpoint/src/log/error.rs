use std::io;

use ringwire_sync::Interrupted;

use crate::Error;

/// Why a log or a follower could not do something.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum LogError {
    /// The wait ended first.
    #[error("the wait ended first; allow longer, or check that enough of the log's members are up")]
    TimedOut,
    /// The leader has closed the log, and the follower has had all that it was sent.
    #[error("the leader has closed the log")]
    Ended,
    /// The follower has bytes that the leader's history does not.
    #[error(
        "this follower's log differs from the leader's after position {truncate_to}; finish its \
         writes, truncate it there, and follow again from that position"
    )]
    Diverged {
        /// The end of what both have in common.
        truncate_to: u64,
    },
    /// The leader should not have been chosen: it lacks bytes that had a quorum.
    #[error(
        "the leader's log differs after position {leader}, but a quorum had {quorum}; stop that \
         leader, and choose one that has those bytes"
    )]
    LacksQuorum {
        /// The end of what the leader and this follower have in common.
        leader: u64,
        /// The quorum's position, as this follower last heard it.
        quorum: u64,
    },
    /// The leader no longer has the bytes that a follower needs.
    #[error(
        "position {position} is gone from the leader, whose oldest is {oldest}; give the log a \
         `Source`, or restore the follower from a snapshot"
    )]
    Gone {
        /// Where the follower wanted to go on.
        position: u64,
        /// The oldest position in the leader's ring.
        oldest: u64,
    },
    /// The log's [`Source`](super::Source) failed.
    #[error("the log's source could not read position {position}: {cause}")]
    Source {
        /// Where it was asked to read.
        position: u64,
        /// What it said.
        cause: io::Error,
    },
    /// The leader's identity, block size or use of checksums is not the follower's.
    #[error("the leader has {theirs}, and this follower {ours}; check the address and the lineage")]
    OtherLog {
        /// The follower's.
        ours: String,
        /// The leader's.
        theirs: String,
    },
    /// The leader has been superseded.
    #[error("the leader is of epoch {leader}, but epoch {known} has begun; follow its leader")]
    StaleLeader {
        /// The leader's epoch.
        leader: u64,
        /// The latest that the follower knows of.
        known: u64,
    },
    /// Two leaders, or two runs of one, have used one epoch.
    #[error("epoch {0} has been led twice; have each run of a leader begin a new epoch")]
    EpochReused(u64),
    /// The follower has bytes that cannot be compared with the leader's.
    #[error(
        "this follower's lineage has no epoch in common with the leader's; pass the lineage that \
         was stored with its bytes, or restore it from a snapshot"
    )]
    Unrelated,
    /// A record failed its check, and was not delivered.
    #[error(
        "the record at position {0} is damaged, or too large for the leader's ring; receive again \
         to have it sent again, and if that fails check the leader's files"
    )]
    Corrupt(u64),
    /// A follower acknowledged what it has not been given.
    #[error("cannot acknowledge position {position}: only {received} has been received")]
    NotReceived {
        /// The position given.
        position: u64,
        /// The end of the last batch.
        received: u64,
    },
    /// A setting is wrong, a connection could not be set up, or the worker has stopped.
    #[error(transparent)]
    Setup(#[from] Error),
}

impl LogError {
    pub(super) fn setting(problem: impl Into<String>) -> Self {
        Error::Setting(problem.into()).into()
    }
}

impl From<Interrupted> for LogError {
    fn from(interrupted: Interrupted) -> Self {
        match interrupted {
            Interrupted::WouldDeadlock => Error::WouldDeadlock.into(),
            Interrupted::WouldBlock | Interrupted::TimedOut => Self::TimedOut,
        }
    }
}
