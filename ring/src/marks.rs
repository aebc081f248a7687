//! One private bit for each eight bytes of a ring.

use std::ops::Range;

use ringwire_sync::{AtomicU64, Ordering};

const BYTES_PER_WORD: u64 = 64 * 8;

/// Every change is a Release and every look an Acquire, so whoever sees a mark change sees what
/// was done to the bytes before it.
#[derive(Debug)]
pub(crate) struct Marks(Box<[AtomicU64]>);

impl Marks {
    pub(crate) fn new(capacity: usize) -> Self {
        Self((0..capacity as u64 / BYTES_PER_WORD).map(|_| AtomicU64::new(0)).collect())
    }

    /// The word that has `position`, and its bit's number there.
    #[inline(always)]
    fn place(&self, position: u64) -> (&AtomicU64, u32) {
        (
            &self.0[(position / BYTES_PER_WORD) as usize & (self.0.len() - 1)],
            (position / 8 % 64) as u32,
        )
    }

    /// The marks from `position` to the end of its word, lowest first.
    #[inline(always)]
    fn from(&self, position: u64) -> u64 {
        let (word, bit) = self.place(position);
        word.load(Ordering::Acquire) >> bit
    }

    #[inline(always)]
    pub(crate) fn is_set(&self, position: u64) -> bool {
        self.from(position) & 1 == 1
    }

    /// Sets the first word last, so that whoever sees its marks sees them all.
    #[inline]
    pub(crate) fn set_range(&self, Range { start, mut end }: Range<u64>) {
        while end > start {
            let first = start.max((end - 1) / BYTES_PER_WORD * BYTES_PER_WORD);
            let (word, bit) = self.place(first);
            word.fetch_or(u64::MAX >> (64 - (end - first) / 8) << bit, Ordering::Release);
            end = first;
        }
    }

    /// Clears `count` marks, from 1 to the end of the word.
    #[inline]
    pub(crate) fn clear(&self, position: u64, count: u32) {
        let (word, bit) = self.place(position);
        word.fetch_and(!(u64::MAX >> (64 - count) << bit), Ordering::Release);
    }

    /// Clears the unbroken run of marks at `position`, and returns its end.
    pub(crate) fn clear_run(&self, mut position: u64) -> u64 {
        loop {
            let count = self.from(position).trailing_ones();
            if count == 0 {
                return position;
            }
            self.clear(position, count);
            position += 8 * u64::from(count);
        }
    }

    /// The first marked position from `position` on, or `end`.
    pub(crate) fn first(&self, mut position: u64, end: u64) -> u64 {
        while position < end {
            match self.from(position) {
                0 => {
                    position = (position - position % BYTES_PER_WORD).saturating_add(BYTES_PER_WORD)
                }
                marks => {
                    return end
                        .min(position - position % 8 + 8 * u64::from(marks.trailing_zeros()));
                }
            }
        }
        end
    }
}
