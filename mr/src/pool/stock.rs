//! The pool's arenas and budget: everything that needs its lock.
#![allow(unsafe_code)]

use std::collections::BTreeMap;
use std::ptr::NonNull;
use std::sync::{Arc, Weak};

use super::cache::Shelf;
use super::slab::{Class, Slab};
use super::{ClassUsage, Inner, PoolConfig, Usage};
use crate::{Access, Arena, HUGEPAGE_SIZE as CHUNK, Memory, MemoryError, Placement, Region};

/// Arenas grow with the pool up to this, since one buffer can keep a whole arena mapped.
const GROWTH_MAX: usize = 16 << 20;
/// The largest fixed buffer that io_uring takes.
const FIXED_ARENA_MAX: usize = 1 << 30;

struct Mapped {
    region: Arc<Region>,
    index: u16,
    /// Whether each chunk is outside any slab.
    free: Vec<bool>,
}

pub(super) struct Stock {
    config: PoolConfig,
    arenas: BTreeMap<u16, Mapped>,
    arena_bytes: usize,
    ring_bytes: usize,
    /// By address.
    slabs: BTreeMap<NonNull<u8>, Arc<Slab>>,
    shelves: Vec<Weak<Shelf>>,
    indices: slab::Slab<()>,
    /// Set while there are slabs, whose buffers point at the pool.
    keep_alive: Option<Arc<Inner>>,
    pub(super) retired: Retired,
}

/// To be dropped once the lock has been released.
#[derive(Default)]
pub(super) struct Retired(Vec<Arc<Region>>, Option<Arc<Inner>>);

// SAFETY: the pointers are only keys.
unsafe impl Send for Stock {}

impl Stock {
    pub(super) fn new(config: PoolConfig) -> Self {
        let (arenas, slabs, shelves, indices, retired) = Default::default();
        Self {
            config,
            arenas,
            arena_bytes: 0,
            ring_bytes: 0,
            slabs,
            shelves,
            indices,
            keep_alive: None,
            retired,
        }
    }

    pub(super) fn map_fixed(&mut self, pool: &Inner) -> Result<(), MemoryError> {
        let Some(size) = self.config.fixed else { return Ok(()) };
        let max = self.config.budget / CHUNK * CHUNK;
        if size > max {
            return Err(MemoryError::Size { size, min: 0, max });
        }
        while self.arena_bytes < size {
            self.map(pool, (size - self.arena_bytes).next_multiple_of(CHUNK).min(FIXED_ARENA_MAX))?;
        }
        Ok(())
    }

    pub(super) fn add_shelf(&mut self, shelf: &Arc<Shelf>) {
        self.shelves.retain(|shelf| shelf.strong_count() > 0);
        self.shelves.push(Arc::downgrade(shelf));
    }

    /// Finds memory for `class`, cheapest remedy first, until `claim` gets a block.
    pub(super) fn supply<T>(
        &mut self,
        pool: &Arc<Inner>,
        class: Class,
        claim: impl Fn() -> Option<T>,
    ) -> Result<T, MemoryError> {
        let size = class.slab_size();
        let most = self.config.fixed.map_or(self.config.budget, |_| self.arena_bytes);
        if size > most {
            return Err(MemoryError::OverBudget { size, budget: most });
        }
        let mut remedy = 0;
        loop {
            if let Some(claimed) = claim() {
                return Ok(claimed);
            } else if self.carve(pool, class) {
                continue;
            }
            match remedy {
                0 => self.reclaim(pool),
                1 => self.grow(pool, size)?,
                2 => self.steal(),
                3 => self.reclaim(pool),
                4 => _ = self.unmap_idle(pool),
                5 => self.grow(pool, size)?,
                _ => return Err(self.exhausted(class.size())),
            }
            remedy += 1;
        }
    }

    fn exhausted(&self, size: usize) -> MemoryError {
        MemoryError::Exhausted {
            size,
            budget: self.config.budget,
            rings: self.ring_bytes,
            arenas: self.arena_bytes,
        }
    }

    fn unspent(&self) -> usize {
        self.config.budget - self.arena_bytes - self.ring_bytes
    }

    /// Makes a slab of the first run of free chunks that is long enough. Runs are aligned to their
    /// length, so that one does not spoil two.
    fn carve(&mut self, pool: &Arc<Inner>, class: Class) -> bool {
        let chunks = class.slab_size() / CHUNK;
        let run = |arena: &Mapped| {
            Some(chunks * arena.free.chunks_exact(chunks).position(|run| !run.contains(&false))?)
        };
        let Some((first, arena)) =
            self.arenas.values_mut().find_map(|arena| Some((run(arena)?, arena)))
        else {
            return false;
        };
        arena.free[first..first + chunks].fill(false);
        // SAFETY: a chunk of the arena.
        let base = unsafe { arena.region.span().cast::<u8>().add(first * CHUNK) };
        let slab = Arc::new(Slab::new(pool, class, base, &arena.region, arena.index));
        self.slabs.insert(base, slab.clone());
        self.keep_alive.get_or_insert_with(|| pool.clone());
        pool.slabs[class.index()].update(|slabs| slabs.push(slab));
        true
    }

    fn grow(&mut self, pool: &Inner, size: usize) -> Result<(), MemoryError> {
        if self.config.fixed.is_some() || size > self.unspent() {
            return Ok(());
        }
        let ample = self.arena_bytes.min(GROWTH_MAX).min(self.unspent() / 4) / size * size;
        self.map(pool, ample.max(size))
    }

    fn map(&mut self, pool: &Inner, size: usize) -> Result<(), MemoryError> {
        let arena = Arc::new(Arena::new(
            size,
            Placement { pages: self.config.pages, node: self.config.node },
        )?);
        let index = self.take_index().ok_or_else(|| self.exhausted(size))?;
        let region = Region::new(arena.span(), Access::all(), Some(arena));
        pool.list_region(index, region.span());
        self.arenas.insert(index, Mapped { region, index, free: vec![true; size / CHUNK] });
        self.arena_bytes += size;
        Ok(())
    }

    fn take_index(&mut self) -> Option<u16> {
        u16::try_from(self.indices.vacant_key()).ok().inspect(|_| _ = self.indices.insert(()))
    }

    fn free_index(&mut self, pool: &Inner, index: u16) {
        self.indices.remove(index.into());
        pool.regions.update(|regions| regions.retain(|region| region.index != index));
    }

    /// Returns every thread's cached blocks to their slabs.
    fn steal(&mut self) {
        Shelf::raid(self.shelves.iter().filter_map(Weak::upgrade), |block| {
            let (_, slab) = self.slabs.range(..=block).next_back().expect("a block has a slab");
            let (word, bit) = slab.mark(block);
            // SAFETY: the cache had claimed the block, and has lost it to us.
            unsafe { Slab::release(NonNull::from(&**slab), word, bit) };
        });
    }

    /// Turns the slabs that have no block out into free chunks.
    fn reclaim(&mut self, pool: &Inner) {
        let mut changed = Vec::new();
        self.slabs.retain(|&base, slab| {
            let idle = slab.claim_all();
            if idle {
                let arena = self.arenas.get_mut(&slab.region_index).expect("a slab has an arena");
                let first = (base.addr().get() - arena.region.span().addr().get()) / CHUNK;
                arena.free[first..][..slab.class.slab_size() / CHUNK].fill(true);
                changed.push(slab.class);
            }
            !idle
        });
        for class in Class::all().filter(|class| changed.contains(class)) {
            pool.slabs[class.index()]
                .update(|slabs| slabs.retain(|slab| self.slabs.contains_key(&slab.base)));
        }
        if self.slabs.is_empty() {
            self.retired.1 = self.keep_alive.take().or(self.retired.1.take());
        }
    }

    fn unmap_idle(&mut self, pool: &Inner) -> usize {
        let is_idle = |arena: &&Mapped| self.config.fixed.is_none() && !arena.free.contains(&false);
        let idle: Vec<_> = self.arenas.values().filter(is_idle).map(|arena| arena.index).collect();
        let before = self.arena_bytes;
        for index in idle {
            let arena = self.arenas.remove(&index).expect("it was just listed");
            self.arena_bytes -= arena.region.span().len();
            self.retired.0.push(arena.region);
            self.free_index(pool, index);
        }
        before - self.arena_bytes
    }

    pub(super) fn trim(&mut self, pool: &Inner) -> usize {
        self.steal();
        self.reclaim(pool);
        self.unmap_idle(pool)
    }

    /// The last handle has gone, so even a fixed pool gives back what it can.
    pub(super) fn dissolve(&mut self, pool: &Inner) {
        self.config.fixed = None;
        self.trim(pool);
    }

    /// Returns the ring's index. Only a fixed-size pool lists its rings.
    pub(super) fn admit_ring(
        &mut self,
        pool: &Inner,
        size: usize,
    ) -> Result<Option<u16>, MemoryError> {
        if size > self.unspent() {
            self.trim(pool);
        }
        if size > self.unspent() {
            return Err(self.exhausted(size));
        }
        self.ring_bytes += size;
        Ok(self.config.fixed.and_then(|_| self.take_index()))
    }

    pub(super) fn dismiss_ring(&mut self, pool: &Inner, size: usize, index: Option<u16>) {
        self.ring_bytes -= size;
        index.into_iter().for_each(|index| self.free_index(pool, index));
    }

    pub(super) fn usage(&self, pool: &Inner) -> Usage {
        let shelves: Vec<_> = self.shelves.iter().filter_map(Weak::upgrade).collect();
        let of_class = |class: Class| {
            let slabs = self.slabs.values().filter(|slab| slab.class == class);
            let blocks = slabs.clone().count() * (class.slab_size() / class.size());
            let free: usize = slabs.map(|slab| slab.free_blocks()).sum();
            let cached: usize = shelves.iter().map(|shelf| shelf.count(class)).sum();
            let taken = blocks.saturating_sub(free + cached);
            (blocks > 0).then_some(ClassUsage { size: class.size(), taken, cached, free })
        };
        let classes = Class::all().filter_map(of_class).collect();
        Usage::new(self.config.budget, self.ring_bytes, self.arena_bytes, classes, &pool.tallies)
    }
}
