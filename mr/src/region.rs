//! The unit in which buffers' memory is registered.
#![allow(unsafe_code)]

use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::task::Waker;

use ringwire_sync::Wakers;

use crate::{Access, Memory};

/// An arena, or memory that an engine has lent. A device registers it once, for local use, and
/// closes that registration after the region drops.
pub struct Region {
    id: u64,
    span: NonNull<[u8]>,
    access: Access,
    memory: Option<Arc<dyn Memory>>,
    devices: Wakers,
}

// SAFETY: the span is only an address here.
unsafe impl Send for Region {}
// SAFETY: as for `Send`.
unsafe impl Sync for Region {}

impl Region {
    pub(crate) fn new(
        span: NonNull<[u8]>,
        access: Access,
        memory: Option<Arc<dyn Memory>>,
    ) -> Arc<Self> {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        let id = NEXT_ID.fetch_add(1, Ordering::Relaxed);
        Arc::new(Self { id, span, access, memory, devices: Wakers::default() })
    }

    /// A number that no other region has had, unlike its address.
    pub fn id(&self) -> u64 {
        self.id
    }

    /// Its bytes.
    pub fn span(&self) -> NonNull<[u8]> {
        self.span
    }

    /// What may be done with them.
    pub fn access(&self) -> Access {
        self.access
    }

    /// The arena, for a registration to keep mapped. An engine's memory goes back to the engine.
    pub fn memory(&self) -> Option<Arc<dyn Memory>> {
        self.memory.clone()
    }

    /// Has `waker` woken when the region drops.
    pub fn on_drop(&self, waker: &Waker) {
        self.devices.register(waker);
    }
}

impl Drop for Region {
    fn drop(&mut self) {
        self.devices.wake_all();
    }
}

impl std::fmt::Debug for Region {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Region").field(&self.span).field(&self.access).finish()
    }
}
