//! The pools' arenas and engines' memory that a domain has registered, each once and for local use.

use std::cell::RefCell;
use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::ffi::c_void;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};
use std::task::{Wake, Waker};

use ringwire_mr::{Access, Region, Registration};

use super::queues::Registrant;
use crate::Error;

struct Registered {
    region: Weak<Region>,
    registration: Registration<super::Region>,
}

pub(super) struct Registry {
    by_id: RefCell<HashMap<u64, Registered>>,
    stale: Arc<Stale>,
}

/// Woken by a region that drops.
struct Stale {
    flag: AtomicBool,
    worker: Waker,
}

impl Wake for Stale {
    fn wake(self: Arc<Self>) {
        // Release pairs with `sweep`, which so sees the region gone.
        self.flag.store(true, Ordering::Release);
        self.worker.wake_by_ref();
    }
}

impl Registry {
    pub(super) fn new(worker: Waker) -> Self {
        Self {
            by_id: RefCell::default(),
            stale: Arc::new(Stale { flag: AtomicBool::new(false), worker }),
        }
    }

    pub(super) fn descriptor(
        &self,
        endpoint: &Registrant,
        region: &Arc<Region>,
    ) -> Result<*mut c_void, Error> {
        let mut by_id = self.by_id.borrow_mut();
        let registered = match by_id.entry(region.id()) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(unknown) => {
                let access = Access::LOCAL_READ | (region.access() & Access::LOCAL_WRITE);
                // SAFETY: it has no remote right, and each operation keeps its own buffer.
                let registration = unsafe {
                    Registration::of_span(endpoint, region.span(), region.memory(), access)
                }?;
                region.on_drop(&self.stale.clone().into());
                unknown.insert(Registered { region: Arc::downgrade(region), registration })
            }
        };
        Ok(registered.registration.descriptor())
    }

    pub(super) fn sweep(&self) {
        // Acquire pairs with `Stale::wake`.
        if self.stale.flag.swap(false, Ordering::Acquire) {
            self.by_id.borrow_mut().retain(|_, registered| registered.region.strong_count() > 0);
        }
    }
}
