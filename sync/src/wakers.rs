use std::sync::Arc;
use std::task::{Wake, Waker};

use crate::{Mutex, lock};

/// Everyone who waits for one thing. As a waker, it wakes them all.
#[derive(Debug, Default)]
pub struct Wakers(Mutex<Vec<Waker>>);

impl Wakers {
    /// Adds `waker` until the next wake-up, unless it is there already.
    pub fn register(&self, waker: &Waker) {
        let mut wakers = lock(&self.0);
        if !wakers.iter().any(|known| known.will_wake(waker)) {
            wakers.push(waker.clone());
        }
    }

    /// Wakes and forgets them all.
    pub fn wake_all(&self) {
        let mut wakers = lock(&self.0);
        // One is the rule, and then the list keeps its allocation.
        let (last, rest) = (
            wakers.pop(),
            if wakers.is_empty() { Vec::new() } else { std::mem::take(&mut *wakers) },
        );
        drop(wakers);
        rest.into_iter().chain(last).for_each(Waker::wake);
    }
}

impl Wake for Wakers {
    fn wake(self: Arc<Self>) {
        self.wake_all();
    }
}
