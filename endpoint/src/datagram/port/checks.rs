//! A datagram endpoint's part of [`crate::checks`].

use super::*;
use crate::checks::{drain, hopper};

/// Each packet is malformed, or counted and delivered once, from a numeric address.
pub(crate) fn packets(packets: &[&[u8]]) {
    let ((hopper, mut chute), own) = (hopper(64 << 10), "udp://127.0.0.1:1".parse().unwrap());
    let mut senders = Senders { known: HashMap::new(), has_forgotten: false, hopper, own };
    let (figures, mut delivered) = (Figures::default(), 0);
    // This inbox is smaller than a real one, and so must its packets be.
    for packet in packets.iter().filter(|it| it.len() <= 8 << 10) {
        let is_taken = senders.take(packet, &figures).is_some();
        let count = drain(&mut chute, |sender| assert!(sender.socket_addr().is_some()));
        delivered += count;
        assert_eq!((count, figures.received.get()), (is_taken.into(), delivered));
    }
}

#[cfg(all(test, not(ringwire_loom)))]
pub(crate) fn samples(add: &mut impl FnMut(&str, &[u8])) {
    let head = Head {
        magic: MAGIC.bytes,
        len: 5.into(),
        site_len: 14.into(),
        sequence: 3.into(),
        serial: 2.into(),
    };
    add("datagram", &[head.as_bytes(), b"127.0.0.1:7000", b"hello"].concat());
}
