//! Sealed memory files: a process that maps one cannot be crashed by another resizing it.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};

use memmap2::{Advice, MmapOptions, MmapRaw};
use rustix::fs::{self, MemfdFlags, SealFlags};

use crate::MemoryError;

const SEALS: SealFlags = SealFlags::SHRINK.union(SealFlags::GROW).union(SealFlags::SEAL);

pub(crate) fn create(size: usize, flags: MemfdFlags) -> Result<OwnedFd, MemoryError> {
    let flags = flags | MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING;
    let file = fs::memfd_create("ringwire", flags).map_err(MemoryError::os("memfd_create"))?;
    fs::ftruncate(&file, size as u64).map_err(MemoryError::os("ftruncate"))?;
    fs::fcntl_add_seals(&file, SEALS).map_err(MemoryError::os("sealing a memfd"))?;
    Ok(file)
}

/// Checks a file that another process sent.
pub(crate) fn verify(file: BorrowedFd<'_>, size: usize) -> Result<(), MemoryError> {
    let sealed = fs::fcntl_get_seals(file).is_ok_and(|seals| seals.contains(SEALS));
    if sealed && fs::fstat(file).is_ok_and(|stat| stat.st_size as u64 == size as u64) {
        Ok(())
    } else {
        Err(MemoryError::Foreign { size })
    }
}

/// One page, zeroed at first, that two processes can map: room for a ring's control words.
#[derive(Debug)]
pub struct SharedPage(MmapRaw);

impl SharedPage {
    /// The size of the page.
    pub const SIZE: usize = 4096;

    /// Makes a page, and the descriptor by which another process can [`attach`](Self::attach) it.
    pub fn new() -> Result<(Self, OwnedFd), MemoryError> {
        let file = create(Self::SIZE, MemfdFlags::empty())?;
        Ok((Self::attach(file.as_fd())?, file))
    }

    /// Maps a page that another process made.
    pub fn attach(file: BorrowedFd<'_>) -> Result<Self, MemoryError> {
        verify(file, Self::SIZE)?;
        let map = MmapOptions::new().len(Self::SIZE).populate().map_raw(file.as_raw_fd());
        let map = map.map_err(MemoryError::os("mmap"))?;
        map.advise(Advice::DontFork).map_err(MemoryError::os("madvise"))?;
        Ok(Self(map))
    }

    /// The start of the page, valid while `self` lives.
    pub fn as_ptr(&self) -> *mut u8 {
        self.0.as_mut_ptr()
    }
}
