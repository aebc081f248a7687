//! Loading libfabric without disturbing the program that it joins.

use std::ffi::{CStr, OsString, c_char, c_int, c_void};
use std::os::unix::net::UnixDatagram;
use std::sync::OnceLock;
use std::{io, mem, ptr};

use libloading::os::unix;

use crate::{fi_fabric_attr, fi_info, fid, fid_fabric};

/// The API version that the bindings describe: `FI_VERSION(1, 17)`.
pub const API_VERSION: u32 = (1 << 16) | 17;

/// A provider that starts short of descriptors stays unusable, so loading wants this many to spare.
const DESCRIPTORS_TO_LOAD: usize = 8;

/// libfabric is absent or too old, or the process is out of descriptors.
#[derive(Clone, Debug, thiserror::Error)]
#[error("libfabric 1.17 or later could not be loaded ({cause}); {remedy}")]
pub struct LoadError {
    cause: String,
    remedy: &'static str,
}

/// The functions that libfabric exports, each as its man page describes it. The rest of its API is
/// the inline calls at the root of this crate.
#[allow(missing_docs)]
#[derive(Debug)]
pub struct Library {
    /// Major and minor version of what was loaded.
    pub version: (u32, u32),
    pub fi_getinfo: unsafe extern "C" fn(
        u32,
        *const c_char,
        *const c_char,
        u64,
        *const fi_info,
        *mut *mut fi_info,
    ) -> c_int,
    pub fi_dupinfo: unsafe extern "C" fn(*const fi_info) -> *mut fi_info,
    pub fi_freeinfo: unsafe extern "C" fn(*mut fi_info),
    pub fi_fabric:
        unsafe extern "C" fn(*mut fi_fabric_attr, *mut *mut fid_fabric, *mut c_void) -> c_int,
    pub fi_open: unsafe extern "C" fn(
        u32,
        *const c_char,
        *mut c_void,
        usize,
        u64,
        *mut *mut fid,
        *mut c_void,
    ) -> c_int,
    pub fi_strerror: unsafe extern "C" fn(c_int) -> *const c_char,
}

impl Library {
    /// Loads libfabric on first use: the file that `RINGWIRE_LIBFABRIC` names, else the system's.
    pub fn get() -> Result<&'static Self, LoadError> {
        static LIBRARY: OnceLock<Result<Library, LoadError>> = OnceLock::new();
        if LIBRARY.get().is_none() {
            let remedy = "raise the descriptor limit (`ulimit -n`)";
            spare_descriptors(DESCRIPTORS_TO_LOAD)
                .map_err(|cause| LoadError { cause: cause.to_string(), remedy })?;
        }
        let remedy = "install it (`apt install libfabric1`, `dnf install libfabric`) or set \
                      RINGWIRE_LIBFABRIC to its path; local:// works without it";
        let load =
            || keeping_signal_handlers(Self::load).map_err(|cause| LoadError { cause, remedy });
        LIBRARY.get_or_init(load).as_ref().map_err(LoadError::clone)
    }

    fn load() -> Result<Self, String> {
        let path = std::env::var_os("RINGWIRE_LIBFABRIC").filter(|path| !path.is_empty());
        let path = path.unwrap_or_else(|| OsString::from("libfabric.so.1"));
        // SAFETY: libfabric's initialisers are sound to run at any time.
        let library = unsafe { unix::Library::new(&path) }.map_err(|error| {
            std::error::Error::source(&error).map_or(error.to_string(), ToString::to_string)
        })?;
        // Never closed: unloading would overwrite signal handlers that were installed since.
        let handle = library.into_raw();
        // SAFETY: each type is that of the symbol at that version in libfabric.map and fabric.h.
        unsafe {
            let version =
                symbol::<unsafe extern "C" fn() -> u32>(handle, c"fi_version", c"FABRIC_1.0")?();
            let (major, minor) = (version >> 16, version & 0xffff);
            if version < API_VERSION {
                return Err(format!("found {major}.{minor}"));
            }
            let library = Self {
                version: (major, minor),
                fi_getinfo: symbol(handle, c"fi_getinfo", c"FABRIC_1.3")?,
                fi_dupinfo: symbol(handle, c"fi_dupinfo", c"FABRIC_1.3")?,
                fi_freeinfo: symbol(handle, c"fi_freeinfo", c"FABRIC_1.3")?,
                fi_fabric: symbol(handle, c"fi_fabric", c"FABRIC_1.1")?,
                fi_open: symbol(handle, c"fi_open", c"FABRIC_1.5")?,
                fi_strerror: symbol(handle, c"fi_strerror", c"FABRIC_1.0")?,
            };
            // Providers load on the first call, which belongs under the signal guard too. It
            // initialises the library before it rejects the version.
            let mut none = ptr::null_mut();
            (library.fi_getinfo)(u32::MAX, ptr::null(), ptr::null(), 0, ptr::null(), &mut none);
            Ok(library)
        }
    }

    /// libfabric's words for a positive error code.
    pub fn describe(&self, code: c_int) -> String {
        // SAFETY: `fi_strerror` takes any code and returns a C string.
        unsafe { CStr::from_ptr((self.fi_strerror)(code)) }.to_string_lossy().into_owned()
    }
}

/// # Safety
///
/// `handle` is an open library, and `F` is the symbol's function pointer type.
unsafe fn symbol<F>(handle: *mut c_void, name: &CStr, version: &CStr) -> Result<F, String> {
    // SAFETY: the handle is open and both strings are terminated.
    let address = unsafe { libc::dlvsym(handle, name.as_ptr(), version.as_ptr()) };
    if address.is_null() {
        return Err(format!("it lacks {name:?} at {version:?}"));
    }
    // SAFETY: the caller vouches for the type.
    Ok(unsafe { mem::transmute_copy(&address) })
}

/// Runs `load`, and puts back the handlers of the signals that libfabric takes over. Debian's links
/// libinfinipath, which on loading turns each into exit status 1, and the first shm endpoint hooks
/// some too.
pub fn keeping_signal_handlers<T>(load: impl FnOnce() -> T) -> T {
    use libc::{SIGABRT, SIGBUS, SIGILL, SIGINT, SIGSEGV, SIGTERM};
    let saved = [SIGABRT, SIGBUS, SIGILL, SIGINT, SIGSEGV, SIGTERM].map(|signal| {
        // SAFETY: all zeroes is a valid `sigaction`, and a null new action only reads.
        unsafe {
            let mut action = mem::zeroed();
            libc::sigaction(signal, ptr::null(), &mut action);
            (signal, action)
        }
    });
    let loaded = load();
    for (signal, action) in saved {
        // SAFETY: this action was installed a moment ago.
        unsafe { libc::sigaction(signal, &action, ptr::null_mut()) };
    }
    loaded
}

/// Fails if the process cannot open `count` more descriptors. Providers that run out of them report
/// some other error, or none.
pub fn spare_descriptors(count: usize) -> io::Result<()> {
    match (0..count).map(|_| UnixDatagram::unbound()).collect::<io::Result<Vec<_>>>() {
        Err(error) if matches!(error.raw_os_error(), Some(libc::EMFILE | libc::ENFILE)) => {
            Err(error)
        }
        _ => Ok(()),
    }
}
