//! The byte ring, through its public API.
#![cfg(not(ringwire_loom))]

use std::io::{self, BufRead, ErrorKind, Read, Write};
use std::os::unix::net::UnixStream;

use ringwire_ring::{ByteRing, Filled};

#[test]
fn read_from_stops_at_each_limit_and_says_which() {
    let mut ring = ByteRing::<u8>::new(4096).unwrap();
    let mut endless = io::repeat(1);
    assert_eq!(ring.read_from(&mut endless, 0, 100).unwrap(), Filled::Bytes(100));
    assert_eq!(ring.read_from(&mut endless, 0, 100).unwrap(), Filled::AtMaxPosition);
    assert_eq!(ring.read_from(&mut endless, 0, u64::MAX).unwrap(), Filled::Bytes(3996));
    assert_eq!(ring.read_from(&mut endless, 0, u64::MAX).unwrap(), Filled::Full);
    assert_eq!(ring.read_from(&mut endless, 10, u64::MAX).unwrap(), Filled::Bytes(10));
    let (mut socket, peer) = UnixStream::pair().unwrap();
    socket.set_nonblocking(true).unwrap();
    assert_eq!(ring.read_from(&mut socket, 20, u64::MAX).unwrap(), Filled::WouldBlock);
    drop(peer);
    assert_eq!(ring.read_from(&mut socket, 20, u64::MAX).unwrap(), Filled::Ended);
    for wrong in [19, 4107] {
        let error = ring.read_from(&mut endless, wrong, u64::MAX).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::InvalidInput);
    }
    assert_eq!((ring.protect_start(), ring.position()), (20, 4106));
}

#[test]
fn elements_are_whole_across_the_seam_and_after_a_reset() {
    // Twelve bytes do not divide the capacity, so elements straddle the seam.
    let mut ring = ByteRing::<[u32; 3]>::new(300).unwrap();
    let expected: Vec<_> = (0..5000u32).map(|i| [i, i + 1, i + 2]).collect();
    let bytes: Vec<_> = expected.as_flattened().iter().flat_map(|i| i.to_ne_bytes()).collect();
    for _ in 0..2 {
        let (mut source, mut seen) = (&bytes[..], Vec::new());
        while seen.len() < expected.len() {
            let done = 12 * seen.len() as u64;
            ring.read_from(&mut source, done, ring.position() + 1001).unwrap();
            seen.extend_from_slice(ring.elements_from(done));
        }
        assert_eq!(seen, expected);
        ring.reset();
        assert_eq!((ring.position(), ring.elements_from(0).len()), (0, 0));
    }
}

#[test]
fn it_is_a_reader_and_a_writer() {
    let mut ring = ByteRing::<u8>::new(4096).unwrap();
    ring.write_all(b"one\ntwo").unwrap();
    assert_eq!((&mut ring).lines().map(Result::unwrap).collect::<Vec<_>>(), ["one", "two"]);
    assert_eq!(ring.write(&[0; 5000]).unwrap(), 4096);
    assert_eq!(ring.write(&[0]).unwrap(), 0);
    assert_eq!(ring.read(&mut [0; 5000]).unwrap(), 4096);

    let sent: Vec<_> = (0..1_000_000).map(|i| (i % 251) as u8).collect();
    let (mut producer, mut consumer) = ring.split();
    let mut received = Vec::new();
    std::thread::scope(|scope| {
        let sent = &sent;
        scope.spawn(move || producer.write_all(sent).unwrap());
        consumer.read_to_end(&mut received).unwrap();
    });
    assert!(received == sent);
}
