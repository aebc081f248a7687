//! Heartbeats, and noticing their absence.

use std::time::{Duration, Instant};

/// A timeout is this many checks. Counting checks, not time, means that a pause of our own is never
/// held against the peer.
const CHECKS: u32 = 10;
/// One short, so that the verdict falls inside the timeout even if timers are late.
const SILENCE_MAX: u32 = CHECKS - 1;
/// Heartbeats are considered this many times in the peer's timeout.
const BEATS: u32 = 6;

#[derive(Debug)]
pub(crate) struct Pulse {
    check: Ticker,
    beat: Ticker,
    checks_left: u32,
    spoke: bool,
    owes_beat: bool,
}

#[derive(Debug)]
struct Ticker {
    period: Duration,
    next: Option<Instant>,
}

impl Ticker {
    fn new(timeout: Option<Duration>, parts: u32, epoch: Instant, now: Instant) -> Self {
        let mut ticker = Self {
            period: timeout.unwrap_or_default() / parts,
            next: timeout.map(|_| epoch.min(now)),
        };
        ticker.fires(now);
        ticker
    }

    #[inline]
    fn fires(&mut self, now: Instant) -> bool {
        let Some(due) = self.next.filter(|&due| due <= now) else { return false };
        let late = (now - due).as_nanos() % self.period.as_nanos();
        self.next = now.checked_add(self.period - Duration::from_nanos(late as u64));
        true
    }
}

impl Pulse {
    /// The peer gets `grace` to finish setting up, or until it is first heard. Pulses with the same
    /// `epoch` tick together, so that a thousand idle channels wake a worker no more often than one.
    pub(crate) fn new(
        ours: Option<Duration>,
        theirs: Option<Duration>,
        grace: Duration,
        epoch: Instant,
        now: Instant,
    ) -> Self {
        let (check, beat) =
            (Ticker::new(ours, CHECKS, epoch, now), Ticker::new(theirs, BEATS, epoch, now));
        let grace = grace.as_nanos().checked_div(check.period.as_nanos()).unwrap_or(0);
        let checks_left = u32::try_from(grace).unwrap_or(u32::MAX).saturating_add(SILENCE_MAX);
        Self { check, beat, checks_left, spoke: false, owes_beat: theirs.is_some() }
    }

    pub(crate) fn heard(&mut self) {
        self.checks_left = SILENCE_MAX;
    }

    pub(crate) fn spoke(&mut self) {
        (self.spoke, self.owes_beat) = (true, false);
    }

    pub(crate) fn owes_beat(&self) -> bool {
        self.owes_beat
    }

    /// Returns whether the peer still counts as alive.
    pub(crate) fn tick(&mut self, now: Instant) -> bool {
        if self.beat.fires(now) {
            self.owes_beat = !std::mem::take(&mut self.spoke);
        }
        self.checks_left = self.checks_left.saturating_sub(self.check.fires(now).into());
        self.checks_left > 0
    }

    pub(crate) fn deadline(&self) -> Option<Instant> {
        self.check.next.into_iter().chain(self.beat.next).min()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const TIMEOUT: Duration = Duration::from_secs(10);

    #[test]
    fn silence_is_noticed_within_the_timeout_and_a_pause_of_our_own_is_not() {
        let start = Instant::now();
        let mut pulse = Pulse::new(Some(TIMEOUT), None, 3 * TIMEOUT, start, start);
        assert!((1..35).all(|second| pulse.tick(start + Duration::from_secs(second))), "no grace");
        pulse.heard();
        let resumed = start + 100 * TIMEOUT;
        assert!(pulse.tick(resumed));
        pulse.heard();
        let mut now = resumed;
        while pulse.tick(now) {
            now = pulse.deadline().unwrap();
        }
        assert!((TIMEOUT * 3 / 4..=TIMEOUT).contains(&(now - resumed)));
        assert_eq!(Pulse::new(None, None, TIMEOUT, start, start).deadline(), None);
    }
}
