//! Which pages back a mapping, and how to get them.
#![allow(unsafe_code)]

use std::fmt;
use std::ptr::NonNull;

use rustix::mm::{Advice, madvise};

use crate::MemoryError;

/// The size of the hugepages that ringwire uses.
pub const HUGEPAGE_SIZE: usize = 2 << 20;

/// Linux 6.1 and later; neither rustix nor libc names it on every target.
const MADV_COLLAPSE: libc::c_int = 25;

/// Which pages to ask for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Pages {
    /// Reserved hugepages, else transparent ones, else plain pages. Under 2 MiB, plain pages.
    #[default]
    Best,
    /// Reserved or transparent hugepages, or an error.
    RequireHuge,
    /// Plain pages.
    Plain,
}

/// Which pages to ask for, and where.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Placement {
    /// Their kind.
    pub pages: Pages,
    /// The NUMA node to prefer. By default, that of the thread that asks.
    pub node: Option<u32>,
}

impl From<Pages> for Placement {
    fn from(pages: Pages) -> Self {
        Self { pages, node: None }
    }
}

/// The pages that a mapping really got.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Backing {
    /// Hugepages from the kernel's reserve (`vm.nr_hugepages`).
    Reserved,
    /// Transparent hugepages, throughout.
    Transparent,
    /// Plain pages, at least in part.
    Plain,
}

impl fmt::Display for Backing {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Reserved => "reserved hugepages",
            Self::Transparent => "transparent hugepages",
            Self::Plain => "plain pages",
        })
    }
}

impl Pages {
    pub(crate) fn wants_huge(self, size: usize) -> bool {
        self != Self::Plain && size >= HUGEPAGE_SIZE
    }

    pub(crate) fn accept(self, backing: Backing, size: usize) -> Result<Backing, MemoryError> {
        match (self, backing) {
            (Self::RequireHuge, Backing::Plain) => Err(MemoryError::NoHugepages { size }),
            _ => Ok(backing),
        }
    }
}

/// Faults a mapping in, on transparent hugepages if `huge` and the kernel has them, and keeps it
/// from forked children, whose copy-on-write would pull pages from under a device.
///
/// # Safety
///
/// The caller owns the writable mapping of `len` bytes at `base`.
pub(crate) unsafe fn settle(
    base: NonNull<u8>,
    len: usize,
    huge: bool,
    node: Option<u32>,
) -> Result<Backing, MemoryError> {
    if let Some(node) = node {
        let mut nodes = [0u64; 16];
        nodes.iter_mut().skip(node as usize / 64).take(1).for_each(|word| *word = 1 << (node % 64));
        // SAFETY: a policy for the caller's mapping. It is a preference, so failing is no fault.
        unsafe {
            libc::syscall(
                libc::SYS_mbind,
                base.as_ptr(),
                len,
                libc::MPOL_PREFERRED,
                &nodes,
                1025usize,
                0,
            )
        };
    }
    let advise = |offset: usize, len: usize, advice| {
        // SAFETY: the range is inside the caller's mapping, and no advice used here changes bytes.
        unsafe { madvise(base.add(offset).as_ptr().cast(), len, advice) }
            .map_err(MemoryError::os("madvise"))
    };
    advise(0, len, Advice::LinuxDontFork)?;
    let mut backing = Backing::Plain;
    if huge {
        // A collapse skips ranges with no page, and is cheapest when each has just one.
        for offset in (0..len).step_by(HUGEPAGE_SIZE) {
            advise(offset, 1, Advice::LinuxPopulateWrite)?;
        }
        // SAFETY: as above; a collapse keeps the contents.
        let collapse = || unsafe { libc::madvise(base.as_ptr().cast(), len, MADV_COLLAPSE) } == 0;
        // It succeeds only if the whole range is huge. A page that is briefly busy fails it.
        if collapse() || collapse() {
            backing = Backing::Transparent;
        }
    } else {
        // Fails only on a kernel without transparent hugepages, where pages are plain anyway.
        let _ = advise(0, len, Advice::LinuxNoHugepage);
    }
    advise(0, len, Advice::LinuxPopulateWrite)?;
    Ok(backing)
}
