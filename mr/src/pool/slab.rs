//! Size classes, and runs of equal blocks with a bit for each that is free.
#![allow(unsafe_code)]

use std::ptr::NonNull;
use std::sync::{Arc, Weak};

use ringwire_sync::{AtomicU64, Ordering};

use super::Inner;
use crate::{HUGEPAGE_SIZE, Region};

pub(super) const CLASSES: usize = 21;
const SMALLEST_SHIFT: u32 = 6;

/// Blocks of `64 << n` bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Class(u8);

impl Class {
    pub(super) const LARGEST: Self = Self(CLASSES as u8 - 1);

    #[inline(always)]
    pub(super) fn of(size: usize) -> Option<Self> {
        let class = usize::BITS - (size.saturating_sub(1) >> SMALLEST_SHIFT).leading_zeros();
        (class < CLASSES as u32).then_some(Self(class as u8))
    }

    pub(super) fn all() -> impl Iterator<Item = Self> {
        (0..CLASSES as u8).map(Self)
    }

    #[inline(always)]
    pub(super) fn index(self) -> usize {
        // SAFETY: every constructor keeps it so. Saying it spares the hot paths their bounds checks.
        unsafe { std::hint::assert_unchecked(usize::from(self.0) < CLASSES) };
        usize::from(self.0)
    }

    #[inline(always)]
    pub(super) const fn size(self) -> usize {
        1 << (self.0 as u32 + SMALLEST_SHIFT)
    }

    pub(super) fn slab_size(self) -> usize {
        self.size().max(HUGEPAGE_SIZE)
    }
}

/// It owns no memory: the stock keeps that, and this, until every block is free and claimed by it.
/// A thread that finds it in an old table after that finds no free block.
pub(crate) struct Slab {
    pub(super) base: NonNull<u8>,
    pub(super) class: Class,
    /// The stock keeps the pool alive while it has a slab.
    pub(super) pool: NonNull<Inner>,
    pub(crate) region: Weak<Region>,
    pub(crate) region_index: u16,
    free: Box<[AtomicU64]>,
}

// SAFETY: the pointers are to memory that any thread may use, and the bitmap is atomic.
unsafe impl Send for Slab {}
// SAFETY: as for `Send`.
unsafe impl Sync for Slab {}

impl Slab {
    /// Every block is free.
    pub(super) fn new(
        pool: &Arc<Inner>,
        class: Class,
        base: NonNull<u8>,
        region: &Arc<Region>,
        region_index: u16,
    ) -> Self {
        let words = (class.slab_size() / class.size()).div_ceil(64);
        let free = (0..words).map(|_| AtomicU64::new(full_word(class))).collect();
        let pool = NonNull::new(Arc::as_ptr(pool).cast_mut()).expect("an `Arc` is not null");
        Self { base, class, pool, region: Arc::downgrade(region), region_index, free }
    }

    /// # Safety
    ///
    /// One of its blocks is claimed.
    pub(super) unsafe fn pool(&self) -> Arc<Inner> {
        // SAFETY: the pointer is an `Arc`'s, of which the stock then keeps a clone.
        unsafe {
            Arc::increment_strong_count(self.pool.as_ptr());
            Arc::from_raw(self.pool.as_ptr())
        }
    }

    pub(super) fn words(&self) -> usize {
        self.free.len()
    }

    pub(super) fn free_blocks(&self) -> usize {
        self.free.iter().map(|word| word.load(Ordering::Relaxed).count_ones() as usize).sum()
    }

    /// Claims up to `most` of one word's free blocks, and passes them on, highest first.
    #[inline]
    pub(super) fn claim(
        &self,
        word: usize,
        most: usize,
        mut claimed: impl FnMut(NonNull<u8>),
    ) -> bool {
        let mut free = self.free[word].load(Ordering::Relaxed);
        while free != 0 {
            let rest = (0..most.min(64)).fold(free, |rest, _| rest & rest.wrapping_sub(1));
            // Acquire pairs with `release`, so the last user's accesses are over.
            match self.free[word].compare_exchange(free, rest, Ordering::Acquire, Ordering::Relaxed)
            {
                Err(changed) => free = changed,
                Ok(_) => {
                    let mut bits = free & !rest;
                    while let Some(bit) = bits.checked_ilog2() {
                        bits ^= 1 << bit;
                        // SAFETY: a block of this slab.
                        claimed(unsafe {
                            self.base.add((64 * word + bit as usize) * self.class.size())
                        });
                    }
                    return true;
                }
            }
        }
        false
    }

    /// The word and bit of one of its blocks.
    #[inline]
    pub(super) fn mark(&self, block: NonNull<u8>) -> (usize, u64) {
        let index =
            (block.addr().get() - self.base.addr().get()) >> self.class.size().trailing_zeros();
        (index / 64, 1 << (index % 64))
    }

    /// Frees claimed blocks. The slab may be gone as soon as they are free, so it is no reference.
    ///
    /// # Safety
    ///
    /// The caller has claimed the blocks, and gives them up.
    #[inline]
    pub(super) unsafe fn release(slab: NonNull<Self>, word: usize, bits: u64) {
        // SAFETY: the slab stays until the blocks are free. Release pairs with the claims.
        unsafe { &slab.as_ref().free[word] }.fetch_or(bits, Ordering::Release);
    }

    /// Claims every block, or none.
    pub(super) fn claim_all(&self) -> bool {
        let full = full_word(self.class);
        if self.free.iter().any(|word| word.load(Ordering::Relaxed) != full) {
            return false;
        }
        // Acquire as in `claim`, and Release to pass that on if the words go back.
        let claim = |word: &&AtomicU64| {
            word.compare_exchange(full, 0, Ordering::Acquire, Ordering::Relaxed).is_ok()
        };
        let claimed = self.free.iter().take_while(claim).count();
        if claimed < self.free.len() {
            self.free[..claimed].iter().for_each(|word| word.store(full, Ordering::Release));
        }
        claimed == self.free.len()
    }
}

fn full_word(class: Class) -> u64 {
    u64::MAX >> 64usize.saturating_sub(class.slab_size() / class.size())
}
