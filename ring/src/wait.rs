//! Blocking until the other side of a ring has made progress.

use std::cell::RefCell;
use std::rc::Rc;
use std::task::Waker;
use std::time::{Duration, Instant};

use crate::{Backoff, Ring, Side};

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

/// An event loop that must keep running while its thread blocks on a ring.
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

/// Waits as `side` of the ring in `owner` until `ready` returns something.
#[inline]
pub(crate) fn wait_for<O: AsRef<Ring>, T>(
    owner: &mut O,
    side: Side,
    wait: Wait,
    mut ready: impl FnMut(&mut O) -> Option<T>,
) -> Result<T, Interrupted> {
    if let Some(outcome) = ready(owner) {
        return Ok(outcome);
    } else if wait == Wait::Never {
        return Err(Interrupted::WouldBlock);
    }
    let driver = thread_driver();
    let mut backoff = Backoff::new(Backoff::PATIENCE);
    loop {
        let worked = driver.as_ref().map_or(Ok(false), |driver| driver.drive())?;
        if let Some(outcome) = ready(owner) {
            return Ok(outcome);
        }
        let timeout = wait.remaining()?;
        if worked {
            backoff = Backoff::new(Backoff::PATIENCE);
        } else if !backoff.snooze() {
            let ring = owner.as_ref();
            let armed = match &driver {
                Some(driver) => {
                    ring.set_waker(side, driver.waker());
                    ring.arm(side);
                    0
                }
                None => ring.signal(side).arm_thread(ring.flag(side)),
            };
            ring.barrier();
            if let Some(outcome) = ready(owner) {
                return Ok(outcome);
            }
            let ring = owner.as_ref();
            match &driver {
                Some(driver) => driver.park(timeout),
                None => ring.signal(side).sleep(ring.flag(side), armed, timeout),
            }
        }
    }
}
