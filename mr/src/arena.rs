//! Private memory for buffers.
#![allow(unsafe_code)]

use std::alloc::Layout;
use std::ptr::NonNull;
use std::sync::OnceLock;

use memmap2::{MmapOptions, MmapRaw};

use crate::pages::settle;
use crate::{Backing, HUGEPAGE_SIZE, Memory, MemoryError, Placement};

/// Zeroed, prefaulted, page-aligned private memory.
#[derive(Debug)]
pub struct Arena {
    base: NonNull<u8>,
    size: usize,
    backing: Backing,
    owner: Owner,
}

#[derive(Debug)]
enum Owner {
    HugepageRs(Layout),
    Memmap { _map: MmapRaw },
}

// SAFETY: an arena only hands out a raw pointer; whoever reads or writes through it synchronises.
unsafe impl Send for Arena {}
// SAFETY: as for `Send`.
unsafe impl Sync for Arena {}

impl Arena {
    const SIZE_MAX: usize = 1 << 46;

    /// Makes an arena of at least `size` bytes: whole pages, or whole hugepages from 2 MiB up.
    pub fn new(size: usize, placement: impl Into<Placement>) -> Result<Self, MemoryError> {
        let Placement { pages, node } = placement.into();
        if !(1..=Self::SIZE_MAX).contains(&size) {
            return Err(MemoryError::Size { size, min: 1, max: Self::SIZE_MAX });
        }
        let huge = pages.wants_huge(size);
        let align = if huge { HUGEPAGE_SIZE } else { rustix::param::page_size() };
        let size = size.next_multiple_of(align);
        let mut arena = match huge.then(|| Self::reserved(size)).flatten() {
            Some(arena) => arena,
            None => Self::mapped(size, align)?,
        };
        let reserved = arena.backing == Backing::Reserved;
        // SAFETY: the arena owns this writable range.
        let settled = unsafe { settle(arena.base, size, huge && !reserved, node) }?;
        if !reserved {
            arena.backing = pages.accept(settled, size)?;
        }
        Ok(arena)
    }

    /// The size in bytes.
    pub fn size(&self) -> usize {
        self.size
    }

    /// The pages that the arena really got.
    pub fn backing(&self) -> Backing {
        self.backing
    }

    fn reserved(size: usize) -> Option<Self> {
        // `hugepage_rs` panics for good if its first call cannot read the page size, as when the
        // process is out of descriptors or the kernel has no reserve.
        static KNOWS_PAGE_SIZE: OnceLock<bool> = OnceLock::new();
        if KNOWS_PAGE_SIZE.get().is_none() {
            let memory = std::fs::read_to_string("/proc/meminfo").ok()?;
            KNOWS_PAGE_SIZE.get_or_init(|| memory.contains("Hugepagesize:"));
        }
        KNOWS_PAGE_SIZE.get().filter(|&&knows| knows)?;
        let layout = Layout::from_size_align(size, 1).ok()?;
        // SAFETY: the size is not zero.
        let base = NonNull::new(unsafe { hugepage_rs::alloc(layout) })?;
        Some(Self { base, size, backing: Backing::Reserved, owner: Owner::HugepageRs(layout) })
    }

    fn mapped(size: usize, align: usize) -> Result<Self, MemoryError> {
        let slack = align - rustix::param::page_size();
        let map = MmapOptions::new().len(size + slack).map_anon();
        let map = MmapRaw::from(map.map_err(MemoryError::os("mmap"))?);
        let base = map.as_mut_ptr().wrapping_add(map.as_ptr().align_offset(align));
        let base = NonNull::new(base).expect("mmap never returns page zero");
        Ok(Self { base, size, backing: Backing::Plain, owner: Owner::Memmap { _map: map } })
    }
}

// SAFETY: the range stays mapped and populated until the arena drops.
unsafe impl Memory for Arena {
    fn span(&self) -> NonNull<[u8]> {
        NonNull::slice_from_raw_parts(self.base, self.size)
    }
}

impl Drop for Arena {
    fn drop(&mut self) {
        if let Owner::HugepageRs(layout) = self.owner {
            // SAFETY: `base` came from `hugepage_rs::alloc` with this layout.
            unsafe { hugepage_rs::dealloc(self.base.as_ptr(), layout) }
        }
    }
}
