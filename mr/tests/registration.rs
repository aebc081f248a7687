//! Every combination of `mr_mode` bits, against a device that records what it is asked.
#![allow(unsafe_code)]

use std::cell::Cell;
use std::ffi::c_void;
use std::ptr::{self, NonNull};
use std::sync::Arc;

use ringwire_mr::{Access, Arena, Memory, MrMode, Pages, Registrar, Registration};

const DEVICE_KEY: u64 = 1 << 40;

struct Device {
    mode: MrMode,
    requested_key: Cell<Option<u64>>,
    bound: Cell<bool>,
}

impl Registrar for Device {
    type Region = ();
    type Error = ();

    fn mode(&self) -> MrMode {
        self.mode
    }

    fn key_size(&self) -> usize {
        4
    }

    unsafe fn register(&self, _: NonNull<[u8]>, _: Access, key: u64) -> Result<(), ()> {
        self.requested_key.set(Some(key));
        Ok(())
    }

    fn bind(&self, (): &()) -> Result<(), ()> {
        self.bound.set(true);
        Ok(())
    }

    fn identify(&self, (): &()) -> (u64, *mut c_void) {
        assert_eq!(
            self.bound.get(),
            self.mode.contains(MrMode::ENDPOINT),
            "no key before enabling"
        );
        (DEVICE_KEY, ptr::dangling_mut())
    }
}

#[test]
fn every_mode_is_obeyed() {
    let arena = Arc::new(Arena::new(4096, Pages::Plain).unwrap());
    for mode in (0..=MrMode::all().bits()).filter_map(MrMode::from_bits) {
        for access in [Access::LOCAL_READ, Access::REMOTE_WRITE] {
            let device = Device { mode, requested_key: Cell::new(None), bound: Cell::new(false) };
            // SAFETY: this device has no peers.
            let registration =
                unsafe { Registration::new(&device, arena.clone(), access) }.unwrap();
            let remote = access == Access::REMOTE_WRITE;
            let needed = remote || mode.contains(MrMode::LOCAL);
            assert_eq!(device.requested_key.get().is_some(), needed);
            assert_eq!(!registration.descriptor().is_null(), needed);
            assert_eq!(registration.window().is_some(), remote);
            let Some(window) = registration.window() else { continue };
            let requested = device.requested_key.get().unwrap();
            assert!(requested <= u64::from(u32::MAX));
            let key = if mode.contains(MrMode::PROV_KEY) { DEVICE_KEY } else { requested };
            let base = arena.span().addr().get() as u64;
            let address = if mode.contains(MrMode::VIRT_ADDR) { base } else { 0 };
            assert_eq!((window.key, window.address), (key, address));
        }
    }
    assert_eq!(Arc::strong_count(&arena), 1);
}
