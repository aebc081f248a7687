//! The record format. Users store it, so it never changes; `docs/formats.md` describes it.

pub(crate) const HEADER: usize = 8;
const LEN_BITS: u32 = 29;

/// From this size on, a message is worth aligning to cache lines, and is a burst by itself.
pub(crate) const LARGE: usize = 1024;

/// The largest payload alignment.
pub const ALIGN_MAX: usize = 4096;

/// Kind 0 is never valid, so that zeroed bytes are not a record.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    Message = 1,
    Padding = 2,
    /// Stands for bytes that travel outside the ring.
    Descriptor = 3,
}

/// A record's first eight bytes: length, kind, and a checksum that is zero where none is in use.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Header(pub(crate) u64);

impl Header {
    #[inline(always)]
    pub(crate) fn new(kind: Kind, len: usize) -> Self {
        Self((kind as u64) << LEN_BITS | len as u64)
    }

    #[inline(always)]
    pub(crate) fn len(self) -> usize {
        self.0 as usize & ((1 << LEN_BITS) - 1)
    }

    #[inline(always)]
    pub(crate) fn is(self, kind: Kind) -> bool {
        self.0 as u32 >> LEN_BITS == kind as u32
    }
}

/// The ring bytes that a payload of `len` takes.
#[inline(always)]
pub(crate) fn span(len: usize) -> usize {
    HEADER + ((len + 7) & !7)
}

/// The largest message in a ring of `capacity` bytes of which a wire keeps `slack` for itself.
///
/// Two such records fit at once, so a reader can hold one while it waits for the next.
pub const fn message_size_max(capacity: usize, slack: usize) -> usize {
    ((capacity.saturating_sub(slack) / 2) & !7).saturating_sub(HEADER)
}
