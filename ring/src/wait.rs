//! Waiting until the other side of a ring has made progress, as a thread or as a task.

use std::task::{Poll, Waker};

use ringwire_sync::{Backoff, Interrupted, Wait, is_spinning, thread_driver};

use crate::{Ring, SendError, Side};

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
        } else if backoff.snooze() {
        } else if let Some(driver) = &driver {
            match poll_for(owner, side, driver.waker(), &mut ready) {
                Poll::Ready(outcome) => return Ok(outcome),
                Poll::Pending => driver.park(timeout),
            }
        } else {
            let ring = owner.as_ref();
            let armed = ring.signal(side).arm_thread(ring.flag(side));
            ring.barrier();
            match ready(owner) {
                Some(outcome) => return Ok(outcome),
                None => {
                    owner.as_ref().signal(side).sleep(owner.as_ref().flag(side), armed, timeout)
                }
            }
        }
    }
}

/// Returns what `ready` does, or has `waker` woken when that may have changed.
#[inline]
pub(crate) fn poll_for<O: AsRef<Ring>, T>(
    owner: &mut O,
    side: Side,
    waker: &Waker,
    mut ready: impl FnMut(&mut O) -> Option<T>,
) -> Poll<T> {
    let mut outcome = ready(owner);
    if outcome.is_none() && !is_spinning(waker) {
        owner.as_ref().arm_with(side, waker);
        owner.as_ref().barrier();
        outcome = ready(owner);
    }
    outcome.map_or(Poll::Pending, Poll::Ready)
}

impl AsRef<Ring> for Ring {
    fn as_ref(&self) -> &Ring {
        self
    }
}

impl Ring {
    /// Waits until `ready` returns something, or the consumer is gone. Whoever changes its answer
    /// must [`notify`](Self::notify) the producer, as the consumer does when it releases.
    #[inline]
    pub fn wait_as_producer<T>(
        &self,
        wait: Wait,
        mut ready: impl FnMut() -> Option<T>,
    ) -> Result<T, SendError> {
        wait_for(&mut &*self, Side::Producer, wait, |_| or_closed(self.check_open(), ready()))?
    }

    /// Returns what `ready` does, or has `waker` woken as `side` when that may have changed.
    pub fn poll<T>(
        &self,
        side: Side,
        waker: &Waker,
        mut ready: impl FnMut() -> Option<T>,
    ) -> Poll<T> {
        poll_for(&mut &*self, side, waker, |_| ready())
    }

    /// Like [`wait_as_producer`](Self::wait_as_producer), for a task.
    pub fn poll_as_producer<T>(
        &self,
        waker: &Waker,
        mut ready: impl FnMut() -> Option<T>,
    ) -> Poll<Result<T, SendError>> {
        self.poll(Side::Producer, waker, || or_closed(self.check_open(), ready()))
    }
}

/// `open` is read first, so that what the consumer did before it ended still counts.
#[inline]
pub(crate) fn or_closed<T>(
    open: Result<(), SendError>,
    ready: Option<T>,
) -> Option<Result<T, SendError>> {
    ready.map(Ok).or(open.err().map(Err))
}
