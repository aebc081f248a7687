//! What a sender and its worker tell each other beside the ring.

use std::collections::BTreeSet;

use ringwire_sync::{AtomicBool, AtomicU64, Mutex};

/// Each side stores with Release and then notifies the other through the outbound ring; the other
/// loads with Acquire.
#[derive(Debug, Default)]
pub(crate) struct Receipts {
    pub(crate) delivery: Receipt,
    pub(crate) release: Receipt,
    /// How far the receiver had read when it was dropped.
    pub(crate) read: AtomicU64,
    pub(crate) end_delivered: AtomicBool,
    /// The positions of transfers that the peer has not done with.
    pub(crate) offered: Mutex<BTreeSet<u64>>,
    pub(crate) sender_dropped: AtomicBool,
}

/// A position of the peer's.
#[derive(Debug, Default)]
pub(crate) struct Receipt {
    /// What the sender waits for.
    pub(crate) wanted: AtomicU64,
    pub(crate) reached: AtomicU64,
}
