//! Many threads writing records into one ring.
//!
//! A thread claims its bytes by advancing `reserved`. If its record is then the oldest unpublished
//! one, it publishes it, and any finished ones after it; if not, it marks it finished and leaves.
//! While no thread has lately finished out of turn, the claim is a record's only locked operation.
//! The marks are private, since a payload from the last lap could look like anything.
#![allow(unsafe_code)]

use std::ops::{Deref, DerefMut, Range};
use std::ptr::NonNull;
use std::sync::{Arc, OnceLock};
use std::task::{Poll, Waker};

use ringwire_sync::{
    AtomicU64, AtomicUsize, Ordering, Scope, fence, heavy_barrier, light_barrier, model_has_failed,
    thread_driver,
};

use crate::marks::Marks;
use crate::record::{HEADER, Header, Kind, Shape, span};
use crate::storage::Line;
use crate::{Fault, Gauge, Producer, Ring, Seal, SendError, Side, Wait};

/// Set in `turn` while a thread publishes records that others have finished.
const TAKEN: u64 = 1;
/// Each claim waits for the thread's earlier stores, so the lines that they go to must be at hand.
/// They are fetched early, and again in case the reader's own prefetching has taken them back.
const PREFETCH: [u64; 2] = [8192, 1024];
/// For how many records of its own size a thread that finishes out of turn asks for fences.
const FENCED_RECORDS: u64 = 4096;
/// With this many records behind it, the oldest is taken to have lost its core.
const STALLED_RECORDS: u64 = 16;
const PAUSES_MIN: u32 = 128;
const PAUSES_MAX: u32 = 512;

#[derive(Debug)]
struct Claims {
    reserved: AtomicU64,
    /// `protect_start + capacity`, as last seen.
    limit: AtomicU64,
    /// The start of the oldest unpublished record.
    turn: AtomicU64,
    /// Whoever passes the turn to a position up to this one must fence. Further on, no thread has
    /// finished out of turn, so none needs it.
    fences_asked: AtomicU64,
    /// A value of `fences_asked` that every thread is known to heed.
    fences_heeded: AtomicU64,
}

#[derive(Debug)]
struct Shared {
    claims: Line<Claims>,
    /// Every eight bytes of each record that is finished and unpublished.
    finished: Marks,
    len_max: usize,
    stride: u64,
    seal: Option<Seal>,
    block_size: u64,
    /// A record that crosses a multiple of this starts a new group.
    group_size: u64,
    fault: OnceLock<Fault>,
    /// Ends the stream when the last clone drops.
    producer: Producer,
}

/// Writes messages into a ring from many threads at once, in place and with no lock.
///
/// Messages are read in the order in which they were reserved. One that is never committed holds
/// back those after it until its slot drops. The stream ends when the last clone drops.
#[derive(Clone, Debug)]
pub struct SharedWriter(Arc<Shared>, Share);

/// Counts the clones of a writer, where loom can see it.
#[derive(Debug)]
struct Share(Arc<AtomicUsize>);

impl Clone for Share {
    fn clone(&self) -> Self {
        self.0.fetch_add(1, Ordering::Relaxed);
        Self(self.0.clone())
    }
}

impl Drop for Share {
    fn drop(&mut self) {
        if !model_has_failed() {
            // Release pairs with `reserve_mut`.
            self.0.fetch_sub(1, Ordering::Release);
        }
    }
}

impl SharedWriter {
    pub(crate) fn new(
        producer: Producer,
        len_max: usize,
        stride: usize,
        seal: Option<Seal>,
        block_size: usize,
    ) -> Self {
        if producer.ring().has_ended(Side::Producer) {
            // Nothing that is written after the end would be read.
            producer.ring().end(Side::Consumer, Ok(()));
        }
        let [reserved, turn] = [producer.committed(); 2].map(AtomicU64::new);
        let [limit, fences_asked, fences_heeded] = [0; 3].map(AtomicU64::new);
        let claims = Line(Claims { reserved, limit, turn, fences_asked, fences_heeded });
        let finished = Marks::new(producer.ring().capacity());
        let group_size =
            if block_size > HEADER { producer.ring().capacity() as u64 / 8 } else { u64::MAX };
        let shared = Shared {
            claims,
            finished,
            len_max,
            stride: stride.next_power_of_two() as u64,
            seal,
            block_size: block_size as u64,
            group_size,
            fault: OnceLock::new(),
            producer,
        };
        Self(Arc::new(shared), Share(Arc::new(AtomicUsize::new(1))))
    }

    /// The ring.
    #[inline]
    pub fn ring(&self) -> &Ring {
        self.0.producer.ring()
    }

    /// The largest message.
    pub fn message_size_max(&self) -> usize {
        self.0.len_max
    }

    /// The position after the last message that any thread has reserved.
    pub fn reserved(&self) -> u64 {
        self.0.claims.0.reserved.load(Ordering::Relaxed)
    }

    /// Waits for room for a message of `len` bytes.
    #[inline]
    pub fn reserve(&self, len: usize) -> Result<SharedSlot<'_>, SendError> {
        self.reserve_aligned(len, 1, Wait::Forever)
    }

    /// Like [`reserve`](Self::reserve), but fails with [`SendError::Full`] instead of waiting.
    #[inline]
    pub fn try_reserve(&self, len: usize) -> Result<SharedSlot<'_>, SendError> {
        self.reserve_aligned(len, 1, Wait::Never)
    }

    /// Like [`Writer::reserve_aligned`](crate::Writer::reserve_aligned).
    #[inline(always)]
    pub fn reserve_aligned(
        &self,
        len: usize,
        align: usize,
        wait: Wait,
    ) -> Result<SharedSlot<'_>, SendError> {
        self.reserve_as(false, len, align, wait)
    }

    /// Like [`reserve`](Self::reserve), and with no locked operation while there is no other clone.
    #[inline(always)]
    pub fn reserve_mut(&mut self, len: usize, wait: Wait) -> Result<SharedSlot<'_>, SendError> {
        // Acquire pairs with the drop of the last other clone, and so follows its claims.
        self.reserve_as(self.1.0.load(Ordering::Acquire) == 1, len, 1, wait)
    }

    #[inline(always)]
    fn reserve_as(
        &self,
        is_alone: bool,
        len: usize,
        align: usize,
        wait: Wait,
    ) -> Result<SharedSlot<'_>, SendError> {
        let shape = Shape::new(len, align, 0, self.0.len_max)?;
        let claim = match self.0.claim(is_alone, |start| self.0.end_of(shape, start)) {
            Some(claim) => claim,
            None => self.wait_for_claim(shape, wait)?,
        };
        Ok(self.0.slot(claim, len, wait))
    }

    /// Pads what has been reserved to a whole block, if there is room, and returns where that ends.
    pub fn end_group(&self) -> Option<u64> {
        self.0.refresh_limit();
        let claim = self.0.claim(false, |start| start.next_multiple_of(self.0.block_size))?;
        if !claim.is_empty() {
            // SAFETY: the claim is ours, and below the limit.
            unsafe { self.ring().storage.pad(claim.clone()) };
            self.0.finish(claim.clone());
        }
        Some(claim.end)
    }

    /// Like [`reserve`](Self::reserve), for a task that `waker` wakes when it should try again.
    pub fn poll_reserve(
        &self,
        len: usize,
        waker: &Waker,
    ) -> Poll<Result<SharedSlot<'_>, SendError>> {
        let shape = Shape::new(len, 1, 0, self.0.len_max)?;
        let claim = self.ring().poll_as_producer(waker, || self.0.refresh_and_claim(shape));
        claim.map_ok(|claim| self.0.slot(claim, len, Wait::Never))
    }

    #[cold]
    fn wait_for_claim(&self, shape: Shape, wait: Wait) -> Result<Range<u64>, SendError> {
        self.ring().wait_as_producer(wait, || self.0.refresh_and_claim(shape))
    }

    /// Copies `message` into the ring, waiting for room, and returns the position after it.
    #[inline]
    pub fn send(&self, message: &[u8]) -> Result<u64, SendError> {
        let mut slot = self.reserve(message.len())?;
        slot.copy_from_slice(message);
        Ok(slot.commit())
    }

    /// Has the stream end with `fault`, when the last clone drops.
    pub fn end_with(&self, fault: Fault) {
        let _ = self.0.fault.set(fault);
    }

    /// Ends the stream if this is the last clone, and says whether it was.
    pub fn finish(self, ending: Result<(), Fault>) -> bool {
        Arc::into_inner(self.0).map(|mut shared| shared.end(ending)).is_some()
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        if !model_has_failed() && !std::thread::panicking() {
            self.end(Ok(()));
        }
    }
}

impl Shared {
    /// A forgotten slot keeps back everything after it, and that is no clean end.
    fn end(&mut self, ending: Result<(), Fault>) {
        let Claims { reserved, turn, .. } = &self.claims.0;
        let is_whole = turn.load(Ordering::Relaxed) == reserved.load(Ordering::Relaxed);
        let ending = self.fault.get().map_or(ending, |&fault| Err(fault));
        self.producer.finish(if is_whole { ending } else { Err(Fault::Aborted) });
    }

    /// Where the record ends, with its padding, if its claim begins at `start`.
    #[inline(always)]
    fn end_of(&self, shape: Shape, start: u64) -> u64 {
        let end_from = |start| start + (shape.padding(start) + span(shape.len)) as u64;
        match end_from(start) {
            end if start ^ end < self.group_size => end,
            _ => end_from(start.next_multiple_of(self.block_size)),
        }
    }

    /// Claims up to `end_from` the first unclaimed position, if there is known to be room.
    #[inline(always)]
    fn claim(&self, is_alone: bool, end_from: impl Fn(u64) -> u64) -> Option<Range<u64>> {
        let Claims { reserved, limit, .. } = &self.claims.0;
        let mut pauses = PAUSES_MIN;
        loop {
            let start = reserved.load(Ordering::Relaxed);
            let end = end_from(start);
            // Acquire pairs with `refresh_limit`, which passes on the reader's release.
            if end > limit.load(Ordering::Acquire) || !self.producer.is_open() {
                return None;
            } else if is_alone {
                reserved.store(end, Ordering::Relaxed);
                return Some(start..end);
            }
            // The claim orders nothing: the bytes are handed on by `limit` and `turn`.
            match reserved.compare_exchange(start, end, Ordering::Relaxed, Ordering::Relaxed) {
                Ok(_) => return Some(start..end),
                Err(_) => pauses = stand_back(pauses),
            }
        }
    }

    fn refresh_limit(&self) {
        let (ring, Claims { limit, turn, .. }) = (self.producer.ring(), &self.claims.0);
        // A peer's word counts only for what has been published. Acquire pairs with `publish`, so
        // that the last lap's marks and writes are done with.
        let start = ring.protect_start().min(turn.load(Ordering::Acquire) & !TAKEN);
        if start + ring.storage.capacity() > limit.load(Ordering::Relaxed) {
            ringwire_sync::fetch_max(limit, start + ring.storage.capacity(), Ordering::Release);
        }
    }

    fn refresh_and_claim(&self, shape: Shape) -> Option<Range<u64>> {
        self.refresh_limit();
        self.claim(false, |start| self.end_of(shape, start)).or_else(|| {
            let end = self.end_of(shape, self.claims.0.reserved.load(Ordering::Relaxed));
            let ring = self.producer.ring();
            ring.raise(Gauge::Needed, end.saturating_sub(ring.storage.capacity()));
            None
        })
    }

    #[inline(always)]
    fn slot(&self, claim: Range<u64>, len: usize, wait: Wait) -> SharedSlot<'_> {
        let (storage, start) = (&self.producer.ring().storage, claim.end - span(len) as u64);
        if wait != Wait::Never && (claim.start ^ claim.end) >= self.stride {
            drive();
        }
        for distance in PREFETCH {
            storage.prefetch_to_write(claim.start + distance);
            storage.prefetch_to_write(claim.end + distance);
        }
        // SAFETY: the claim is ours, and below the limit.
        let record = unsafe {
            if claim.start < start {
                // A group ends only where a record does.
                let block_end = claim.start.next_multiple_of(self.block_size).min(start);
                storage.pad(claim.start..block_end);
                storage.pad(block_end..start);
            }
            storage.begin_record(start, len)
        };
        SharedSlot { shared: self, claim, record, len, kept: 0 }
    }

    /// Hands on a claim whose bytes are all written.
    #[inline(always)]
    fn finish(&self, claim: Range<u64>) {
        if let Some(seal) = self.seal {
            // SAFETY: the claim is the caller's, and holds whole records.
            unsafe { self.producer.ring().storage.seal(claim.clone(), seal) };
        }
        // Acquire pairs with `publish`, so that publishing this also publishes what came before.
        if self.claims.0.turn.load(Ordering::Acquire) == claim.start {
            self.publish(claim.end);
            if self.finished.is_set(claim.end) {
                self.publish_finished();
            }
        } else {
            self.finish_out_of_turn(claim);
        }
    }

    #[inline(never)]
    fn finish_out_of_turn(&self, claim: Range<u64>) {
        let Claims { reserved, turn, fences_asked, fences_heeded, .. } = &self.claims.0;
        let len = claim.end - claim.start;
        // Acquire pairs with the Release below, which follows another thread's barrier.
        if claim.start > fences_heeded.load(Ordering::Acquire) {
            let until = claim.start + FENCED_RECORDS * len;
            fences_asked.fetch_max(until, Ordering::Relaxed);
            // Pairs with the light barrier in `publish`: its turn is now visible, or it will fence.
            heavy_barrier(Scope::Process);
            ringwire_sync::fetch_max(fences_heeded, until, Ordering::Release);
        }
        self.finished.set_range(claim.clone());
        // Pairs with the fence in `publish`: this sees the turn, or that sees the marks.
        fence(Ordering::SeqCst);
        self.publish_finished();
        let backlog = claim.start.saturating_sub(turn.load(Ordering::Relaxed)) / len;
        if backlog >= STALLED_RECORDS && backlog.is_power_of_two() {
            // The thread that has the turn may be waiting for this core.
            std::thread::yield_now();
        } else if reserved.load(Ordering::Relaxed) != claim.end {
            stand_back(PAUSES_MIN);
        }
    }

    /// The caller has the turn, and passes it on.
    #[inline(always)]
    fn publish(&self, end: u64) {
        let ring = self.producer.ring();
        // Release pairs with `Consumer::refresh`, and with the loads of `turn`.
        ring.storage.control().committed.0.store(end, Ordering::Release);
        self.claims.0.turn.store(end, Ordering::Release);
        light_barrier();
        if end <= self.claims.0.fences_asked.load(Ordering::Relaxed) {
            fence(Ordering::SeqCst);
        }
        ring.notify(Side::Consumer);
        // Room, and the delivery of later records, depend on the turn too.
        ring.notify(Side::Producer);
    }

    #[inline(never)]
    fn publish_finished(&self) {
        let turn = &self.claims.0.turn;
        loop {
            let start = turn.load(Ordering::Acquire);
            // A mark may be from another lap. Taking the turn at this very position settles that.
            let take = || {
                turn.compare_exchange(start, start | TAKEN, Ordering::Acquire, Ordering::Relaxed)
            };
            if start & TAKEN != 0 || !self.finished.is_set(start) || take().is_err() {
                return;
            }
            self.publish(self.finished.clear_run(start));
        }
    }
}

/// Lets another thread that is writing keep its cache lines for a burst. Returns the next pause.
#[cold]
fn stand_back(pauses: u32) -> u32 {
    (0..pauses).for_each(|_| std::hint::spin_loop());
    PAUSES_MAX.min(2 * pauses)
}

/// A thread that polls its own worker would otherwise send nothing until the ring is full.
#[cold]
fn drive() {
    thread_driver().into_iter().for_each(|driver| _ = driver.drive());
}

/// Room for one message of a [`SharedWriter`]. Dropped without a commit, as by a panic, it sends
/// nothing and holds back nothing.
#[derive(Debug)]
#[must_use = "a slot sends nothing until it is committed"]
pub struct SharedSlot<'a> {
    shared: &'a Shared,
    claim: Range<u64>,
    record: NonNull<u8>,
    len: usize,
    /// How many bytes from `record` on are a record. The rest become padding.
    kept: usize,
}

// SAFETY: the pointer stands for the claim, which is this slot's alone.
unsafe impl Send for SharedSlot<'_> {}
// SAFETY: as for `Send`.
unsafe impl Sync for SharedSlot<'_> {}

impl SharedSlot<'_> {
    /// The position after the message, if all of it is committed.
    #[inline]
    pub fn position(&self) -> u64 {
        self.claim.end
    }

    /// Hands the message on, and returns the position after it.
    #[inline(always)]
    pub fn commit(self) -> u64 {
        let this = std::mem::ManuallyDrop::new(self);
        this.shared.finish(this.claim.clone());
        this.claim.end
    }

    /// Commits only the first `len` bytes.
    ///
    /// # Panics
    ///
    /// If `len` is more than was reserved.
    pub fn commit_len(mut self, len: usize) -> u64 {
        // SAFETY: the record is claimed.
        unsafe { Header::shorten(self.record, self.len, len) };
        self.kept = span(len);
        self.claim.end - (span(self.len) - self.kept) as u64
    }

    /// Like [`Slot::commit_descriptor`](crate::Slot::commit_descriptor).
    #[doc(hidden)]
    pub fn commit_descriptor(self) -> u64 {
        // SAFETY: the record is claimed.
        unsafe { Header::new(Kind::Descriptor, self.len).write(self.record) };
        self.commit()
    }
}

impl Drop for SharedSlot<'_> {
    fn drop(&mut self) {
        if !model_has_failed() {
            let unused = self.claim.end - (span(self.len) - self.kept) as u64..self.claim.end;
            // SAFETY: they are claimed.
            unsafe { self.shared.producer.ring().storage.pad(unused) };
            self.shared.finish(self.claim.clone());
        }
    }
}

impl Deref for SharedSlot<'_> {
    type Target = [u8];

    #[inline(always)]
    fn deref(&self) -> &[u8] {
        // SAFETY: the payload is claimed.
        unsafe { std::slice::from_raw_parts(self.record.add(HEADER).as_ptr(), self.len) }
    }
}

impl DerefMut for SharedSlot<'_> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as in `deref`.
        unsafe { std::slice::from_raw_parts_mut(self.record.add(HEADER).as_ptr(), self.len) }
    }
}
