//! The record format. Users store it, so it never changes; `docs/formats.md` describes it.
#![allow(unsafe_code)]

use std::ptr::NonNull;

use crate::SendError;

pub(crate) const HEADER: usize = 8;
const LEN_BITS: u32 = 29;

/// From this size on, a message is worth aligning to cache lines, and is a burst by itself.
pub(crate) const LARGE: usize = 1024;
const CACHE_LINE: usize = 64;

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
    pub(crate) const fn new(kind: Kind, len: usize) -> Self {
        Self((kind as u64) << LEN_BITS | len as u64)
    }

    /// # Safety
    ///
    /// `record` is the start of a record that the caller may write.
    #[inline(always)]
    pub(crate) unsafe fn write(self, record: NonNull<u8>) {
        // SAFETY: the caller's promise; records are aligned.
        unsafe { record.cast().write(self.0.to_le()) }
    }

    /// Makes a message of `reserved` bytes one of `len`, with a zeroed tail.
    ///
    /// # Safety
    ///
    /// As for `write`.
    #[inline]
    pub(crate) unsafe fn shorten(record: NonNull<u8>, reserved: usize, len: usize) {
        assert!(len <= reserved, "committed {len} bytes of a slot of {reserved}");
        // SAFETY: the shorter record lies within the longer.
        unsafe {
            record.add(HEADER + len).write_bytes(0, span(len) - HEADER - len);
            Self::new(Kind::Message, len).write(record);
        }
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

/// A record that can fit a ring, wherever it starts.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Shape {
    pub(crate) len: usize,
    align: usize,
}

impl Shape {
    /// `staged` bytes come before it in its batch.
    #[inline(always)]
    pub(crate) fn new(
        len: usize,
        align: usize,
        staged: usize,
        len_max: usize,
    ) -> Result<Self, SendError> {
        if !align.is_power_of_two() || align > ALIGN_MAX {
            return Err(SendError::Alignment(align));
        }
        // The worst padding counts, so that the limit does not depend on the position.
        let overhead = staged + align.saturating_sub(HEADER);
        if len > len_max || overhead > len_max - len {
            return Err(SendError::TooLarge { len, limit: len_max.saturating_sub(overhead) });
        }
        // A large payload is much quicker to write and read in whole cache lines.
        let is_worth_aligning = len >= LARGE && staged + len + CACHE_LINE <= len_max;
        Ok(Self { len, align: if is_worth_aligning { align.max(CACHE_LINE) } else { align } })
    }

    /// The padding that it needs if it would otherwise start at `position`.
    #[inline(always)]
    pub(crate) fn padding(self, position: u64) -> usize {
        if self.align > HEADER {
            (position as usize + HEADER).wrapping_neg() & (self.align - 1)
        } else {
            0
        }
    }
}

/// The largest message in a ring of `capacity` bytes of which a wire keeps `slack` for itself.
///
/// Two such records fit at once, so a reader can hold one while it waits for the next.
pub const fn message_size_max(capacity: usize, slack: usize) -> usize {
    ((capacity.saturating_sub(slack) / 2) & !7).saturating_sub(HEADER)
}
