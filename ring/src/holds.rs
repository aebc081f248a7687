//! Messages that outlive the reader's next call, released by any thread in any order.
//!
//! One bit per eight bytes marks where each held message starts. The bits are private, because
//! anything in the ring could be forged by a payload. Whoever changes a bit then moves
//! `holds_start` up to the first that is still set.
#![allow(unsafe_code)]

use std::ops::{Deref, Range};
use std::sync::Arc;

use ringwire_sync::{Ordering, fence, model_has_failed};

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

    /// # Safety
    ///
    /// The caller is the consumer, the bytes have arrived, and `start` is its `taken` and a multiple
    /// of eight. It goes on from after them.
    #[inline]
    pub(crate) unsafe fn hold(self: &Arc<Self>, start: u64, len: usize) -> HeldBytes {
        let end = start + len as u64;
        self.marks.set_range(start..start + 8);
        // Release pairs with the Acquire in `advance`, which so sees the mark.
        self.ring.storage.control().release.0.holds_end.store(end, Ordering::Release);
        self.advance();
        HeldBytes { holds: self.clone(), start, len }
    }

    #[inline]
    fn release(&self, start: u64) {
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
        first > start
            && ringwire_sync::fetch_max(&release.holds_start, first, Ordering::Release) < first
    }
}

/// Bytes that are kept in a ring until they are dropped, by any thread and in any order.
#[derive(Debug)]
pub struct HeldBytes {
    holds: Arc<Holds>,
    start: u64,
    len: usize,
}

impl HeldBytes {
    /// Their positions.
    #[inline]
    pub fn range(&self) -> Range<u64> {
        self.start..self.start + self.len as u64
    }
}

impl Deref for HeldBytes {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        // SAFETY: they had arrived, and their mark protects them until `self` drops.
        unsafe { self.holds.ring.storage.bytes(self.start, self.len) }
    }
}

impl Drop for HeldBytes {
    #[inline]
    fn drop(&mut self) {
        if !model_has_failed() {
            self.holds.ring.storage.note_read(self.start, self.len);
            self.holds.release(self.start);
        }
    }
}
