//! What loom replaces: atomics, the asymmetric barrier, the futex, and thread-locals.

pub use std::sync::atomic::Ordering;

#[cfg(ringwire_loom)]
pub use modelled::*;
#[cfg(not(ringwire_loom))]
pub use real::*;

/// Whose threads a barrier must reach.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scope {
    /// This process's.
    Process,
    /// Those of every process that has registered.
    Machine,
}

/// loom's atomics panic while a failed model unwinds, so destructors must then leave them alone.
#[inline(always)]
pub fn model_has_failed() -> bool {
    cfg!(ringwire_loom) && std::thread::panicking()
}

/// A time that is the same for the whole process, and at which every simulation starts.
pub fn origin() -> std::time::Instant {
    static ORIGIN: std::sync::LazyLock<std::time::Instant> =
        std::sync::LazyLock::new(std::time::Instant::now);
    *ORIGIN
}

/// Locks a mutex whose data stays valid even if a holder panicked.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}

#[cfg(not(ringwire_loom))]
mod real {
    use std::cell::Cell;
    use std::sync::OnceLock;
    pub use std::sync::atomic::{
        AtomicBool, AtomicPtr, AtomicU8, AtomicU32, AtomicU64, AtomicUsize, fence,
    };
    pub use std::sync::{Mutex, MutexGuard};
    pub use std::thread;
    use std::time::{Duration, Instant};

    use rustix::thread::{MembarrierCommand, futex, membarrier};

    use super::{Ordering, Scope};

    /// Lets `heavy_barrier` reach this process's threads.
    pub fn register_for_barriers(scope: Scope) -> rustix::io::Result<()> {
        static REGISTERED: [OnceLock<rustix::io::Result<()>>; 2] = [const { OnceLock::new() }; 2];
        *REGISTERED[scope as usize].get_or_init(|| {
            membarrier(match scope {
                Scope::Process => MembarrierCommand::RegisterPrivateExpedited,
                Scope::Machine => MembarrierCommand::RegisterGlobalExpedited,
            })
        })
    }

    /// Free, and yet a full fence towards any thread that runs `heavy_barrier`.
    #[inline(always)]
    pub fn light_barrier() {
        std::sync::atomic::compiler_fence(Ordering::SeqCst);
    }

    /// Makes every running thread in `scope` execute a full fence.
    pub fn heavy_barrier(scope: Scope) {
        membarrier(match scope {
            Scope::Process => MembarrierCommand::PrivateExpedited,
            Scope::Machine => MembarrierCommand::GlobalExpedited,
        })
        .expect("the caller registered for barriers first");
    }

    /// Sleeping on a word, which may be in memory that another process shares.
    #[derive(Debug, Default)]
    pub struct Futex(());

    impl Futex {
        /// Sleeps unless `word` has changed. May return early; callers check again.
        pub fn wait(&self, word: &AtomicU32, expected: u32, timeout: Option<Duration>) {
            let timeout = timeout.and_then(|timeout| timeout.try_into().ok());
            let _ = futex::wait(word, futex::Flags::empty(), expected, timeout.as_ref());
        }

        /// Wakes all who sleep on `word`.
        pub fn wake(&self, word: &AtomicU32) {
            let _ = futex::wake(word, futex::Flags::empty(), i32::MAX as u32);
        }
    }

    std::thread_local! {
        static SIMULATED: Cell<Option<Instant>> = const { Cell::new(None) };
    }

    /// The time. A simulated clock moves a little with each look, so that no loop can stop it.
    #[inline]
    pub fn now() -> Instant {
        let simulated = SIMULATED.get();
        simulated
            .inspect(|&time| SIMULATED.set(Some(time + Duration::from_nanos(100))))
            .unwrap_or_else(Instant::now)
    }

    /// Gives this thread a clock of its own, moves that, or takes it away.
    pub fn set_simulated_time(time: Option<Instant>) {
        SIMULATED.set(time);
    }

    /// Whether this thread has a clock of its own.
    #[inline]
    pub fn is_simulated() -> bool {
        SIMULATED.get().is_some()
    }

    /// Sleeps until the thread is unparked, or spuriously.
    pub fn park(timeout: Option<Duration>) {
        timeout.map_or_else(thread::park, thread::park_timeout);
    }

    /// Declares a thread-local, of which loom gives each modelled thread its own.
    #[macro_export]
    macro_rules! local {
        ($($declaration:tt)*) => { std::thread_local! { $($declaration)* } };
    }
}

#[cfg(ringwire_loom)]
#[allow(missing_docs)]
mod modelled {
    use std::time::Duration;

    use loom::sync::Condvar;
    pub use loom::sync::atomic::{
        AtomicBool, AtomicPtr, AtomicU8, AtomicU32, AtomicU64, AtomicUsize, fence,
    };
    pub use loom::sync::{Mutex, MutexGuard};
    pub use loom::{self, thread};

    use super::{Ordering, Scope};

    pub fn register_for_barriers(_: Scope) -> rustix::io::Result<()> {
        Ok(())
    }

    pub fn light_barrier() {
        fence(Ordering::SeqCst);
    }

    pub fn heavy_barrier(_: Scope) {
        fence(Ordering::SeqCst);
    }

    #[derive(Debug, Default)]
    pub struct Futex(Mutex<()>, Condvar);

    impl Futex {
        pub fn wait(&self, word: &AtomicU32, expected: u32, timeout: Option<Duration>) {
            assert!(timeout.is_none(), "loom has no clock; model try or blocking calls");
            let guard = self.0.lock().unwrap();
            if word.load(Ordering::Relaxed) == expected {
                drop(self.1.wait(guard));
            }
        }

        pub fn wake(&self, _: &AtomicU32) {
            let _guard = self.0.lock().unwrap();
            self.1.notify_all();
        }
    }

    /// A model must take the same steps on every run, so its clock stands still.
    pub fn now() -> std::time::Instant {
        super::origin()
    }

    pub fn set_simulated_time(_: Option<std::time::Instant>) {}

    pub fn is_simulated() -> bool {
        false
    }

    pub fn park(timeout: Option<Duration>) {
        assert!(timeout.is_none(), "loom has no clock; model try or blocking calls");
        thread::park();
    }

    #[macro_export]
    macro_rules! local {
        (static $name:ident: $type:ty = const $value:block;) => { $crate::local! { static $name: $type = $value; } };
        ($($declaration:tt)*) => { $crate::loom::thread_local! { $($declaration)* } };
    }
}
