//! How long to spin before sleeping, learnt from who else wants this core.

use std::cell::Cell;
use std::time::{Duration, Instant};

/// A yield that takes longer than this ran another thread.
const SWITCHED: Duration = Duration::from_nanos(1500);
/// A yield that takes longer than this lost a time slice to a thread that does not yield back.
const OUSTED: Duration = Duration::from_micros(500);
/// How long a thread with a core to itself spins between yields.
const SPIN: Duration = Duration::from_micros(25);
/// How long an ousted thread spins before it sleeps: about what a sleep and wake-up cost.
const SPIN_CROWDED: Duration = Duration::from_micros(2);
/// The scheduler can refuse a yield, and another waiter can give the core straight back.
const DOUBTS: u32 = 16;
const CROWDED_MIN: Duration = Duration::from_millis(1);
const CROWDED_MAX: Duration = Duration::from_secs(1);
const SPINS_PER_CLOCK_READ: u32 = 32;

#[derive(Clone, Copy)]
enum Core {
    /// Spin, and yield rarely.
    Alone,
    /// Other waiters take turns here: yield every time, until this many yields have run no one.
    Shared { doubts_left: u32 },
    /// A yield would cost a time slice, whereas a sleeper is run as soon as it is woken: sleep.
    Crowded { until: Instant },
}

thread_local! {
    static CORE: Cell<Core> = const { Cell::new(Core::Alone) };
    static LAST_CROWDING: Cell<Option<(Instant, Duration)>> = const { Cell::new(None) };
}

/// Paces one wait: spins while the core is free, yields while it is shared, and says when to sleep.
#[derive(Debug)]
pub struct Backoff {
    patience: Duration,
    spins: u32,
    /// When the wait began and when it last yielded; unread in waits that end at once.
    clock: Option<(Instant, Instant)>,
}

impl Backoff {
    /// How long a wait stays awake by default.
    pub const PATIENCE: Duration = Duration::from_micros(200);

    /// Starts a wait that should stay awake for `patience`.
    #[inline]
    pub fn new(patience: Duration) -> Self {
        Self { patience, spins: 0, clock: None }
    }

    /// Lets a moment pass, or returns `false` if the caller had better sleep.
    #[inline]
    pub fn snooze(&mut self) -> bool {
        if cfg!(ringwire_loom) || crate::is_simulated() {
            return false;
        }
        self.spins = self.spins.wrapping_add(1);
        if !self.spins.is_multiple_of(SPINS_PER_CLOCK_READ) && matches!(CORE.get(), Core::Alone) {
            // A pause is as long as a cache line takes to cross, so the first looks go without.
            if self.spins > SPINS_PER_CLOCK_READ {
                std::hint::spin_loop();
            }
            return true;
        }
        self.consult_clock()
    }

    fn consult_clock(&mut self) -> bool {
        let now = Instant::now();
        let (began, yielded) = *self.clock.get_or_insert((now, now));
        if now - began >= self.patience {
            return false;
        }
        match CORE.get() {
            Core::Alone if now - yielded < SPIN => return true,
            Core::Crowded { until } if now < until && self.patience != Duration::MAX => {
                return now - began < SPIN_CROWDED;
            }
            _ => std::thread::yield_now(),
        }
        let back = Instant::now();
        self.clock = Some((began, back));
        CORE.set(match (back - now, CORE.get()) {
            (away, Core::Shared { doubts_left: doubts @ 1.. }) if away < SWITCHED => {
                Core::Shared { doubts_left: doubts - 1 }
            }
            (away, _) if away < SWITCHED => Core::Alone,
            (away, _) if away < OUSTED => Core::Shared { doubts_left: DOUBTS },
            _ => Core::Crowded { until: crowded_until(back) },
        });
        true
    }
}

/// Finding out whether the core is still crowded costs a time slice, so do it ever more rarely.
fn crowded_until(now: Instant) -> Instant {
    let period = match LAST_CROWDING.get() {
        Some((ended, period)) if now < ended + 20 * CROWDED_MIN => (4 * period).min(CROWDED_MAX),
        _ => CROWDED_MIN,
    };
    LAST_CROWDING.set(Some((now + period, period)));
    now + period
}
