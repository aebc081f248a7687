//! Writing records in place.
#![allow(unsafe_code)]

use std::ops::{Deref, DerefMut};
use std::ptr::NonNull;
use std::time::Instant;

use crate::record::{ALIGN_MAX, HEADER, Header, Kind, LARGE, message_size_max, span};
use crate::{Fault, Producer, Ring, SendError, Wait};
use ringwire_sync::thread_driver;

const CACHE_LINE: usize = 64;

/// Writes messages into a ring. Dropping it ends the stream: cleanly, unless by a panic.
#[derive(Debug)]
pub struct Writer {
    producer: Producer,
    len_max: usize,
    /// Reservations that end at or before this need no second thought. Never past the room.
    checked: u64,
    /// How often a blocking call lets the thread's driver run, in bytes.
    stride: usize,
}

impl Writer {
    /// Writes records through `producer`, for a wire that keeps `slack` bytes of the ring free.
    ///
    /// # Panics
    ///
    /// If the producer's position is not a multiple of eight.
    pub fn new(producer: Producer, slack: usize) -> Self {
        assert!(producer.committed().is_multiple_of(8), "records start at multiples of eight");
        let capacity = producer.ring().capacity();
        let stride = if slack == 0 { capacity } else { slack };
        Self { len_max: message_size_max(capacity, slack), checked: 0, stride, producer }
    }

    /// The ring.
    #[inline]
    pub fn ring(&self) -> &Ring {
        self.producer.ring()
    }

    /// The largest message.
    #[inline]
    pub fn message_size_max(&self) -> usize {
        self.len_max
    }

    /// The position after the last committed message.
    #[inline]
    pub fn committed(&self) -> u64 {
        self.producer.committed()
    }

    /// Waits for room for a message of `len` bytes.
    #[inline]
    pub fn reserve(&mut self, len: usize) -> Result<Slot<'_>, SendError> {
        self.reserve_aligned(len, 1, Wait::Forever)
    }

    /// Like [`reserve`](Self::reserve), but fails with [`SendError::Full`] instead of waiting.
    #[inline]
    pub fn try_reserve(&mut self, len: usize) -> Result<Slot<'_>, SendError> {
        self.reserve_aligned(len, 1, Wait::Never)
    }

    /// Like [`reserve`](Self::reserve), but waits no longer than `deadline`.
    #[inline]
    pub fn reserve_deadline(
        &mut self,
        len: usize,
        deadline: Instant,
    ) -> Result<Slot<'_>, SendError> {
        self.reserve_aligned(len, 1, Wait::Until(deadline))
    }

    /// Reserves a message whose address, for writer and reader alike, is a multiple of `align`: a
    /// power of two up to 4096. Payloads are always aligned to 8.
    #[inline(always)]
    pub fn reserve_aligned(
        &mut self,
        len: usize,
        align: usize,
        wait: Wait,
    ) -> Result<Slot<'_>, SendError> {
        self.slot(None, len, align, wait)
    }

    /// Copies `message` into the ring, waiting for room, and returns the position after it.
    #[inline]
    pub fn send(&mut self, message: &[u8]) -> Result<u64, SendError> {
        Ok(self.reserve(message.len())?.commit_copy(message))
    }

    /// Like [`send`](Self::send), but fails with [`SendError::Full`] instead of waiting.
    #[inline]
    pub fn try_send(&mut self, message: &[u8]) -> Result<u64, SendError> {
        Ok(self.try_reserve(message.len())?.commit_copy(message))
    }

    /// Starts several messages that are published together or not at all. Together they may take
    /// as much of the ring as the largest message.
    pub fn batch(&mut self) -> SendBatch<'_> {
        SendBatch { writer: self, staged: 0 }
    }

    /// Waits until `ready` returns something; see [`Producer::wait_for`]. It is given
    /// `protect_start`.
    pub fn wait_for<T>(
        &mut self,
        wait: Wait,
        mut ready: impl FnMut(u64) -> Option<T>,
    ) -> Result<T, SendError> {
        self.producer.wait_for(wait, |producer| ready(producer.refresh()))
    }

    /// Fails if the reader is gone.
    #[inline]
    pub fn check_open(&self) -> Result<(), SendError> {
        self.producer.check_open()
    }

    /// Ends the stream after the committed messages. Only the first ending counts.
    pub fn finish(&mut self, ending: Result<(), Fault>) {
        self.producer.finish(ending);
        self.checked = 0;
    }

    /// Makes room for a record, after the `batch` bytes that are staged if there is one.
    #[inline(always)]
    fn slot<'a>(
        &'a mut self,
        batch: Option<&'a mut usize>,
        len: usize,
        align: usize,
        wait: Wait,
    ) -> Result<Slot<'a>, SendError> {
        if !align.is_power_of_two() || align > ALIGN_MAX {
            return Err(SendError::Alignment(align));
        }
        let staged = batch.as_deref().copied().unwrap_or(0);
        // The worst padding counts, so that the limit does not depend on the position.
        let overhead = staged + align.saturating_sub(HEADER);
        if len > self.len_max || overhead > self.len_max - len {
            return Err(SendError::TooLarge { len, limit: self.len_max.saturating_sub(overhead) });
        }
        let mut start = self.committed() + staged as u64;
        if align > HEADER || len >= LARGE {
            start = self.pad(start, len, align, wait)?;
        }
        let end = start + span(len) as u64;
        if end > self.checked || !self.producer.is_open() {
            self.make_room(end, wait)?;
        }
        let storage = &self.ring().storage;
        let record = storage.address(start);
        storage.note_write(start, span(len));
        // SAFETY: the record is within the room, and so ours to write.
        unsafe {
            // Zeroing the tail now, not on commit, avoids a load that waits for the caller's stores.
            if !len.is_multiple_of(8) {
                record.add(span(len) - 8).cast().write(0u64);
            }
            record.cast().write(Header::new(Kind::Message, len).0.to_le());
        }
        Ok(Slot { writer: self, record, end, len, batch })
    }

    /// Makes room for a record and the padding that aligns it, and returns where it starts.
    #[inline(never)]
    fn pad(&mut self, start: u64, len: usize, align: usize, wait: Wait) -> Result<u64, SendError> {
        let staged = (start - self.committed()) as usize;
        // A large payload is much quicker to write and read in whole cache lines.
        let has_slack = staged + len + CACHE_LINE <= self.len_max;
        let align = if len >= LARGE && has_slack { align.max(CACHE_LINE) } else { align };
        let padding = (start as usize + HEADER).wrapping_neg() & (align - 1);
        let end = start + (padding + span(len)) as u64;
        if end > self.checked {
            self.make_room(end, wait)?;
        }
        if let Some((header, zeroes)) =
            self.producer.space_at(staged, padding).split_first_chunk_mut()
        {
            *header = Header::new(Kind::Padding, zeroes.len()).0.to_le_bytes();
            zeroes.fill(0);
        }
        Ok(start + padding as u64)
    }

    #[cold]
    fn make_room(&mut self, end: u64, wait: Wait) -> Result<(), SendError> {
        let len = (end - self.committed()) as usize;
        // A thread that polls its own worker would otherwise send nothing until the ring is full.
        if wait != Wait::Never
            && let Some(driver) = thread_driver()
        {
            // From inside the driver this fails, which matters only if the call has to wait.
            let _ = driver.drive();
        }
        self.producer.wait_for_room(len, wait)?;
        self.checked = self.committed() + self.producer.room().min(self.stride.max(len)) as u64;
        Ok(())
    }
}

/// Room for one message, to be written in place. Dropped without a commit, it sends nothing.
///
/// It starts out holding bytes from earlier in the same stream, or zeroes.
#[derive(Debug)]
#[must_use = "a slot sends nothing until it is committed"]
pub struct Slot<'a> {
    writer: &'a mut Writer,
    /// The record is within the room, which only a commit can shrink.
    record: NonNull<u8>,
    end: u64,
    len: usize,
    batch: Option<&'a mut usize>,
}

// SAFETY: the pointer stands for a borrow of the writer's room.
unsafe impl Send for Slot<'_> {}
// SAFETY: as for `Send`.
unsafe impl Sync for Slot<'_> {}

impl Slot<'_> {
    /// Publishes the message, or adds it to its batch, and returns the position after it.
    #[inline(always)]
    pub fn commit(self) -> u64 {
        match self.batch {
            // SAFETY: the record is within the room.
            None => unsafe { self.writer.producer.publish(self.end) },
            Some(staged) => *staged = (self.end - self.writer.committed()) as usize,
        }
        self.end
    }

    /// Commits only the first `len` bytes.
    ///
    /// # Panics
    ///
    /// If `len` is more than was reserved.
    #[inline]
    pub fn commit_len(mut self, len: usize) -> u64 {
        assert!(len <= self.len, "committed {len} bytes of a slot of {}", self.len);
        let tail = len..len.next_multiple_of(8).min(self.len);
        self[tail].fill(0);
        // SAFETY: the record is within the room.
        unsafe { self.record.cast().write(Header::new(Kind::Message, len).0.to_le()) };
        self.end -= (span(self.len) - span(len)) as u64;
        self.commit()
    }

    /// The position after the message, if all of it is committed.
    #[inline]
    pub fn position(&self) -> u64 {
        self.end
    }

    /// Commits it as a descriptor, which only [`Reader::recv_any`](crate::Reader::recv_any) takes.
    #[doc(hidden)]
    pub fn commit_descriptor(self) -> u64 {
        // SAFETY: the record is within the room.
        unsafe { self.record.cast().write(Header::new(Kind::Descriptor, self.len).0.to_le()) };
        self.commit()
    }

    #[inline]
    fn commit_copy(mut self, message: &[u8]) -> u64 {
        self.copy_from_slice(message);
        self.commit()
    }
}

impl Deref for Slot<'_> {
    type Target = [u8];

    #[inline(always)]
    fn deref(&self) -> &[u8] {
        // SAFETY: the payload is within the room, and the slot has the producer to itself.
        unsafe { std::slice::from_raw_parts(self.record.add(HEADER).as_ptr(), self.len) }
    }
}

impl DerefMut for Slot<'_> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as in `deref`.
        unsafe { std::slice::from_raw_parts_mut(self.record.add(HEADER).as_ptr(), self.len) }
    }
}

/// Messages that are published together. Dropped without a commit, it sends none of them.
#[derive(Debug)]
#[must_use = "a batch sends nothing until it is committed"]
pub struct SendBatch<'a> {
    writer: &'a mut Writer,
    staged: usize,
}

impl SendBatch<'_> {
    /// Waits for room for the batch's next message. Committing the slot adds it to the batch.
    #[inline]
    pub fn reserve(&mut self, len: usize) -> Result<Slot<'_>, SendError> {
        self.reserve_aligned(len, 1, Wait::Forever)
    }

    /// Like [`Writer::reserve_aligned`], for the batch's next message.
    #[inline]
    pub fn reserve_aligned(
        &mut self,
        len: usize,
        align: usize,
        wait: Wait,
    ) -> Result<Slot<'_>, SendError> {
        self.writer.slot(Some(&mut self.staged), len, align, wait)
    }

    /// Copies `message` into the batch, and returns the position that it will end at.
    #[inline]
    pub fn push(&mut self, message: &[u8]) -> Result<u64, SendError> {
        Ok(self.reserve(message.len())?.commit_copy(message))
    }

    /// Publishes the batch, and returns the position after it.
    #[inline]
    pub fn commit(self) -> u64 {
        self.writer.producer.commit(self.staged)
    }
}
