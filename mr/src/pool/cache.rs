//! Each thread's stack of free blocks for each class.
//!
//! A thread that is short of memory raids the others' caches, so none strands the budget. The raider
//! pays for that: it raises a flag, runs the heavy barrier, and takes only slots below the top. An
//! owner lowers the top and then looks at the flag, and only during a raid needs an atomic swap.
#![allow(unsafe_code)]

use std::cell::{Cell, RefCell};
use std::ptr::{self, NonNull};
use std::rc::Rc;
use std::sync::Arc;

use ringwire_sync::{
    AtomicBool, AtomicPtr, AtomicUsize, Ordering, Scope, heavy_barrier, light_barrier, local,
    model_has_failed,
};

use super::slab::{CLASSES, Class, Slab};
use super::{CLOSED, Inner};
use crate::buffer::Home;
use crate::{Buffer, HUGEPAGE_SIZE, MemoryError};

/// loom makes a step of every slot.
const DEPTH_MAX: usize = if cfg!(ringwire_loom) { 2 } else { 64 };

/// The part of a cache that other threads can reach.
pub(super) struct Shelf {
    raided: AtomicBool,
    rows: [Row; CLASSES],
}

/// The slots below `top` hold blocks, or null where a raid took them. The rest mean nothing.
struct Row {
    top: AtomicUsize,
    slots: [AtomicPtr<u8>; DEPTH_MAX],
}

impl Row {
    fn filled(&self) -> impl Iterator<Item = &AtomicPtr<u8>> {
        // Acquire pairs with `Cache::push`, which filled the slots below.
        let top = self.top.load(Ordering::Acquire);
        self.slots[..top].iter().filter(|slot| !slot.load(Ordering::Relaxed).is_null())
    }
}

impl Shelf {
    pub(super) fn count(&self, class: Class) -> usize {
        self.rows[class.index()].filled().count()
    }

    /// Takes every cached block. Raids must not overlap.
    pub(super) fn raid(
        shelves: impl Iterator<Item = Arc<Self>>,
        mut take: impl FnMut(NonNull<u8>),
    ) {
        let stocked: Vec<_> =
            shelves.filter(|it| it.rows.iter().flat_map(Row::filled).next().is_some()).collect();
        if stocked.is_empty() {
            return;
        }
        stocked.iter().for_each(|shelf| shelf.raided.store(true, Ordering::Relaxed));
        // Pairs with `Cache::pop`: an owner that misses the flag has lowered its top by now.
        heavy_barrier(Scope::Process);
        for shelf in stocked {
            shelf.rows.iter().flat_map(Row::filled).filter_map(empty).for_each(&mut take);
            // Release pairs with `Cache::pop`, which so sees the emptied slots.
            shelf.raided.store(false, Ordering::Release);
        }
    }
}

#[cold]
fn empty(slot: &AtomicPtr<u8>) -> Option<NonNull<u8>> {
    // Acquire pairs with `Cache::push`, so the owner's accesses to the block are over.
    NonNull::new(slot.swap(ptr::null_mut(), Ordering::Acquire))
}

/// What only the owner needs of one class.
struct Stack {
    depth: usize,
    /// The slab of the block in each slot.
    slabs: [Cell<NonNull<Slab>>; DEPTH_MAX],
    /// The slab and word at which the last search succeeded.
    cursor: Cell<(usize, usize)>,
}

struct Cache {
    pool: Arc<Inner>,
    shelf: Arc<Shelf>,
    stacks: [Stack; CLASSES],
}

/// A thread's caches, one for each pool that it uses.
#[derive(Default)]
struct Caches(RefCell<Vec<Rc<Cache>>>);

local! {
    static CURRENT: Cell<(*const Inner, *const Cache)> = const { Cell::new((ptr::null(), ptr::null())) };
}
local! {
    static CACHES: Caches = Caches::default();
}

/// This thread's cache for `pool`, if that is the one that it used last. It is valid until the
/// thread next looks for another.
#[inline(always)]
fn current<'a>(pool: *const Inner) -> Option<&'a Cache> {
    let (of, cache) = CURRENT.try_with(Cell::get).ok()?;
    // SAFETY: `CURRENT` is cleared before its cache drops, and the cache keeps its pool's address.
    (of == pool).then(|| unsafe { &*cache })
}

/// This thread's cache for `pool`, or on a thread that is ending, one for the moment.
fn find(pool: &Arc<Inner>) -> Rc<Cache> {
    let kept = CACHES.try_with(|Caches(caches)| {
        let known = caches.borrow().iter().find(|cache| Arc::ptr_eq(&cache.pool, pool)).cloned();
        let cache = known.unwrap_or_else(|| {
            let is_closed =
                |cache: &mut Rc<Cache>| cache.pool.attention.load(Ordering::Relaxed) & CLOSED != 0;
            let closed: Vec<_> = caches.borrow_mut().extract_if(.., is_closed).collect();
            drop(closed);
            let cache = Cache::new(pool);
            caches.borrow_mut().push(cache.clone());
            cache
        });
        CURRENT.with(|current| current.set((Arc::as_ptr(pool), &raw const *cache)));
        cache
    });
    kept.unwrap_or_else(|_| Cache::new(pool))
}

#[inline(always)]
pub(super) fn take(pool: &Arc<Inner>, class: Class) -> Result<Buffer, MemoryError> {
    let (slab, block) = match current(Arc::as_ptr(pool)).and_then(|cache| cache.pop(class)) {
        Some(cached) => cached,
        None => take_slowly(pool, class)?,
    };
    // SAFETY: the block has been claimed, and no one else has it.
    Ok(unsafe { Buffer::new(block, 0, class.size(), Home::Pool(slab)) })
}

#[inline(never)]
fn take_slowly(
    pool: &Arc<Inner>,
    class: Class,
) -> Result<(NonNull<Slab>, NonNull<u8>), MemoryError> {
    let cache = find(pool);
    while cache.top(class) > 0 {
        if let Some(cached) = cache.pop(class) {
            return Ok(cached);
        }
    }
    let refill = || cache.refill(class);
    let taken = match refill() {
        Some(taken) => taken,
        None => pool.with_stock(|stock| stock.supply(pool, class, refill))?,
    };
    // A waiter may have looked while blocks were on their way to this cache.
    pool.freed();
    Ok(taken)
}

/// # Safety
///
/// `block` was taken from `slab`, and the caller gives it up.
#[inline(always)]
pub(crate) unsafe fn put(slab: NonNull<Slab>, block: NonNull<u8>) {
    if model_has_failed() {
        return;
    }
    // SAFETY: the slab, and so its pool, stays while the block is out.
    let Slab { class, pool, .. } = *unsafe { slab.as_ref() };
    match current(pool.as_ptr()) {
        Some(cache) if cache.push(class, slab, block) => Inner::freed(&cache.pool),
        // SAFETY: the caller's promise.
        _ => unsafe { put_slowly(slab, block) },
    }
}

/// # Safety
///
/// As for `put`.
#[inline(never)]
unsafe fn put_slowly(slab: NonNull<Slab>, block: NonNull<u8>) {
    // SAFETY: the slab stays while the block is out.
    let (class, pool) = unsafe { (slab.as_ref().class, slab.as_ref().pool()) };
    let cache = find(&pool);
    while !cache.push(class, slab, block) {
        cache.spill(class, cache.stacks[class.index()].depth / 2);
    }
    pool.freed();
}

impl Cache {
    fn new(pool: &Arc<Inner>) -> Rc<Self> {
        let row = |_| Row {
            top: AtomicUsize::new(0),
            slots: std::array::from_fn(|_| AtomicPtr::new(ptr::null_mut())),
        };
        let shelf =
            Arc::new(Shelf { raided: AtomicBool::new(false), rows: std::array::from_fn(row) });
        ringwire_sync::lock(&pool.stock).add_shelf(&shelf);
        let mut classes = Class::all();
        let stacks = std::array::from_fn(|_| Stack {
            depth: classes
                .next()
                .map_or(0, |class| (2 * HUGEPAGE_SIZE / class.size()).clamp(1, DEPTH_MAX)),
            slabs: std::array::from_fn(|_| Cell::new(NonNull::dangling())),
            cursor: Cell::default(),
        });
        Rc::new(Self { pool: pool.clone(), shelf, stacks })
    }

    #[inline(always)]
    fn top(&self, class: Class) -> usize {
        // Only this thread writes it.
        self.shelf.rows[class.index()].top.load(Ordering::Relaxed)
    }

    /// Empties the top slot, whose block a raid may have taken.
    #[inline(always)]
    fn pop(&self, class: Class) -> Option<(NonNull<Slab>, NonNull<u8>)> {
        let (shelf, top) = (&*self.shelf, self.top(class).wrapping_sub(1));
        let (row, slab) =
            (&shelf.rows[class.index()], self.stacks[class.index()].slabs.get(top)?.get());
        // Release, as in `push`: a raider that reads this value relies on the slots below.
        row.top.store(top, Ordering::Release);
        // This and the Acquire pair with `Shelf::raid`.
        light_barrier();
        let block = match shelf.raided.load(Ordering::Acquire) {
            true => empty(&row.slots[top]),
            false => NonNull::new(row.slots[top].load(Ordering::Relaxed)),
        };
        Some((slab, block?))
    }

    /// Returns whether there was room.
    #[inline(always)]
    fn push(&self, class: Class, slab: NonNull<Slab>, block: NonNull<u8>) -> bool {
        let (stack, row, top) =
            (&self.stacks[class.index()], &self.shelf.rows[class.index()], self.top(class));
        if top >= stack.depth || top >= DEPTH_MAX {
            return false;
        }
        stack.slabs[top].set(slab);
        // These pair with `empty` and with `Row::filled`.
        row.slots[top].store(block.as_ptr(), Ordering::Release);
        row.top.store(top + 1, Ordering::Release);
        true
    }

    /// Claims a block for the caller, and more for an empty stack.
    fn refill(&self, class: Class) -> Option<(NonNull<Slab>, NonNull<u8>)> {
        let stack = &self.stacks[class.index()];
        self.pool.slabs[class.index()].read(|slabs| {
            let words = slabs.first()?.words();
            let (first_slab, first_word) = stack.cursor.get();
            (0..slabs.len() * words).find_map(|step| {
                let place = first_slab * words + first_word + step;
                let (index, word) =
                    ((place >> words.trailing_zeros()) % slabs.len(), place & (words - 1));
                let (slab, mut last) = (NonNull::from(&*slabs[index]), None);
                slabs[index].claim(word, stack.depth.div_ceil(2), |block| {
                    if let Some(earlier) = last.replace(block) {
                        assert!(self.push(class, slab, earlier), "the stack was empty");
                    }
                });
                last.inspect(|_| stack.cursor.set((index, word))).map(|block| (slab, block))
            })
        })
    }

    /// Returns all but `keep` slots' blocks to their slabs, neighbours together.
    fn spill(&self, class: Class, keep: usize) {
        let mut run: Option<(NonNull<Slab>, usize, u64)> = None;
        // SAFETY: these blocks were claimed, and are in no slot any more.
        let release = |(slab, word, bits)| unsafe { Slab::release(slab, word, bits) };
        while self.top(class) > keep {
            let Some((slab, block)) = self.pop(class) else { continue };
            // SAFETY: the slab stays while this block is claimed.
            let (word, bit) = unsafe { slab.as_ref() }.mark(block);
            match &mut run {
                Some((of, at, bits)) if (*of, *at) == (slab, word) => *bits |= bit,
                _ => run.replace((slab, word, bit)).into_iter().for_each(release),
            }
        }
        run.into_iter().for_each(release);
    }
}

impl Drop for Cache {
    fn drop(&mut self) {
        if model_has_failed() {
            return;
        }
        let _ = CURRENT.try_with(|current| {
            if ptr::eq(current.get().1, self) {
                current.set((ptr::null(), ptr::null()));
            }
        });
        Class::all().for_each(|class| self.spill(class, 0));
        self.pool.freed();
    }
}
