//! The private data of a follower's connection request, and of the leader's answer.

use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::protocol::Extent;

/// The ring from follower to leader, in which only statuses land.
pub(super) const UPSTREAM: Extent = Extent::from_zero(4096);

/// It fits the 36 bytes that verbs carries beside a key's proof.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct Hello {
    pub(super) wish: u8,
    /// See `fingerprint`.
    pub(super) log: [u8; 7],
    pub(super) epoch: U64,
    /// Of the follower's lineage.
    pub(super) digest: U32,
    pub(super) follower: U64,
    pub(super) position: U64,
}

impl Hello {
    pub(super) const FOLLOW: u8 = b'F';
    pub(super) const LEAVE: u8 = b'L';

    /// The start of the SHA-256 of a log's identity.
    pub(super) fn fingerprint(log: u128) -> [u8; 7] {
        *hmac_sha256::Hash::hash(&log.to_le_bytes()).first_chunk().expect("it has 32 bytes")
    }

    pub(super) fn decode(bytes: &[u8]) -> Option<Self> {
        Self::read_from_bytes(bytes)
            .ok()
            .filter(|it| [Self::FOLLOW, Self::LEAVE].contains(&it.wish))
    }
}

/// The first two accept the connection, and the rest reject it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Reply {
    /// The log follows. The number is drawn anew for each run of a leader.
    Records {
        run: u64,
    },
    /// The lineages differ, so the leader's follows instead.
    Lineage,
    Gone {
        oldest: u64,
    },
    /// The follower has more of this epoch than its leader has written.
    Ahead,
    Left,
    /// The leader has as many followers as it can.
    Full,
    /// It cannot take the follower just now.
    Busy,
    /// The follower's number is that of the leader's own.
    Taken,
}

impl Reply {
    pub(super) fn encode(self) -> Vec<u8> {
        let (kind, number) = match self {
            Self::Records { run } => (1, run),
            Self::Lineage => (2, 0),
            Self::Gone { oldest } => (3, oldest),
            Self::Ahead => (4, 0),
            Self::Left => (5, 0),
            Self::Full => (6, 0),
            Self::Busy => (7, 0),
            Self::Taken => (8, 0),
        };
        [&[b'L', kind][..], &number.to_le_bytes()].concat()
    }

    pub(super) fn decode(bytes: &[u8]) -> Option<Self> {
        let number = u64::from_le_bytes(*bytes.last_chunk()?);
        let with_number = [Self::Records { run: number }, Self::Gone { oldest: number }];
        let plain = [Self::Lineage, Self::Ahead, Self::Left, Self::Full, Self::Busy, Self::Taken];
        with_number.into_iter().chain(plain).find(|reply| reply.encode() == bytes)
    }
}
