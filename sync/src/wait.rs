//! Blocking, on a thread that may have an event loop to keep running.

use std::cell::RefCell;
use std::pin::pin;
use std::rc::Rc;
use std::sync::Arc;
use std::task::{Context, Poll, Wake, Waker};
use std::time::{Duration, Instant};

use crate::{AtomicBool, Backoff, Ordering, park, thread};

/// How long a call may block.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Wait {
    /// Not at all.
    Never,
    /// Up to a deadline.
    Until(Instant),
    /// For as long as it takes.
    Forever,
}

impl Wait {
    /// Up to `timeout` from now.
    pub fn timeout(timeout: Duration) -> Self {
        Instant::now().checked_add(timeout).map_or(Self::Forever, Self::Until)
    }

    /// The time that is left, `None` if that is unbounded, or why there is none.
    pub fn remaining(self) -> Result<Option<Duration>, Interrupted> {
        match self {
            Self::Never => Err(Interrupted::WouldBlock),
            Self::Until(deadline) => {
                let left = deadline.checked_duration_since(Instant::now());
                left.map(Some).ok_or(Interrupted::TimedOut)
            }
            Self::Forever => Ok(None),
        }
    }
}

/// Why a wait ended early.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Interrupted {
    /// It was not allowed to block.
    WouldBlock,
    /// Its deadline passed.
    TimedOut,
    /// It was made from inside this thread's [`Driver`].
    WouldDeadlock,
}

/// An event loop that must keep running while its thread blocks.
pub trait Driver {
    /// Does the work that is ready, and says whether there was any. Fails if called from inside
    /// itself.
    fn drive(&self) -> Result<bool, Interrupted>;

    /// Ends a current or coming [`park`](Self::park).
    fn waker(&self) -> &Waker;

    /// Sleeps until there is work, the waker is woken or `timeout` has passed.
    fn park(&self, timeout: Option<Duration>);
}

thread_local! {
    static DRIVER: RefCell<Option<Rc<dyn Driver>>> = const { RefCell::new(None) };
}

/// Has every blocking call on this thread run `driver` while it waits.
pub fn set_thread_driver(driver: Option<Rc<dyn Driver>>) {
    // On a thread that is ending, the slot may be gone, and with it any driver.
    drop(DRIVER.try_with(|slot| slot.replace(driver)));
}

/// The driver that blocking calls on this thread must run.
pub fn thread_driver() -> Option<Rc<dyn Driver>> {
    DRIVER.try_with(|slot| slot.borrow().clone()).ok().flatten()
}

struct Unpark {
    thread: thread::Thread,
    woken: AtomicBool,
}

impl Wake for Unpark {
    fn wake(self: Arc<Self>) {
        // Only a hint to stop spinning; `unpark` does the ordering.
        self.woken.store(true, Ordering::Relaxed);
        self.thread.unpark();
    }
}

crate::local! {
    static UNPARK: Arc<Unpark> = Arc::new(Unpark { thread: thread::current(), woken: AtomicBool::new(false) });
}

/// Runs `future` on this thread, and with it the thread's driver if it has one.
pub fn block_on<T>(wait: Wait, future: impl Future<Output = T>) -> Result<T, Interrupted> {
    let (driver, mut future) = (thread_driver(), pin!(future));
    let unpark = UNPARK.with(Arc::clone);
    let waker = driver.as_ref().map_or_else(|| unpark.clone().into(), |it| it.waker().clone());
    loop {
        if let Poll::Ready(outcome) = future.as_mut().poll(&mut Context::from_waker(&waker)) {
            return Ok(outcome);
        }
        let mut backoff = Backoff::new(Backoff::PATIENCE);
        loop {
            let timeout = wait.remaining()?;
            match &driver {
                // A wake-up counts as work.
                Some(driver) if driver.drive()? => break,
                None if unpark.woken.swap(false, Ordering::Relaxed) => break,
                _ if backoff.snooze() => {}
                Some(driver) => driver.park(timeout),
                None => break park(timeout),
            }
        }
    }
}
