//! Descriptors that a worker watches for others.

use ringwire_sync::Mutex;
use std::mem::MaybeUninit;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::Waker;

use rustix::event::{Timespec, epoll};
use slab::Slab;

use super::mailbox::Mailbox;
use crate::{Error, lock};

struct Watcher {
    signalled: AtomicBool,
    waker: Waker,
}

pub(super) struct Poller {
    pub(super) descriptor: OwnedFd,
    watchers: Mutex<Slab<Arc<Watcher>>>,
}

impl Poller {
    pub(super) fn new() -> Result<Self, Error> {
        let descriptor =
            epoll::create(epoll::CreateFlags::CLOEXEC).map_err(Error::os("epoll_create"))?;
        Ok(Self { descriptor, watchers: Mutex::default() })
    }

    /// Wakes the watchers whose descriptors have signalled.
    pub(super) fn dispatch(&self) {
        if lock(&self.watchers).is_empty() {
            return;
        }
        let mut events = [MaybeUninit::uninit(); 64];
        let Ok((ready, _)) = epoll::wait(&self.descriptor, &mut events, Some(&Timespec::default()))
        else {
            return;
        };
        for event in ready {
            let watcher = lock(&self.watchers).get(event.data.u64() as usize).cloned();
            if let Some(watcher) = watcher {
                // The waker orders this before the look that it causes.
                watcher.signalled.store(true, Ordering::Relaxed);
                watcher.waker.wake_by_ref();
            }
        }
    }
}

/// Wakes a waker when a descriptor gets something new to read. Closing the descriptor ends that.
pub(crate) struct Watch {
    mailbox: Arc<Mailbox>,
    key: usize,
    watcher: Arc<Watcher>,
}

impl Watch {
    pub(super) fn new(mailbox: Arc<Mailbox>, waker: Waker) -> Self {
        let watcher = Arc::new(Watcher { signalled: AtomicBool::new(false), waker });
        let key = lock(&mailbox.poller.watchers).insert(watcher.clone());
        Self { mailbox, key, watcher }
    }

    /// Starts watching, or has the waker woken again if the descriptor is still readable.
    pub(crate) fn arm(&self, descriptor: BorrowedFd<'_>) -> Result<(), Error> {
        self.arm_for(descriptor, epoll::EventFlags::IN)
    }

    /// Also wakes it when there is room to write.
    pub(crate) fn arm_for_room(&self, descriptor: BorrowedFd<'_>) -> Result<(), Error> {
        self.arm_for(descriptor, epoll::EventFlags::IN | epoll::EventFlags::OUT)
    }

    fn arm_for(&self, descriptor: BorrowedFd<'_>, flags: epoll::EventFlags) -> Result<(), Error> {
        let (poller, key) =
            (&self.mailbox.poller.descriptor, epoll::EventData::new_u64(self.key as u64));
        let flags = flags | epoll::EventFlags::ET;
        epoll::modify(poller, descriptor, key, flags)
            .or_else(|_| epoll::add(poller, descriptor, key, flags))
            .map_err(Error::os("epoll_ctl"))
    }

    /// Stops watching, if it had begun.
    pub(crate) fn disarm(&self, descriptor: BorrowedFd<'_>) {
        let _ = epoll::delete(&self.mailbox.poller.descriptor, descriptor);
    }

    /// Whether the descriptor is worth a system call.
    pub(crate) fn take_signal(&self) -> bool {
        self.watcher.signalled.swap(false, Ordering::Relaxed)
    }

    /// Notes that there may be more to read.
    pub(crate) fn signal(&self) {
        self.watcher.signalled.store(true, Ordering::Relaxed);
    }
}

impl Drop for Watch {
    fn drop(&mut self) {
        lock(&self.mailbox.poller.watchers).remove(self.key);
    }
}
