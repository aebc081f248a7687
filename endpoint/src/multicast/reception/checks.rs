//! A subscriber's part of [`crate::checks`].

use super::*;
use crate::checks::{drain, hopper};

/// The subscriber's number.
const NUMBER: u64 = 5;

/// No packet breaks the inbox, or makes a subscriber keep or ask for more than its limits.
pub(crate) fn packets(packets: &[&[u8]]) {
    let (hopper, mut chute) = hopper(256 << 10);
    let (streams, group) = (HashMap::new(), "udp://127.0.0.1:1".parse().unwrap());
    let mut listening =
        Listening { streams, hopper, group, number: NUMBER, joined: now(), is_repairing: false };
    for (index, packet) in packets.iter().enumerate() {
        listening.take(packet, now());
        // Now and then it gives up on what is missing.
        let patience = if index % 4 == 3 { Duration::ZERO } else { SILENCE };
        for stream in listening.streams.values_mut().filter(|it| it.is_missing()) {
            let request = stream.tend(&mut listening.hopper, NUMBER, patience, now() + ASKING.end);
            let (_, numbers) = request.unwrap_or((stream.head, Vec::new()));
            let asked: u64 = numbers.chunks(2).map(|it| it[1].get() - it[0].get()).sum();
            assert!(asked <= ASK_BYTES && numbers.len() <= 2 * ASK_RANGES);
            assert!(numbers.is_sorted() && numbers.iter().all(|it| it.get() <= stream.end));
            assert!(stream.piece.len() <= listening.hopper.span_max() as u64);
        }
        drain(&mut chute, |it| assert!(listening.streams.contains_key(&it.publisher.incarnation)));
    }
}

#[cfg(all(test, not(ringwire_loom)))]
pub(crate) fn samples(record: &[u8], add: &mut impl FnMut(&str, &[u8])) {
    let mut head = Head::new("127.0.0.1:7000".parse().unwrap(), 3);
    head.clock.set(1_000_000);
    let beacon = Beacon { oldest: 8.into(), joiner: NUMBER.into(), start: 16.into() };
    for (name, kind, position, body) in [
        ("frame", FRAME, 32, record),
        ("first_frame", FIRST_FRAME, 16, record),
        ("beacon", BEACON, 64, beacon.as_bytes()),
        ("ask", ASK, 0, [16, 48].map(U64::new).as_bytes()),
        ("join", JOIN, NUMBER, &[]),
    ] {
        add(&format!("multicast.{name}"), &[head.with(kind, position).as_bytes(), body].concat());
    }
}
