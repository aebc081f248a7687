//! What a follower hands to its disk, and how it acknowledges.

use std::ops::Deref;
use std::sync::Arc;

use ringwire_ring::{Gauge, HeldBytes, Ring};
use ringwire_sync::{Mutex, lock};

use super::{LogError, Records};

/// Whole, checked commit groups, in place in the follower's ring: the bytes to store as they are.
///
/// It can go to any thread, and batches can be dropped in any order. Dropping one frees its part of
/// the ring, and never acknowledges it.
#[derive(Debug)]
pub struct Batch {
    pub(super) bytes: HeldBytes,
    pub(super) region_index: Option<u16>,
}

impl Batch {
    /// The position of its first byte: the end of the batch before it.
    pub fn start(&self) -> u64 {
        self.bytes.range().start
    }

    /// The position after its last byte.
    pub fn end(&self) -> u64 {
        self.bytes.range().end
    }

    /// Its records.
    #[inline]
    pub fn records(&self) -> Records<'_> {
        Records { bytes: self, position: self.start() }
    }

    /// Its ring's index among its pool's regions, if that is of fixed size.
    pub fn region_index(&self) -> Option<u16> {
        self.region_index
    }
}

impl Deref for Batch {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        &self.bytes
    }
}

impl AsRef<[u8]> for Batch {
    fn as_ref(&self) -> &[u8] {
        self
    }
}

#[derive(Debug)]
struct Ledger {
    received: u64,
    acknowledged: u64,
    /// The ring of the current connection.
    ring: Option<Ring>,
}

/// Acknowledges for one [`Follower`](super::Follower), from any thread and across its connections.
#[derive(Clone, Debug)]
pub struct Acknowledger(Arc<Mutex<Ledger>>);

impl Acknowledger {
    pub(super) fn new(position: u64) -> Self {
        Self(Arc::new(Mutex::new(Ledger {
            received: position,
            acknowledged: position,
            ring: None,
        })))
    }

    /// Tells the leader that every byte before `position` is safe, as after `fdatasync`. An earlier
    /// position than the last changes nothing.
    pub fn acknowledge(&self, position: u64) -> Result<(), LogError> {
        let mut ledger = lock(&self.0);
        if position > ledger.received {
            return Err(LogError::NotReceived { position, received: ledger.received });
        }
        ledger.acknowledged = ledger.acknowledged.max(position);
        let ring = ledger.ring.clone();
        drop(ledger);
        ring.into_iter().for_each(|ring| ring.raise(Gauge::Acknowledged, position));
        Ok(())
    }

    pub(super) fn received(&self) -> u64 {
        lock(&self.0).received
    }

    pub(super) fn receive(&self, position: u64) {
        lock(&self.0).received = position;
    }

    /// Acknowledging under a lineage that a crash could still lose would let an election undo bytes
    /// that had a quorum, so nothing counts until it is acknowledged again.
    pub(super) fn start_again(&self, received: u64) {
        *lock(&self.0) = Ledger { received, acknowledged: 0, ring: None };
    }

    pub(super) fn connect(&self, ring: Option<&Ring>) {
        let mut ledger = lock(&self.0);
        ledger.ring = ring.cloned();
        let acknowledged = ledger.acknowledged;
        drop(ledger);
        ring.into_iter().for_each(|ring| ring.raise(Gauge::Acknowledged, acknowledged));
    }
}
