//! mimalloc, called directly.
#![allow(unsafe_code)]

use std::ffi::c_void;

use anyhow::Result;
use libmimalloc_sys::{mi_free, mi_malloc};
use ringwire_cli::harness::{Job, Length, Measurement, churn};

struct Block(*mut c_void);

// SAFETY: mimalloc frees on any thread.
unsafe impl Send for Block {}

impl Drop for Block {
    #[inline(always)]
    fn drop(&mut self) {
        // SAFETY: it came from `mi_malloc`.
        unsafe { mi_free(self.0) }
    }
}

pub fn run(job: Job, length: Length) -> Result<Measurement> {
    // SAFETY: it has no preconditions.
    churn::run(job, length, || Ok(Block(unsafe { mi_malloc(job.size) })))
}
