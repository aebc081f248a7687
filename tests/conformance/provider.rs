//! What needs libfabric itself: a peer that breaks the protocol, and the provider's side effects.
#![allow(unsafe_code)]

use std::os::unix::process::ExitStatusExt;
use std::ptr::{self, null_mut};

use ringwire::{Fault, Sender};
use ringwire_sys::*;
use rustix::process::Signal;

use crate::support::*;

crate::cases![
    nonsense_from_the_peer_fails_the_channel if |wire| wire.is_fabric() && !wire.is_verbs(),
    the_registration_cache_is_off if Wire::is_verbs,
    signals_keep_their_meaning if Wire::is_fabric,
];

/// Sends `bytes` behind ringwire's back, as a frame or else as a control message of `kind`.
pub fn inject(sender: &Sender, bytes: Vec<u8>, kind: Option<u64>) {
    let inject = move |handle: Option<ptr::NonNull<_>>| {
        let endpoint = handle.unwrap().as_ptr() as *mut fid_ep;
        let (start, len) = (bytes.as_ptr().cast(), bytes.len());
        // SAFETY: the endpoint is connected, and an inject needs no context.
        unsafe {
            let calls = &*(*endpoint).msg;
            match kind {
                None => calls.inject.unwrap()(endpoint, start, len, 0),
                Some(kind) => calls.injectdata.unwrap()(endpoint, start, len, kind, 0),
            }
        }
    };
    assert_eq!(sender.endpoint().with_raw_handle(inject).unwrap(), 0);
}

fn nonsense_from_the_peer_fails_the_channel(wire: Wire) {
    let arrived_too_much = [&[0; 8][..], &[0xff; 8], &[0; 40]].concat();
    let nonsense = [
        (vec![0xff; 16], None),
        (vec![0; 16], None),
        (arrived_too_much, Some(1)),
        (vec![0; 3], Some(1)),
        (vec![0; 48], Some(99)),
    ];
    for (bytes, kind) in nonsense {
        let (peer, mut sender, _receiver) = wire.pair(small_rings, |_, _sender, mut receiver| {
            assert_eq!(drain(&mut receiver), (1, Fault::Corrupt.into()));
        });
        sender.send(&payload(0, 1000)).unwrap();
        sender.flush().unwrap();
        inject(&sender, bytes, kind);
        peer.finish();
    }
}

/// With the cache on, registering the same bytes twice gives the same key.
fn the_registration_cache_is_off(wire: Wire) {
    let listener = wire.listen();
    let _endpoint = wire.endpoint(listener.address());
    let (library, none, memory) = (Library::get().unwrap(), null_mut(), vec![0u8; 1 << 16].leak());
    let node = std::ffi::CString::new(verbs_host().unwrap()).unwrap();
    // SAFETY: each call gets what the last one opened, and nothing is closed or freed.
    let keys = unsafe {
        let (hints, mut info) = (&mut *(library.fi_dupinfo)(ptr::null()), null_mut());
        (hints.caps, hints.mode) = (FI_MSG | FI_RMA, FI_RX_CQ_DATA);
        (*hints.ep_attr).type_ = FI_EP_MSG;
        (*hints.domain_attr).mr_mode = 0x74;
        (*hints.fabric_attr).prov_name = c"verbs".as_ptr().cast_mut();
        assert_eq!(
            (library.fi_getinfo)(
                API_VERSION,
                node.as_ptr(),
                ptr::null(),
                FI_SOURCE,
                hints,
                &mut info
            ),
            0
        );
        let (mut fabric, mut domain, mut region) = (null_mut(), null_mut(), null_mut());
        assert_eq!((library.fi_fabric)((*info).fabric_attr, &mut fabric, none), 0);
        assert_eq!(fi_domain(fabric, info, &mut domain, none), 0);
        [(); 2].map(|()| {
            let start = memory.as_ptr().cast();
            assert_eq!(
                fi_mr_reg(domain, start, memory.len(), FI_REMOTE_READ, 0, 0, 0, &mut region, none),
                0
            );
            (*region).key
        })
    };
    assert_ne!(keys[0], keys[1]);
}

fn signals_keep_their_meaning(wire: Wire) {
    let (mut peer, _sender, _receiver) =
        wire.pair(small_rings, |host, _sender, _receiver| drop(host.hear()));
    peer.signal(Signal::TERM);
    assert_eq!(peer.wait().signal(), Some(Signal::TERM.as_raw()));
}
