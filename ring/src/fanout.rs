//! One ring's bytes for several readers, with no copy.
#![allow(unsafe_code)]

use ringwire_mr::{MemoryError, Mirror};
use ringwire_sync::{Ordering, model_has_failed};

use crate::{Consumer, Fault, Ring, Seal, SharedWriter, Side, Writer};

/// The reading side of a ring, which lends its bytes to *taps*: consumers with positions, endings
/// and wake-ups of their own. It releases nothing that a tap can still read.
#[derive(Debug)]
pub struct Fanout {
    consumer: Consumer,
    taps: Vec<Ring>,
    seal: Option<Seal>,
    block_size: u64,
}

impl Fanout {
    /// Makes a ring of records from position `start` on, for wires that keep `slack` bytes free.
    ///
    /// The records come in groups that end at multiples of `block_size`. A group ends by itself each
    /// eighth of the ring, and otherwise by [`SharedWriter::end_group`]. With a `seal` they get their
    /// checksums here, many at a time, which takes half as long as at each commit.
    ///
    /// # Panics
    ///
    /// Unless `block_size` is a power of two from 8 to a sixteenth of the ring that divides `start`.
    pub fn new(
        mirror: Mirror,
        start: u64,
        slack: usize,
        block_size: usize,
        seal: Option<Seal>,
    ) -> Result<(SharedWriter, Self), MemoryError> {
        assert!(block_size.is_power_of_two() && (8..=mirror.capacity() / 16).contains(&block_size));
        assert!(start.is_multiple_of(block_size as u64));
        let (producer, consumer) = Ring::private_at(mirror, start)?;
        Ok((
            Writer::new(producer, slack).into_groups(block_size),
            Self { consumer, taps: Vec::new(), seal, block_size: block_size as u64 },
        ))
    }

    /// The ring.
    pub fn ring(&self) -> &Ring {
        self.consumer.ring()
    }

    /// The oldest position that it holds.
    #[inline]
    pub fn protect_start(&self) -> u64 {
        self.consumer.taken()
    }

    /// How far the producer had committed when [`refresh`](Self::refresh) last looked.
    #[inline]
    pub fn committed(&self) -> u64 {
        self.consumer.arrived()
    }

    /// The bytes from `position` on, if it holds them.
    #[inline]
    pub fn bytes_from(&self, position: u64) -> Option<&[u8]> {
        self.consumer.available().get(position.checked_sub(self.protect_start())? as usize..)
    }

    /// A tap that reads from `position` on, if it holds those bytes. [Failing](Ring::fail) the
    /// tap's ring stops it; what it had been shown stays protected until it is dropped.
    pub fn tap(&mut self, position: u64) -> Option<Consumer> {
        self.bytes_from(position)?;
        // SAFETY: `show` publishes only what has arrived here, which `release_to` then protects.
        let tap = unsafe { self.ring().alias(position) };
        show(tap.ring(), self.committed());
        self.taps.push(tap.ring().clone());
        Some(tap)
    }

    /// Passes what has been committed on to the taps, and returns whether there was anything.
    #[inline]
    pub fn refresh(&mut self) -> bool {
        let before = self.committed();
        self.consumer.refresh();
        if self.committed() != before {
            if let Some(seal) = self.seal {
                // SAFETY: the writer has done with these whole records, and no tap has seen them.
                unsafe { self.ring().storage.seal(before..self.committed(), seal) };
            }
            self.taps.iter().for_each(|tap| show(tap, self.committed()));
        }
        self.committed() != before
    }

    /// The taps' rings. Each notifies its producer when it lets more be released.
    pub fn taps(&self) -> &[Ring] {
        &self.taps
    }

    /// Releases whole blocks up to `position`, as far as that has been committed and the taps allow.
    #[inline]
    pub fn release_to(&mut self, position: u64) {
        self.taps.retain(|tap| !tap.is_abandoned());
        let end = position.min(self.committed());
        if end > self.protect_start() {
            let end = self.taps.iter().map(Ring::protect_start).fold(end, u64::min)
                & !(self.block_size - 1);
            self.consumer.release(end.saturating_sub(self.protect_start()) as usize);
        }
    }

    /// Fails the producer's next call.
    pub fn close(&mut self) {
        self.consumer.close();
    }

    /// Ends every tap's stream after what it has been shown.
    pub fn finish(&mut self, ending: Result<(), Fault>) {
        self.taps.iter().for_each(|tap| tap.end(Side::Producer, ending));
    }
}

#[inline]
fn show(tap: &Ring, committed: u64) {
    if !tap.has_ended(Side::Producer) {
        // Release pairs with `Consumer::refresh`, and passes on what this thread acquired there.
        tap.storage.control().committed.0.store(committed, Ordering::Release);
        tap.notify(Side::Consumer);
    }
}

impl Drop for Fanout {
    fn drop(&mut self) {
        if !model_has_failed() {
            self.finish(Err(Fault::WorkerStopped));
        }
    }
}
