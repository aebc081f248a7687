//! Blocking until the other side of a ring has made progress.

use ringwire_sync::{Backoff, Interrupted, Wait, thread_driver};

use crate::{Ring, Side};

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
