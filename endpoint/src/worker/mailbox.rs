//! How other threads reach a worker. No message passes through here: only set-up, and waking a
//! link that has been idle.

use ringwire_sync::Mutex;
use ringwire_sync::{AtomicU8, Ordering};
use std::sync::Arc;
use std::sync::OnceLock;
use std::sync::atomic::AtomicU64;
use std::task::Wake;

use super::Core;
use super::watch::Poller;
use crate::bell::Bell;
use crate::stats::Figure;
use crate::{Error, lock};

pub(super) type Job = Box<dyn FnOnce(&mut Core) + Send>;

const AWAKE: u8 = 0;
const NOTIFIED: u8 = 1;
const PARKED: u8 = 2;

#[derive(Default)]
pub(super) struct Mail {
    pub(super) jobs: Vec<Job>,
    pub(super) links: Vec<usize>,
}

pub(super) struct Mailbox {
    /// `None` once the worker has stopped.
    mail: Mutex<Option<Mail>>,
    state: AtomicU8,
    /// Readable when a parked worker must wake.
    pub(super) bell: Bell,
    pub(super) poller: Poller,
    /// The NUMA node of a pinned worker.
    pub(super) node: OnceLock<u32>,
    pub(super) channels: AtomicU64,
    pub(super) polls: Figure,
    pub(super) steps: Figure,
    pub(super) parks: Figure,
}

impl Mailbox {
    pub(super) fn new() -> Result<Arc<Self>, Error> {
        let (bell, (node, channels, polls, steps, parks)) = (Bell::new()?, Default::default());
        let (mail, state) = (Mutex::new(Some(Mail::default())), AtomicU8::new(AWAKE));
        Ok(Arc::new(Self {
            mail,
            state,
            bell,
            poller: Poller::new()?,
            node,
            channels,
            polls,
            steps,
            parks,
        }))
    }

    pub(super) fn post(&self, job: Job) {
        let refused = match &mut *lock(&self.mail) {
            Some(mail) => {
                mail.jobs.push(job);
                None
            }
            None => Some(job),
        };
        // Outside the lock, since what a job owns can post as it drops.
        drop(refused);
        self.notify();
    }

    fn notify(&self) {
        // Release pairs with the Acquire in `collect`, for a waker whose cause is not in the mail.
        if self.state.swap(NOTIFIED, Ordering::Release) == PARKED {
            self.bell.ring();
        }
    }

    #[inline]
    pub(super) fn is_notified(&self) -> bool {
        // Only a hint to call `collect`.
        self.state.load(Ordering::Relaxed) == NOTIFIED
    }

    /// Swaps the mail with the empty `into`, if there has been a notification.
    #[inline]
    pub(super) fn collect(&self, into: &mut Mail) -> bool {
        if !self.is_notified() {
            return false;
        }
        // Pairs with `notify`.
        self.state.swap(AWAKE, Ordering::Acquire);
        lock(&self.mail).iter_mut().for_each(|mail| std::mem::swap(mail, into));
        true
    }

    /// Returns `false` if there is a notification to collect instead.
    pub(super) fn begin_park(&self) -> bool {
        // Only the order of changes to this one word matters.
        let parked = self
            .state
            .compare_exchange(AWAKE, PARKED, Ordering::Relaxed, Ordering::Relaxed)
            .is_ok();
        self.parks.add(parked.into());
        parked
    }

    pub(super) fn end_park(&self, bell_rang: bool) {
        let _ = self.state.compare_exchange(PARKED, AWAKE, Ordering::Relaxed, Ordering::Relaxed);
        if bell_rang {
            self.bell.silence();
        }
    }

    /// Drops the mail, and all that comes later.
    pub(super) fn close(&self) {
        let mail = lock(&self.mail).take();
        drop(mail);
    }
}

impl Wake for Mailbox {
    fn wake(self: Arc<Self>) {
        self.notify();
    }
}

/// Has the worker step one link.
pub(super) struct LinkWaker(pub(super) Arc<Mailbox>, pub(super) usize);

impl Wake for LinkWaker {
    fn wake(self: Arc<Self>) {
        lock(&self.0.mail).iter_mut().for_each(|mail| mail.links.push(self.1));
        self.0.notify();
    }
}
