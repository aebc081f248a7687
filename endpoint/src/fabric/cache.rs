//! Turning off the provider's registration cache.
//!
//! With the cache on, verbs gives every region remote read and write rights and keeps its key live
//! after it is closed. The documented switch is an environment variable, which a library cannot set
//! safely. A cache also needs a memory monitor, so we install one that refuses to start.

use std::ffi::{c_int, c_void};
use std::ptr;
use std::sync::OnceLock;

use ringwire_sys::{self as sys, Library, fid_mem_monitor};

use crate::Error;

/// Call before opening a domain on a provider that caches. It holds for the whole process.
pub(crate) fn disable(library: &Library) -> Result<(), Error> {
    static DISABLED: OnceLock<bool> = OnceLock::new();
    if *DISABLED.get_or_init(|| import_refusing_monitor(library)) {
        return Ok(());
    }
    Err(Error::Setting(
        "other code in this process has turned on libfabric's registration cache, which would \
         expose ringwire's memory to peers; set FI_MR_CACHE_MAX_COUNT=0"
            .into(),
    ))
}

fn import_refusing_monitor(library: &Library) -> bool {
    extern "C" fn refuse(_: *mut fid_mem_monitor) -> c_int {
        -sys::FI_ENOSYS
    }
    extern "C" fn stop(_: *mut fid_mem_monitor) {}
    extern "C" fn subscribe(_: *mut fid_mem_monitor, _: *const c_void, _: usize) -> c_int {
        -sys::FI_ENOSYS
    }
    extern "C" fn unsubscribe(_: *mut fid_mem_monitor, _: *const c_void, _: usize) {}
    extern "C" fn valid(_: *mut fid_mem_monitor, _: *const c_void, _: usize) -> bool {
        false
    }
    // libfabric keeps both for the life of the process.
    let export_ops = Box::into_raw(Box::new(sys::fi_ops_mem_monitor {
        size: size_of::<sys::fi_ops_mem_monitor>(),
        start: Some(refuse),
        stop: Some(stop),
        subscribe: Some(subscribe),
        unsubscribe: Some(unsubscribe),
        valid: Some(valid),
    }));
    let fid = sys::fid { fclass: sys::FI_CLASS_MEM_MONITOR as usize, ..Default::default() };
    let monitor =
        Box::into_raw(Box::new(fid_mem_monitor { fid, export_ops, ..Default::default() }));
    let (mut cache, none) = (ptr::null_mut(), ptr::null_mut());
    // SAFETY: as fi_mr(3) describes importing a monitor. The cache's handle is never closed.
    unsafe {
        (library.fi_open)(sys::API_VERSION, c"mr_cache".as_ptr(), none, 0, 0, &mut cache, none) == 0
            && sys::fi_bind(cache, monitor.cast(), 0) == 0
    }
}
