//! What loom replaces: atomics, the asymmetric barrier, the futex, and who may touch which bytes.

pub(crate) use std::sync::atomic::Ordering;

#[cfg(ringwire_loom)]
pub(crate) use modelled::*;
#[cfg(not(ringwire_loom))]
pub(crate) use real::*;

/// Who can see a ring.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Scope {
    Process,
    Machine,
}

/// loom's atomics panic while a failed model unwinds, so destructors must then leave them alone.
#[inline(always)]
pub(crate) fn model_has_failed() -> bool {
    cfg!(ringwire_loom) && std::thread::panicking()
}

#[cfg(not(ringwire_loom))]
mod real {
    pub(crate) use std::sync::Mutex;
    use std::sync::OnceLock;
    pub(crate) use std::sync::atomic::{AtomicU32, AtomicU64, fence};
    use std::time::Duration;

    use rustix::thread::{MembarrierCommand, futex, membarrier};

    use super::{Ordering, Scope};

    /// Lets `heavy_barrier` reach this process's threads.
    pub(crate) fn register_for_barriers(scope: Scope) -> rustix::io::Result<()> {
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
    pub(crate) fn light_barrier() {
        std::sync::atomic::compiler_fence(Ordering::SeqCst);
    }

    /// Makes every running thread in `scope` execute a full fence.
    pub(crate) fn heavy_barrier(scope: Scope) {
        membarrier(match scope {
            Scope::Process => MembarrierCommand::PrivateExpedited,
            Scope::Machine => MembarrierCommand::GlobalExpedited,
        })
        .expect("the ring registered for barriers when it was made");
    }

    #[derive(Debug, Default)]
    pub(crate) struct Futex(());

    impl Futex {
        /// Sleeps unless `word` has changed. May return early; callers check again.
        pub(crate) fn wait(&self, word: &AtomicU32, expected: u32, timeout: Option<Duration>) {
            let timeout = timeout.and_then(|timeout| timeout.try_into().ok());
            let _ = futex::wait(word, futex::Flags::empty(), expected, timeout.as_ref());
        }

        pub(crate) fn wake(&self, word: &AtomicU32) {
            let _ = futex::wake(word, futex::Flags::empty(), i32::MAX as u32);
        }
    }

    #[derive(Debug)]
    pub(crate) struct Accesses;

    impl Accesses {
        pub(crate) fn new(_capacity: usize) -> Self {
            Self
        }

        #[inline(always)]
        pub(crate) fn read(&self, _position: u64, _len: usize) {}

        #[inline(always)]
        pub(crate) fn write(&self, _position: u64, _len: usize) {}
    }
}

#[cfg(ringwire_loom)]
mod modelled {
    use std::time::Duration;

    use loom::cell::UnsafeCell;
    use loom::sync::Condvar;
    pub(crate) use loom::sync::Mutex;
    pub(crate) use loom::sync::atomic::{AtomicU32, AtomicU64, fence};

    use super::{Ordering, Scope};

    pub(crate) fn register_for_barriers(_: Scope) -> rustix::io::Result<()> {
        Ok(())
    }

    pub(crate) fn light_barrier() {
        fence(Ordering::SeqCst);
    }

    pub(crate) fn heavy_barrier(_: Scope) {
        fence(Ordering::SeqCst);
    }

    #[derive(Debug, Default)]
    pub(crate) struct Futex(Mutex<()>, Condvar);

    impl Futex {
        pub(crate) fn wait(&self, word: &AtomicU32, expected: u32, timeout: Option<Duration>) {
            assert!(timeout.is_none(), "loom has no clock; model try or blocking calls");
            let guard = self.0.lock().unwrap();
            if word.load(Ordering::Relaxed) == expected {
                drop(self.1.wait(guard));
            }
        }

        pub(crate) fn wake(&self, _: &AtomicU32) {
            let _guard = self.0.lock().unwrap();
            self.1.notify_all();
        }
    }

    /// One cell per eight bytes, the unit in which records change hands.
    #[derive(Debug)]
    pub(crate) struct Accesses(Vec<UnsafeCell<()>>);

    // SAFETY: the cells hold nothing. They are there for loom to check.
    #[allow(unsafe_code)]
    unsafe impl Sync for Accesses {}

    impl Accesses {
        pub(crate) fn new(capacity: usize) -> Self {
            Self((0..capacity / 8).map(|_| UnsafeCell::new(())).collect())
        }

        fn cells(&self, position: u64, len: usize) -> impl Iterator<Item = &UnsafeCell<()>> {
            let words = position as usize / 8..(position as usize + len).div_ceil(8);
            words.map(|word| &self.0[word % self.0.len()])
        }

        pub(crate) fn read(&self, position: u64, len: usize) {
            self.cells(position, len).for_each(|cell| cell.with(|_| ()));
        }

        pub(crate) fn write(&self, position: u64, len: usize) {
            self.cells(position, len).for_each(|cell| cell.with_mut(|_| ()));
        }
    }
}
