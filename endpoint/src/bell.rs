//! A descriptor that a waker makes readable.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::task::Wake;

use rustix::event::{EventfdFlags, eventfd};

use crate::Error;

#[derive(Debug)]
pub(crate) struct Bell {
    descriptor: OwnedFd,
    #[cfg(ringwire_loom)]
    modelled: (ringwire_sync::Mutex<bool>, ringwire_sync::loom::sync::Condvar),
}

impl Bell {
    pub(crate) fn new() -> Result<Self, Error> {
        Ok(Self {
            descriptor: eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)
                .map_err(Error::os("eventfd"))?,
            #[cfg(ringwire_loom)]
            modelled: Default::default(),
        })
    }

    pub(crate) fn ring(&self) {
        // Fails only if it is ringing already.
        let _ = rustix::io::write(&self.descriptor, &1u64.to_ne_bytes());
        #[cfg(ringwire_loom)]
        {
            *crate::lock(&self.modelled.0) = true;
            self.modelled.1.notify_all();
        }
    }

    pub(crate) fn silence(&self) {
        // Fails only if it is silent already.
        let _ = rustix::io::read(&self.descriptor, &mut [0; 8]);
    }

    /// loom cannot see a sleep on a descriptor, so it sleeps here first.
    #[cfg(ringwire_loom)]
    pub(crate) fn sleep(&self) {
        let mut rung = crate::lock(&self.modelled.0);
        while !std::mem::take(&mut *rung) {
            rung = self.modelled.1.wait(rung).unwrap();
        }
        let _ = rustix::io::write(&self.descriptor, &1u64.to_ne_bytes());
    }
}

impl AsFd for Bell {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.descriptor.as_fd()
    }
}

impl Wake for Bell {
    fn wake(self: Arc<Self>) {
        self.ring();
    }
}
