//! Who touches which of a ring's bytes, for loom to check. Otherwise it compiles to nothing.

#[cfg(ringwire_loom)]
pub(crate) use modelled::Accesses;
#[cfg(not(ringwire_loom))]
pub(crate) use real::Accesses;

#[cfg(not(ringwire_loom))]
mod real {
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
    use loom::cell::UnsafeCell;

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
