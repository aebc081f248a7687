//! Who holds a pool's memory.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use super::{Inner, Slab};

/// What has a buffer that the application has handed over.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Holder {
    /// A transfer, read or write that has not finished.
    Operation,
    /// A grant that has not been revoked.
    Grant,
}

/// Bytes by `Holder`. They are only figures, so nothing is ordered by them.
pub(super) type Tallies = [AtomicUsize; 2];

/// Counts bytes towards a [`Holder`] until it drops.
pub struct Tally {
    pool: Arc<Inner>,
    holder: Holder,
    len: usize,
}

impl Tally {
    pub(crate) fn new(slab: &Slab, holder: Holder, len: usize) -> Self {
        #[allow(unsafe_code)]
        // SAFETY: the caller has one of the slab's blocks.
        let pool = unsafe { slab.pool() };
        pool.tallies[holder as usize].fetch_add(len, Ordering::Relaxed);
        Self { pool, holder, len }
    }
}

impl Drop for Tally {
    fn drop(&mut self) {
        self.pool.tallies[self.holder as usize].fetch_sub(self.len, Ordering::Relaxed);
    }
}

/// A pool's memory at one moment, in bytes.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Usage {
    /// The most that `rings` and `arenas` may come to.
    pub budget: usize,
    /// Channels' rings.
    pub rings: usize,
    /// Mapped for buffers: those taken, those cached, and free memory.
    pub arenas: usize,
    /// The capacity of the buffers that are out, with the application or handed over by it.
    pub taken: usize,
    /// Handed over to unfinished transfers, reads and writes. Shared bytes count each time.
    pub in_operations: usize,
    /// Exposed by grants. Shared bytes count each time.
    pub granted: usize,
    /// Free buffers in threads' caches, which any thread that runs short can have.
    pub cached: usize,
    /// The size classes that have memory.
    pub classes: Vec<ClassUsage>,
}

/// The buffers of one size, counted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ClassUsage {
    /// Their capacity.
    pub size: usize,
    /// Out of the pool.
    pub taken: usize,
    /// In threads' caches.
    pub cached: usize,
    /// Free for any thread.
    pub free: usize,
}

impl Usage {
    /// Records the figures as the gauge `ringwire_pool_bytes`, labelled `pool=name` and by `use`.
    #[cfg(feature = "metrics")]
    pub fn export(&self, name: &str) {
        let Self { budget, rings, arenas, taken, in_operations, granted, cached, .. } = *self;
        let uses = ["budget", "rings", "arenas", "taken", "in_operations", "granted", "cached"];
        for (label, bytes) in
            uses.into_iter().zip([budget, rings, arenas, taken, in_operations, granted, cached])
        {
            metrics::gauge!("ringwire_pool_bytes", "pool" => name.to_owned(), "use" => label)
                .set(bytes as f64);
        }
    }

    pub(super) fn new(
        budget: usize,
        rings: usize,
        arenas: usize,
        classes: Vec<ClassUsage>,
        tallies: &Tallies,
    ) -> Self {
        let taken = classes.iter().map(|class| class.taken * class.size).sum();
        let cached = classes.iter().map(|class| class.cached * class.size).sum();
        let [in_operations, granted] =
            tallies.each_ref().map(|bytes| bytes.load(Ordering::Relaxed));
        Self { budget, rings, arenas, taken, in_operations, granted, cached, classes }
    }
}
