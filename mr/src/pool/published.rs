//! Tables that are read without a lock while they change.
//!
//! An epoch only decides when an old *table* can be freed. It never keeps memory for a device.

#[cfg(ringwire_loom)]
pub(super) use modelled::Published;
#[cfg(not(ringwire_loom))]
pub(super) use real::Published;

#[cfg(not(ringwire_loom))]
#[allow(unsafe_code)]
mod real {
    use std::sync::LazyLock;
    use std::sync::atomic::Ordering;

    use crossbeam_epoch::{Atomic, Collector, Guard, LocalHandle, Owned};

    /// Pinning runs a collector's garbage. The global one's could be anything, even a buffer's drop
    /// in the middle of the pool's own work.
    fn pin() -> Guard {
        static COLLECTOR: LazyLock<Collector> = LazyLock::new(Collector::new);
        thread_local! {
            static HANDLE: LocalHandle = COLLECTOR.register();
        }
        HANDLE.try_with(LocalHandle::pin).unwrap_or_else(|_| COLLECTOR.register().pin())
    }

    pub(in crate::pool) struct Published<T>(Atomic<Vec<T>>);

    impl<T> Default for Published<T> {
        fn default() -> Self {
            Self(Atomic::new(Vec::new()))
        }
    }

    impl<T: Clone + Send + 'static> Published<T> {
        pub(in crate::pool) fn read<R>(&self, read: impl FnOnce(&[T]) -> R) -> R {
            let guard = pin();
            // SAFETY: never null, and freed only after the guard. Acquire pairs with `update`.
            read(unsafe { self.0.load(Ordering::Acquire, &guard).deref() })
        }

        /// Updates must not overlap, or one is lost.
        pub(in crate::pool) fn update(&self, change: impl FnOnce(&mut Vec<T>)) {
            let mut table = self.read(<[T]>::to_vec);
            change(&mut table);
            let guard = pin();
            // SAFETY: the swap makes the old table unreachable. Release pairs with `read`.
            unsafe {
                guard.defer_destroy(self.0.swap(Owned::new(table), Ordering::AcqRel, &guard))
            };
            // Otherwise a thread keeps dozens of old tables before it frees any.
            guard.flush();
        }
    }

    impl<T> Drop for Published<T> {
        fn drop(&mut self) {
            // SAFETY: no reader is left.
            drop(unsafe { std::mem::replace(&mut self.0, Atomic::null()).into_owned() });
        }
    }
}

/// crossbeam-epoch has models of its own. Here a reader may likewise see an outdated table.
#[cfg(ringwire_loom)]
mod modelled {
    use ringwire_sync::{Mutex, lock};

    pub(in crate::pool) struct Published<T>(Mutex<Vec<T>>);

    impl<T> Default for Published<T> {
        fn default() -> Self {
            Self(Mutex::default())
        }
    }

    impl<T: Clone> Published<T> {
        pub(in crate::pool) fn read<R>(&self, read: impl FnOnce(&[T]) -> R) -> R {
            let table = lock(&self.0).clone();
            read(&table)
        }

        pub(in crate::pool) fn update(&self, change: impl FnOnce(&mut Vec<T>)) {
            change(&mut lock(&self.0));
        }
    }
}
