//! Messages that outlive the reader's next call, released by any thread in any order.
//!
//! One bit per eight bytes marks where each held message starts. The bits are private, because
//! anything in the ring could be forged by a payload. Whoever changes a bit then moves
//! `holds_start` up to the first that is still set.

use crate::{Ring, Side};
use ringwire_sync::{AtomicU64, Ordering, fence};

const BYTES_PER_WORD: u64 = 64 * 8;

#[derive(Debug)]
pub(crate) struct Holds {
    ring: Ring,
    marks: Box<[AtomicU64]>,
}

impl Holds {
    pub(crate) fn new(ring: Ring) -> Self {
        let words = ring.storage.capacity() / BYTES_PER_WORD;
        Self { ring, marks: (0..words).map(|_| AtomicU64::new(0)).collect() }
    }

    #[inline]
    pub(crate) fn ring(&self) -> &Ring {
        &self.ring
    }

    /// Protects the record from `start` to `end`. Only the reader calls this, and before it
    /// publishes a `taken` past `start`.
    #[inline]
    pub(crate) fn hold(&self, start: u64, end: u64) {
        let (word, bit) = self.mark(start);
        word.fetch_or(bit, Ordering::Relaxed);
        // Release pairs with the Acquire in `advance`, which so sees the mark.
        self.ring.storage.control().release.0.holds_end.store(end, Ordering::Release);
        self.advance();
    }

    #[inline]
    pub(crate) fn release(&self, start: u64) {
        let (word, bit) = self.mark(start);
        // Release pairs with the Acquire in `first_mark`: this thread's reads of the message come
        // before any other thread's advance over it.
        word.fetch_and(!bit, Ordering::Release);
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
            self.first_mark(start.max(end.saturating_sub(self.ring.storage.capacity())), end);
        // Everything before `first` is released for good, so the furthest such answer stands.
        // Release pairs with the Acquire in `Ring::protect_start`, as do earlier ones through it.
        first > start && release.holds_start.fetch_max(first, Ordering::Release) < first
    }

    /// The first held position from `position` on, or `end`.
    fn first_mark(&self, mut position: u64, end: u64) -> u64 {
        while position < end {
            let (word, bit) = self.mark(position);
            let word_start = position - position % BYTES_PER_WORD;
            // Acquire pairs with `release`.
            match word.load(Ordering::Acquire) & !(bit - 1) {
                0 => position = word_start.saturating_add(BYTES_PER_WORD),
                marks => return end.min(word_start + 8 * u64::from(marks.trailing_zeros())),
            }
        }
        end
    }

    #[inline]
    fn mark(&self, position: u64) -> (&AtomicU64, u64) {
        let word = (position / BYTES_PER_WORD) as usize & (self.marks.len() - 1);
        (&self.marks[word], 1 << (position / 8 % 64))
    }
}
