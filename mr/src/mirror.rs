//! Ring memory: one file mapped twice, back to back.
#![allow(unsafe_code)]

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::ptr::{self, NonNull};

use rustix::fs::{self, MemfdFlags};
use rustix::mm::{self, MapFlags, ProtFlags};

use crate::pages::settle;
use crate::pool::RingLease;
use crate::{Backing, HUGEPAGE_SIZE, Memory, MemoryError, Pages, Placement, memfd};

/// Prefaulted memory in which byte `i` and byte `i + capacity` are the same byte, so that any range
/// of up to `capacity` bytes is one slice, even across the end.
#[derive(Debug)]
pub struct Mirror {
    base: NonNull<u8>,
    capacity: usize,
    backing: Backing,
    // Declared first, so that the pool stops listing the ring before it is unmapped.
    pub(crate) lease: Option<RingLease>,
    _addresses: Reservation,
}

// SAFETY: a mirror only hands out a raw pointer; whoever reads or writes through it synchronises.
unsafe impl Send for Mirror {}
// SAFETY: as for `Send`.
unsafe impl Sync for Mirror {}

impl Mirror {
    /// The largest capacity.
    pub const CAPACITY_MAX: usize = 1 << 30;

    /// Makes zeroed memory of at least `capacity` bytes, and the descriptor by which another
    /// process can [`attach`](Self::attach) it. The capacity is rounded up to a power of two and to
    /// a page.
    pub fn new(
        capacity: usize,
        placement: impl Into<Placement>,
    ) -> Result<(Self, OwnedFd), MemoryError> {
        let (capacity, placement) = (Self::round(capacity)?, placement.into());
        let create = |flags| {
            let file = memfd::create(capacity, flags)?;
            Ok((Self::map(file.as_fd(), capacity, placement)?, file))
        };
        if placement.pages.wants_huge(capacity)
            && let Ok(reserved) = create(MemfdFlags::HUGETLB | MemfdFlags::HUGE_2MB)
        {
            return Ok(reserved);
        }
        create(MemfdFlags::empty())
    }

    /// Maps memory that another process made with the same `capacity`.
    pub fn attach(
        file: BorrowedFd<'_>,
        capacity: usize,
        pages: Pages,
    ) -> Result<Self, MemoryError> {
        let capacity = Self::round(capacity)?;
        memfd::verify(file, capacity)?;
        Self::map(file, capacity, pages.into())
    }

    /// The length of one view.
    pub fn capacity(&self) -> usize {
        self.capacity
    }

    /// The pages that the memory really got.
    pub fn backing(&self) -> Backing {
        self.backing
    }

    /// Its index among [`Pool::regions`](crate::Pool::regions), if it is from a fixed-size pool.
    pub fn region_index(&self) -> Option<u16> {
        self.lease.as_ref()?.index
    }

    pub(crate) fn round(size: usize) -> Result<usize, MemoryError> {
        if !(1..=Self::CAPACITY_MAX).contains(&size) {
            return Err(MemoryError::Size { size, min: 1, max: Self::CAPACITY_MAX });
        }
        Ok(size.next_power_of_two().max(rustix::param::page_size()))
    }

    fn map(
        file: BorrowedFd<'_>,
        capacity: usize,
        Placement { pages, node }: Placement,
    ) -> Result<Self, MemoryError> {
        let system = fs::fstatfs(file).map_err(MemoryError::os("fstatfs"))?;
        let reserved = system.f_type == libc::HUGETLBFS_MAGIC;
        if reserved && (system.f_bsize as usize != HUGEPAGE_SIZE || capacity < HUGEPAGE_SIZE) {
            return Err(MemoryError::Foreign { size: capacity });
        }
        if reserved {
            // A fixed mapping that fails leaves a hole among our addresses. This one takes the
            // hugepages first, or fails harmlessly; they then stay with the file.
            let trial = memmap2::MmapOptions::new().len(capacity).map_raw(file.as_raw_fd());
            trial.map_err(MemoryError::os("mmap"))?;
        }
        let align = capacity.min(HUGEPAGE_SIZE);
        let addresses = Reservation::new(2 * capacity + align)?;
        let start = addresses.start.cast::<u8>();
        let base = start.wrapping_add(start.align_offset(align));
        for view in [base, base.wrapping_add(capacity)] {
            let (access, flags) =
                (ProtFlags::READ | ProtFlags::WRITE, MapFlags::SHARED | MapFlags::FIXED);
            // SAFETY: the view lies inside `addresses`, which nothing else uses.
            let mapped = unsafe { mm::mmap(view.cast(), capacity, access, flags, file, 0) };
            if let Err(cause) = mapped {
                addresses.release_around(view, capacity);
                return Err(MemoryError::os("mmap")(cause));
            }
        }
        let base = NonNull::new(base).expect("mmap never returns page zero");
        // SAFETY: both views were just mapped, writable.
        let backing =
            unsafe { settle(base, 2 * capacity, !reserved && pages.wants_huge(capacity), node) }?;
        let backing = pages.accept(if reserved { Backing::Reserved } else { backing }, capacity)?;
        Ok(Self { base, capacity, backing, lease: None, _addresses: addresses })
    }
}

// SAFETY: both views stay mapped and populated until the mirror drops.
unsafe impl Memory for Mirror {
    fn span(&self) -> NonNull<[u8]> {
        NonNull::slice_from_raw_parts(self.base, 2 * self.capacity)
    }
}

/// A range of addresses that is ours to map over.
#[derive(Debug)]
struct Reservation {
    start: *mut std::ffi::c_void,
    len: usize,
}

impl Reservation {
    fn new(len: usize) -> Result<Self, MemoryError> {
        let flags = MapFlags::PRIVATE | MapFlags::NORESERVE;
        // SAFETY: the kernel picks unused addresses.
        let start = unsafe { mm::mmap_anonymous(ptr::null_mut(), len, ProtFlags::empty(), flags) };
        Ok(Self { start: start.map_err(MemoryError::os("mmap"))?, len })
    }

    /// Unmaps all but a hole, in which another thread may have mapped something by now.
    fn release_around(mut self, hole: *mut u8, len: usize) {
        let before = hole.addr() - self.start.addr();
        drop(Self { start: hole.wrapping_add(len).cast(), len: self.len - before - len });
        self.len = before;
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        // SAFETY: the range is ours, and pointers into it are valid only while the mirror lives.
        let _ = unsafe { mm::munmap(self.start, self.len) };
    }
}
