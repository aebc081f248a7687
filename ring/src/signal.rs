//! Waking the other side, at no cost to a side that has no one to wake.
//!
//! A sleeper sets its flag, runs the heavy barrier and looks once more. A publisher stores its
//! position, runs the light barrier and looks at the flag. One of them must see the other.

use std::task::Waker;
use std::time::Duration;

use ringwire_sync::{AtomicU32, Futex, Mutex, Ordering, Wakers, light_barrier, lock};

const THREAD: u32 = 1;
const WAKER: u32 = 2;
const ARMED: u32 = THREAD | WAKER;
/// The other bits count wake-ups, so that one thread's arming cannot hide a wake-up from another.
const ONE_WAKE_UP: u32 = 4;

/// This process's means of waking one side. The side's flag is among the ring's control words.
#[derive(Debug, Default)]
pub(crate) struct Signal {
    futex: Futex,
    /// Woken every time.
    waker: Mutex<Option<Waker>>,
    /// Woken once.
    pub(crate) tasks: Wakers,
}

/// Whether a side waits. Call it after publishing what that side waits for.
#[inline(always)]
pub(crate) fn is_waiting(flag: &AtomicU32) -> bool {
    // Pairs with the heavy barrier that follows `arm_thread` and `arm_waker`.
    light_barrier();
    flag.load(Ordering::Relaxed) & ARMED != 0
}

impl Signal {
    #[cold]
    pub(crate) fn wake(&self, flag: &AtomicU32) {
        // Release pairs with the Acquire in `arm_*`: a side that arms just after this, and so stays
        // asleep, sees what was published. Acquire pairs with `arm_waker`, to see its waker.
        self.rouse(flag, flag.fetch_and(!ARMED, Ordering::AcqRel));
    }

    /// Wakes the side however it waits, and its waker even if that is not armed.
    pub(crate) fn wake_always(&self, flag: &AtomicU32) {
        // As in `wake`.
        flag.fetch_and(!ARMED, Ordering::AcqRel);
        self.rouse(flag, ARMED);
    }

    fn rouse(&self, flag: &AtomicU32, how: u32) {
        if how & THREAD != 0 {
            flag.fetch_add(ONE_WAKE_UP, Ordering::Relaxed);
            self.futex.wake(flag);
        }
        if how & WAKER != 0 {
            let waker = lock(&self.waker).clone();
            waker.into_iter().for_each(Waker::wake);
            self.tasks.wake_all();
        }
    }

    pub(crate) fn set_waker(&self, waker: &Waker) {
        *lock(&self.waker) = Some(waker.clone());
    }

    pub(crate) fn arm_waker(&self, flag: &AtomicU32) {
        // Pairs with `wake`.
        flag.fetch_or(WAKER, Ordering::AcqRel);
    }

    /// Returns the value to pass to `sleep`.
    pub(crate) fn arm_thread(&self, flag: &AtomicU32) -> u32 {
        // Pairs with `wake`.
        flag.fetch_or(THREAD, Ordering::AcqRel) | THREAD
    }

    pub(crate) fn sleep(&self, flag: &AtomicU32, armed: u32, timeout: Option<Duration>) {
        self.futex.wait(flag, armed, timeout);
    }
}
