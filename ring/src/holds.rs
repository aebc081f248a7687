//! Messages that outlive the reader's next call, released by any thread in any order.
//!
//! One bit per eight bytes marks where each held message starts. The bits are private, because
//! anything in the ring could be forged by a payload. Whoever changes a bit then moves
//! `holds_start` up to the first that is still set.

use ringwire_sync::{Ordering, fence};

use crate::marks::Marks;
use crate::{Ring, Side};

#[derive(Debug)]
pub(crate) struct Holds {
    ring: Ring,
    marks: Marks,
}

impl Holds {
    pub(crate) fn new(ring: Ring) -> Self {
        Self { marks: Marks::new(ring.capacity()), ring }
    }

    #[inline]
    pub(crate) fn ring(&self) -> &Ring {
        &self.ring
    }

    /// Protects the record from `start` to `end`. Only the reader calls this, and before it
    /// publishes a `taken` past `start`.
    #[inline]
    pub(crate) fn hold(&self, start: u64, end: u64) {
        self.marks.set_range(start..start + 8);
        // Release pairs with the Acquire in `advance`, which so sees the mark.
        self.ring.storage.control().release.0.holds_end.store(end, Ordering::Release);
        self.advance();
    }

    #[inline]
    pub(crate) fn release(&self, start: u64) {
        // This thread's reads of the message come before any other thread's advance over it.
        self.marks.clear(start, 1);
        if self.advance() {
            self.ring.notify(Side::Producer);
        }
    }

    /// Returns whether `holds_start` moved.
    fn advance(&self) -> bool {
        // Pairs with itself: of two threads that change marks at once, one sees both changes.
        fence(Ordering::SeqCst);
        let release = &self.ring.storage.control().release.0;
        let start = release.holds_start.load(Ordering::Relaxed);
        // Acquire pairs with `hold`.
        let end = release.holds_end.load(Ordering::Acquire);
        let first =
            self.marks.first(start.max(end.saturating_sub(self.ring.storage.capacity())), end);
        // Everything before `first` is released for good, so the furthest such answer stands.
        // Release pairs with the Acquire in `Ring::protect_start`, as do earlier ones through it.
        first > start && release.holds_start.fetch_max(first, Ordering::Release) < first
    }
}
