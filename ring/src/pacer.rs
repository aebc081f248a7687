//! Keeping a side that has caught up from slowing the side that it follows.
//!
//! Each look at the other side's position takes that cache line away from it, and it stalls to get
//! the line back. A follower that looks every few messages so sets the pace for both; one that lets
//! a burst gather first costs it almost nothing.

/// With this much to do, the next look is far enough away.
pub(crate) const GATHERED: u64 = 16 << 10;
const PAUSES_MIN: u32 = 16;
const PAUSES_MAX: u32 = 512;
/// With this many bytes to a pause, about 1 GB/s, a stream is heavy enough to be worth a longer one.
const HEAVY: u64 = 16;
const SKIPS_MAX: u32 = 256;

/// Pauses longer while the stream is heavy, and stops pausing while that gathers nothing, as when
/// one thread plays both sides.
#[derive(Debug, Default)]
pub(crate) struct Pacer {
    pauses: u32,
    skips: u32,
    penalty: u32,
}

impl Pacer {
    /// Pauses, unless that has lately been useless. If it did, report back with `learn`.
    #[inline]
    pub(crate) fn pause(&mut self) -> bool {
        if cfg!(ringwire_loom) || self.skips > 0 {
            self.skips = self.skips.saturating_sub(1);
            return false;
        }
        (0..self.pauses.max(PAUSES_MIN)).for_each(|_| std::hint::spin_loop());
        true
    }

    #[inline]
    pub(crate) fn learn(&mut self, gathered: u64) {
        let is_heavy = gathered >= HEAVY * u64::from(self.pauses.max(2 * PAUSES_MIN));
        let pauses =
            if is_heavy && gathered < 2 * GATHERED { 2 * self.pauses } else { self.pauses / 2 };
        self.pauses = pauses.clamp(PAUSES_MIN, PAUSES_MAX);
        self.penalty = if gathered > 0 { 0 } else { (2 * self.penalty).clamp(1, SKIPS_MAX) };
        self.skips = self.penalty;
    }
}
