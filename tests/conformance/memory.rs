//! What a channel costs in allocations, memory and descriptors. Each is counted in the peer's
//! process, where no other test runs.
#![allow(unsafe_code)]

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::atomic::{AtomicUsize, Ordering};

use ringwire::RecvError;

use crate::support::*;

crate::cases![
    messages_allocate_nothing if Wire::has_processes,
    a_channel_is_its_two_rings_and_leaves_nothing_behind if |wire| wire.has_processes() && !wire.has_packets(),
];

static ALLOCATIONS: AtomicUsize = AtomicUsize::new(0);

struct Counting;

// SAFETY: it is the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.fetch_add(1, Ordering::Relaxed);
        // SAFETY: the caller's promise.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: the caller's promise.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

pub fn allocations() -> usize {
    ALLOCATIONS.load(Ordering::Relaxed)
}

fn messages_allocate_nothing(wire: Wire) {
    let (peer, mut sender, mut receiver) =
        wire.pair(small_rings, |host, mut sender, mut receiver| {
            let mut relay = |count| {
                let before = allocations();
                (0..count).for_each(|_| _ = sender.send(&receiver.recv().unwrap().hold()).unwrap());
                sender.flush().unwrap();
                allocations() - before
            };
            relay(many(20_000));
            // Each of the worker's few queues may still grow once, and a station has more.
            let counted = relay(many(200_000));
            assert!(
                counted <= if host.wire.has_packets() { 200 } else { 16 },
                "{counted} allocations"
            );
        });
    for round in 0..many(220_000) / 100 {
        if round % 20 == 0 {
            // Long enough for the peer's threads to sleep.
            sleep_millis(2);
        }
        (0..100).for_each(|_| _ = sender.send(&[7; 64]).unwrap());
        (0..100).for_each(|_| assert_eq!(*receiver.recv().unwrap(), [7; 64]));
    }
    peer.finish();
}

/// Proportional memory in KiB, in which a mirror counts once, and open descriptors.
pub fn footprint() -> (usize, usize) {
    let rollup = std::fs::read_to_string("/proc/self/smaps_rollup").unwrap();
    let field = |name| rollup.lines().find_map(|line| line.strip_prefix(name)).unwrap();
    let kib = |name| field(name).trim_matches([' ', 'k', 'B']).parse::<usize>().unwrap();
    let memory = kib("Pss_Anon:") + kib("Pss_Shmem:");
    (memory, std::fs::read_dir("/proc/self/fd").unwrap().count())
}

fn a_channel_is_its_two_rings_and_leaves_nothing_behind(wire: Wire) {
    let mut peer = wire.spawn(|host| {
        let mut listener = host.listen();
        listener.config_mut().ring_size = 1 << 20;
        let serve = || {
            let (mut sender, mut receiver) = listener.accept().unwrap();
            sender.send(b"hello").unwrap();
            (0..40).for_each(|_| drop(receiver.recv().unwrap()));
            let during = footprint();
            assert_eq!(receiver.recv().unwrap_err(), RecvError::Ended);
            during
        };
        let rings_are_gone =
            || !std::fs::read_to_string("/proc/self/maps").unwrap().contains("memfd:ringwire");
        let settled = || {
            while !rings_are_gone() {
                sleep_millis(5);
            }
            sleep_millis(50);
            footprint()
        };
        serve();
        let (memory, descriptors) = settled();
        let (during, _) = (0..10).map(|_| serve()).min().unwrap();
        assert!(during <= memory + 2048 + 512, "{memory} KiB grew to {during}");
        assert_eq!(settled().1, descriptors);
    });
    let address = peer.hear();
    for _ in 0..11 {
        let (mut sender, mut receiver) = wire.endpoint(&address).connect(&[]).unwrap().split();
        drop(receiver.recv().unwrap());
        (0..40).for_each(|_| _ = sender.send(&[0; 50_000]).unwrap());
        sender.close().unwrap();
    }
    peer.finish();
}
