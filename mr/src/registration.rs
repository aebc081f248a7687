//! Registration that obeys a device's `mr_mode` bits.
#![allow(unsafe_code)]

use std::ffi::c_void;
use std::ptr::{self, NonNull};
use std::sync::Arc;

use rustix::rand::{GetRandomFlags, getrandom};

bitflags::bitflags! {
    /// What may be done with registered memory.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub struct Access: u8 {
        /// The source of this side's sends and writes.
        const LOCAL_READ = 1;
        /// The destination of this side's receives and reads, and writable by the engine.
        const LOCAL_WRITE = 1 << 1;
        /// A peer may read it.
        const REMOTE_READ = 1 << 2;
        /// A peer may write it.
        const REMOTE_WRITE = 1 << 3;
    }

    /// What a device demands of registrations. The values are libfabric's `FI_MR_*`.
    ///
    /// These are the bits that ringwire offers to obey. It does not offer `FI_MR_RAW`, so libfabric
    /// never selects a provider that needs it.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub struct MrMode: u32 {
        /// Memory needs a descriptor even for local use.
        const LOCAL = 1 << 2;
        /// Peers name bytes by virtual address, not by offset.
        const VIRT_ADDR = 1 << 4;
        /// Pages must exist at registration. Every [`Memory`] is prefaulted.
        const ALLOCATED = 1 << 5;
        /// The device chooses keys.
        const PROV_KEY = 1 << 6;
        /// The device must be told when pages change. Those of a [`Memory`] never do.
        const MMU_NOTIFY = 1 << 7;
        /// Regions that count remote accesses need enabling. None of ours counts them.
        const RMA_EVENT = 1 << 8;
        /// A region is bound to an endpoint and enabled, and closes before it.
        const ENDPOINT = 1 << 9;
        /// Device memory needs registering. Ours is host memory.
        const HMEM = 1 << 10;
        /// Collectives need registered memory. We use none.
        const COLLECTIVE = 1 << 11;
    }
}

/// Memory that can be registered.
///
/// # Safety
///
/// `span` always returns the same readable, writable, initialised range, whose pages exist and stay
/// in place while the value lives.
pub unsafe trait Memory: Send + Sync + 'static {
    /// The whole range.
    fn span(&self) -> NonNull<[u8]>;
}

/// A device that memory is registered with, as seen from one endpoint.
pub trait Registrar {
    /// An open registration, closed when dropped.
    type Region;
    /// Why the device refused.
    type Error;

    /// What the device demands.
    fn mode(&self) -> MrMode;

    /// The width of the device's keys in bytes.
    fn key_size(&self) -> usize;

    /// Registers `span` under `key`, which a device with [`MrMode::PROV_KEY`] ignores.
    ///
    /// # Safety
    ///
    /// `span` outlives every access through the region.
    unsafe fn register(
        &self,
        span: NonNull<[u8]>,
        access: Access,
        key: u64,
    ) -> Result<Self::Region, Self::Error>;

    /// Binds the region to the endpoint and enables it.
    fn bind(&self, region: &Self::Region) -> Result<(), Self::Error>;

    /// The key that the device chose, and the descriptor that local operations pass.
    fn identify(&self, region: &Self::Region) -> (u64, *mut c_void);
}

/// What a peer needs in order to reach registered memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RemoteWindow {
    /// The registration's key.
    pub key: u64,
    /// What the peer calls the first byte.
    pub address: u64,
}

/// Memory that a device can use, kept alive for as long as it is registered.
pub struct Registration<Region> {
    // Declared first, so that it closes before the memory goes.
    region: Option<Region>,
    descriptor: *mut c_void,
    window: Option<RemoteWindow>,
    span: NonNull<[u8]>,
    _memory: Option<Arc<dyn Memory>>,
}

impl<Region> Registration<Region> {
    /// Registers `memory`, or skips the device where its mode lets local memory go unregistered.
    ///
    /// # Safety
    ///
    /// With a remote right, a peer that learns the [`window`](Self::window) reaches the bytes at
    /// any time, and on some devices goes on with an access that it began until its endpoint closes.
    /// The caller keeps the memory alive, and references to those bytes away, until then.
    pub unsafe fn new<R: Registrar<Region = Region>>(
        registrar: &R,
        memory: Arc<dyn Memory>,
        access: Access,
    ) -> Result<Self, R::Error> {
        // SAFETY: the caller's promise, and `memory` keeps the span.
        unsafe { Self::of_span(registrar, memory.span(), Some(memory), access) }
    }

    /// Like [`new`](Self::new), for a span that `memory` or else the caller keeps alive.
    ///
    /// # Safety
    ///
    /// As for `new`. With no remote right, the span need only outlive the operations that use it.
    pub unsafe fn of_span<R: Registrar<Region = Region>>(
        registrar: &R,
        span: NonNull<[u8]>,
        memory: Option<Arc<dyn Memory>>,
        access: Access,
    ) -> Result<Self, R::Error> {
        let mode = registrar.mode();
        let remote = access.intersects(Access::REMOTE_READ | Access::REMOTE_WRITE);
        if !remote && !mode.contains(MrMode::LOCAL) {
            let descriptor = ptr::null_mut();
            return Ok(Self { region: None, descriptor, window: None, span, _memory: memory });
        }
        let requested_key = random_key(registrar.key_size());
        // SAFETY: the caller's promise.
        let region = unsafe { registrar.register(span, access, requested_key) }?;
        if mode.contains(MrMode::ENDPOINT) {
            registrar.bind(&region)?;
        }
        let (device_key, descriptor) = registrar.identify(&region);
        let window = remote.then(|| RemoteWindow {
            key: if mode.contains(MrMode::PROV_KEY) { device_key } else { requested_key },
            address: if mode.contains(MrMode::VIRT_ADDR) { span.addr().get() as u64 } else { 0 },
        });
        Ok(Self { region: Some(region), descriptor, window, span, _memory: memory })
    }

    /// What local operations on this memory pass as their descriptor; null where none is needed.
    pub fn descriptor(&self) -> *mut c_void {
        self.descriptor
    }

    /// How a peer reaches the memory, if it has a remote right.
    pub fn window(&self) -> Option<RemoteWindow> {
        self.window
    }

    /// The registered bytes.
    pub fn span(&self) -> NonNull<[u8]> {
        self.span
    }

    /// Closes the region and keeps the memory, for [`MrMode::ENDPOINT`]: there the region closes
    /// before its endpoint, and the memory must outlast both.
    pub fn close_region(&mut self) {
        self.region = None;
    }
}

/// Where we choose the key, it is all that keeps other peers out.
fn random_key(size: usize) -> u64 {
    let mut key = [0; 8];
    let random = &mut key[..size.min(8)];
    rustix::io::retry_on_intr(|| getrandom(&mut *random, GetRandomFlags::empty()))
        .expect("the kernel fills short random requests");
    u64::from_le_bytes(key)
}
