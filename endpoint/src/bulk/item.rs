//! What two exchanges say to each other. `docs/formats.md` gives the bytes.

use ringwire_ring::Fault;
use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::AccessError;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Kind {
    /// Send me `len` bytes from `offset` of grant `target`.
    Read = 1,
    /// Likewise, of the transfer at position `target`.
    Fetch,
    /// Likewise, of your operation `target`, which is a `Propose`.
    Pull,
    /// The next `len` bytes for `operation` follow in this frame.
    Data,
    /// They follow by themselves, after this frame, whose last item this is.
    Announce,
    /// Put the `len` bytes that follow at `offset` of grant `target`.
    Write,
    /// Likewise, but `Pull` the bytes.
    Propose,
    /// `operation` is over, and `code` says how. A read that succeeds ends with its data instead.
    Outcome,
    /// I have done with the transfer at position `target`.
    Release,
    /// A device can reach the `len` bytes of grant `target` at address `offset` with key
    /// `operation`, for writing if `code` is 1.
    Expose,
    /// Stop using that.
    Recall,
    /// I have stopped.
    Recalled,
}

const KINDS: [Kind; 12] = {
    use Kind::*;
    [Read, Fetch, Pull, Data, Announce, Write, Propose, Outcome, Release, Expose, Recall, Recalled]
};

const OUTCOMES: [Result<(), AccessError>; 6] = [
    Ok(()),
    Err(AccessError::Stale),
    Err(AccessError::Range),
    Err(AccessError::Right),
    Err(AccessError::Failed(Fault::LingerExpired)),
    Err(AccessError::Failed(Fault::Resources)),
];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Item {
    pub(super) kind: Kind,
    pub(super) code: u32,
    pub(super) operation: u64,
    pub(super) target: u64,
    pub(super) offset: u64,
    pub(super) len: u64,
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Encoded([U32; 2], [U64; 4]);

impl Item {
    pub(super) const SIZE: usize = size_of::<Encoded>();

    pub(super) fn about(kind: Kind, target: u64) -> Self {
        Self { kind, code: 0, operation: 0, target, offset: 0, len: 0 }
    }

    pub(super) fn outcome(operation: u64, outcome: Result<(), AccessError>) -> Self {
        let code =
            OUTCOMES.iter().position(|known| *known == outcome).expect("it has a code") as u32;
        Self { code, operation, ..Self::about(Kind::Outcome, 0) }
    }

    pub(super) fn to_outcome(self) -> Result<Result<(), AccessError>, Fault> {
        OUTCOMES.get(self.code as usize).copied().ok_or(Fault::Corrupt)
    }

    pub(super) fn encode(&self) -> [u8; Self::SIZE] {
        let words = [self.operation, self.target, self.offset, self.len].map(U64::new);
        zerocopy::transmute!(Encoded([self.kind as u32, self.code].map(U32::new), words))
    }

    /// Copies an item off the front of `bytes`.
    pub(super) fn decode(bytes: &mut &[u8]) -> Result<Self, Fault> {
        let (Encoded(small, words), rest) =
            Encoded::read_from_prefix(bytes).map_err(|_| Fault::Corrupt)?;
        *bytes = rest;
        let ([kind, code], [operation, target, offset, len]) =
            (small.map(U32::get), words.map(U64::get));
        let kind = *KINDS.get(kind.wrapping_sub(1) as usize).ok_or(Fault::Corrupt)?;
        Ok(Self { kind, code, operation, target, offset, len })
    }
}
