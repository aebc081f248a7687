//! Rings that two processes of one user map.
#![allow(unsafe_code)]

use std::os::fd::{AsFd, OwnedFd};

use ringwire_mr::{MemoryError, Mirror, SharedPage};
use ringwire_ring::{Owner, Ring};

/// A ring's bytes, then its control words.
pub(crate) type Files = [OwnedFd; 2];

/// Takes side `S` of a new ring. The files are for the peer, which joins as the other side.
pub(crate) fn create<S: Owner>(
    (mirror, bytes): (Mirror, OwnedFd),
    start: u64,
) -> Result<(S, Files), MemoryError> {
    let (page, control) = SharedPage::new()?;
    // SAFETY: the page is new, and goes to one process of this user.
    Ok((unsafe { Ring::shared(mirror, page, start, true) }?, [bytes, control]))
}

/// Takes side `S` of a ring that the peer made.
pub(crate) fn join<S: Owner>(
    [bytes, control]: &Files,
    start: u64,
    attach: impl FnOnce(&OwnedFd) -> Result<Mirror, MemoryError>,
) -> Result<S, MemoryError> {
    let (mirror, page) = (attach(bytes)?, SharedPage::attach(control.as_fd())?);
    // SAFETY: the files come from a process of this user, which keeps the other side.
    unsafe { Ring::shared(mirror, page, start, false) }
}
