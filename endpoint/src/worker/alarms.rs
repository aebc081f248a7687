//! Wakers that a worker wakes at given times, for futures that have no executor's timer.

use std::collections::BTreeMap;
use std::task::Waker;
use std::time::Instant;

#[derive(Default)]
pub(crate) struct Alarms(BTreeMap<Instant, Vec<Waker>>);

impl Alarms {
    pub(crate) fn set(&mut self, time: Instant, waker: Waker) {
        self.0.entry(time).or_default().push(waker);
    }

    #[inline]
    pub(super) fn next(&self) -> Option<Instant> {
        self.0.first_key_value().map(|(&time, _)| time)
    }

    /// Wakes those that are due at `now`, or all.
    #[inline]
    pub(super) fn sound(&mut self, now: Option<Instant>) {
        while let Some(due) =
            self.0.first_entry().filter(|it| now.is_none_or(|now| *it.key() <= now))
        {
            due.remove().into_iter().for_each(Waker::wake);
        }
    }
}
