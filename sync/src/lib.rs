//! How ringwire's crates wait, and the seam at which loom replaces what they wait with.

mod backoff;
mod seam;
mod wait;
mod wakers;

pub use backoff::Backoff;
pub use seam::*;
pub use wait::{
    Driver, Interrupted, Wait, block_on, is_spinning, set_thread_driver, spinning_waker,
    thread_driver,
};
pub use wakers::Wakers;
