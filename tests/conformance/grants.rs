//! One-sided reads and writes, and taking memory back.

use std::time::Duration;

use ringwire::{
    Access, AccessError, Buffer, Config, Fault, Lender, OperationError, Pool, PoolConfig, Receiver,
    Sender, Token, Wait,
};
use rustix::process::Signal;

use crate::support::*;

crate::cases![
    batches_of_every_size_each_get_an_outcome,
    one_buffer_is_read_by_many_peers,
    bad_accesses_fail_and_change_nothing,
    this_sides_mistakes_hand_the_memory_back,
    regranted_memory_is_current_and_old_tokens_fail,
    revoked_memory_stays_as_it_was_left,
    a_timed_out_read_keeps_its_buffer if Wire::has_processes,
    revoking_from_a_frozen_writer_closes_the_connection if Wire::has_processes,
    killing_clients_mid_access_harms_no_other if Wire::notices_deaths,
];

fn next_token(receiver: &mut Receiver) -> Token {
    Token::from_bytes(&receiver.recv().unwrap()).unwrap()
}

fn cause<T: std::fmt::Debug>(outcome: Result<T, OperationError<T>>) -> AccessError {
    let Err(OperationError::Failed(cause, _)) = outcome else { panic!("{outcome:?}") };
    cause
}

/// Offsets and lengths that tile some megabytes, more of them than can be in flight.
fn tiles() -> Vec<(usize, usize)> {
    let lens = [0, 1, 8152, 8153, 16_384, 16_385, (2 << 20) + 5]
        .into_iter()
        .chain((0..600).map(|it| scramble(it) % 5000));
    lens.scan(0, |end, len| Some((std::mem::replace(end, *end + len), len))).collect()
}

fn tiled() -> Vec<u8> {
    payload(5, tiles().iter().map(|(_, len)| len).sum())
}

fn batches_of_every_size_each_get_an_outcome(wire: Wire) {
    let (peer, mut sender, mut receiver) =
        wire.pair(small_rings_and_no_timers, |_, mut sender, mut receiver| {
            let len = tiled().len();
            let grant =
                sender.remote().grant_write(buffer_of(&vec![9; len + 20]), 10..len + 10).unwrap();
            sender.send(&grant.token().to_bytes()).unwrap();
            drop(receiver.recv().unwrap());
            let buffer = grant.revoke().wait(Wait::Forever).unwrap();
            assert!(*buffer == [&[9; 10][..], &tiled(), &[9; 10]].concat());
            let grant = sender.remote().grant_read(buffer.freeze().slice(10..len + 10)).unwrap();
            sender.send(&grant.token().to_bytes()).unwrap();
            drop(receiver.recv().unwrap());
        });
    let (remote, whole) = (sender.remote().clone(), buffer_of(&tiled()).freeze());
    let token = next_token(&mut receiver);
    assert_eq!((token.len(), token.is_writable()), (whole.len() as u64, true));
    let writes = tiles().into_iter().map(|(at, len)| (token, at as u64, whole.slice(at..at + len)));
    remote
        .write_batch(writes)
        .into_iter()
        .for_each(|write| drop(write.wait(Wait::Forever).unwrap()));
    sender.send(b"written").unwrap();

    let token = next_token(&mut receiver);
    let past_the_end = (whole.len(), 1);
    let reads = [past_the_end]
        .into_iter()
        .chain(tiles())
        .map(|(at, len)| (token, at as u64, len, empty_buffer(len)));
    let mut outcomes = remote.read_batch(reads).into_iter().map(|read| read.wait(Wait::Forever));
    assert_eq!(cause(outcomes.next().unwrap()), AccessError::Range);
    assert!(outcomes.flat_map(|read| read.unwrap().to_vec()).eq(whole.iter().copied()));
    assert_eq!(remote.stats().device_accesses > 1000, wire.name == "verbs");
    sender.send(b"read").unwrap();
    peer.finish();
}

fn one_buffer_is_read_by_many_peers(wire: Wire) {
    let pool = Pool::new(&PoolConfig::default()).unwrap();
    let mut buffer = pool.try_take(50_000).unwrap();
    buffer.extend_from_slice(&payload(3, 50_000));
    let shared = buffer.freeze();
    let readers = [(); 3].map(|()| {
        let (peer, mut sender, receiver) = wire.pair(small_rings, |host, _sender, mut receiver| {
            let token = next_token(&mut receiver);
            let read = receiver.remote().read(token, 0, 50_000, empty_buffer(50_000));
            assert!(*read.wait(Wait::Forever).unwrap() == payload(3, 50_000));
            host.say("read");
        });
        let grant = sender.remote().grant_read(shared.clone()).unwrap();
        sender.send(&grant.token().to_bytes()).unwrap();
        (peer, grant, sender, receiver)
    });
    let shared = shared.try_unfreeze().unwrap_err();
    for (mut peer, grant, _sender, _receiver) in readers {
        peer.hear();
        drop(grant.revoke().wait(Wait::Forever).unwrap());
        peer.finish();
    }
    assert_eq!((pool.usage().granted, shared.try_unfreeze().unwrap().len()), (0, 50_000));
}

const GRANTED: usize = 100_000;

/// Sends a token for writing, one for reading and a revoked one, and checks that nothing changes.
fn grant_three(_: &mut Host, mut sender: Sender, mut receiver: Receiver) {
    let (remote, bytes) = (sender.remote().clone(), payload(0, 2 * GRANTED));
    let [writable, revoked] =
        [(); 2].map(|()| remote.grant_write(buffer_of(&bytes), ..GRANTED).unwrap());
    let readable = remote.grant_read(buffer_of(&bytes).freeze().slice(..GRANTED)).unwrap();
    let tokens = [writable.token(), readable.token(), revoked.token()];
    let revoked = revoked.revoke().wait(Wait::Forever).unwrap();
    tokens.iter().for_each(|token| _ = sender.send(&token.to_bytes()).unwrap());
    receiver.recv().unwrap_err();
    assert!(*revoked == bytes && *writable.revoke().wait(Wait::Forever).unwrap() == bytes);
    assert!(**readable.revoke().wait(Wait::Forever).unwrap().buffer() == bytes);
}

fn bad_accesses_fail_and_change_nothing(wire: Wire) {
    let (peer, sender, mut receiver) = wire.pair(small_rings, grant_three);
    let (other_peer, other_sender, mut other_receiver) = wire.pair(small_rings, grant_three);
    let [writable, readable, revoked] = [(); 3].map(|()| next_token(&mut receiver));
    let (anothers, remote) = (next_token(&mut other_receiver), sender.remote());
    for len in [8, 50_000] {
        let write = |token, offset| {
            cause(remote.write(token, offset, buffer_of(&vec![0xff; len])).wait(Wait::Forever))
        };
        let read = |token, offset| {
            cause(remote.read(token, offset, len, empty_buffer(len)).wait(Wait::Forever))
        };
        for offset in [(GRANTED - len + 1) as u64, u64::MAX - 3] {
            assert_eq!([write(writable, offset), read(readable, offset)], [AccessError::Range; 2]);
        }
        assert_eq!([write(readable, 0), read(writable, 0)], [AccessError::Right; 2]);
        assert_eq!(
            [write(revoked, 0), write(anothers, 0), read(revoked, 0)],
            [AccessError::Stale; 3]
        );
    }
    assert!(remote.read(readable, 0, 8, empty_buffer(8)).wait(Wait::Forever).is_ok());
    drop((sender, other_sender));
    peer.finish();
    other_peer.finish();
}

fn this_sides_mistakes_hand_the_memory_back(wire: Wire) {
    let (peer, sender, mut receiver) = wire.pair(small_rings, grant_three);
    let ([writable, readable], remote) =
        ([(); 2].map(|()| next_token(&mut receiver)), sender.remote());
    assert_eq!(
        cause(remote.read(readable, 0, 65, empty_buffer(64)).wait(Wait::Never)),
        AccessError::LocalRange
    );
    let refusal = remote.grant_write(buffer_of(b"short"), ..6).unwrap_err();
    assert!(
        matches!(refusal, OperationError::Failed(AccessError::LocalRange, buffer) if *buffer == *b"short")
    );
    let private = Lender::register(vec![0; 8], Access::LOCAL_WRITE);
    let refusal = remote.grant_write(private.frame(..).unwrap(), ..).map(drop).unwrap_err();
    assert!(matches!(refusal, OperationError::Failed(AccessError::LocalRight, _)));
    drop(refusal);
    assert_eq!(
        cause(remote.write(writable, 0, private.frame(..).unwrap()).wait(Wait::Never)),
        AccessError::LocalRight
    );
    assert!(private.deregister().is_ok());
    drop(sender);
    peer.finish();
}

/// The allocator keeps giving the same address to new memory.
fn regranted_memory_is_current_and_old_tokens_fail(wire: Wire) {
    let (peer, mut sender, mut receiver) = wire.pair(small_rings, |_, mut sender, mut receiver| {
        for serial in 0..many(1000) {
            let engine = Lender::register_read_only(payload(serial, 200_000));
            let grant = sender.remote().grant_read(engine.frozen_frame(..).unwrap()).unwrap();
            sender.send(&grant.token().to_bytes()).unwrap();
            drop(receiver.recv().unwrap());
            drop(grant.revoke().wait(Wait::Forever).unwrap());
            engine.deregister().unwrap();
        }
    });
    let (remote, mut last) = (sender.remote().clone(), None);
    let read = |token| remote.read(token, 0, 20_000, empty_buffer(20_000)).wait(Wait::Forever);
    for serial in 0..many(1000) {
        let token = next_token(&mut receiver);
        assert!(*read(token).unwrap() == payload(serial, 20_000));
        last.replace(token)
            .into_iter()
            .for_each(|old| assert_eq!(cause(read(old)), AccessError::Stale));
        sender.send(b"next").unwrap();
    }
    peer.finish();
}

/// Writes ever new bytes under each token until it fails, a few writes at a time.
fn keep_writing(_: &mut Host, mut sender: Sender, mut receiver: Receiver) {
    while let Ok(token) = receiver.recv().map(|message| Token::from_bytes(&message).unwrap()) {
        let mut buffers: Vec<Buffer> =
            (0..3).map(|_| buffer_of(&vec![0; token.len() as usize])).collect();
        for round in 1u32.. {
            buffers.iter_mut().for_each(|buffer| buffer.fill((round % 100 + 1) as u8));
            let writes =
                sender.remote().write_batch(buffers.drain(..).map(|buffer| (token, 0, buffer)));
            if round == 2 {
                let _ = sender.send(b"under way");
            }
            buffers.extend(writes.into_iter().flat_map(|write| write.wait(Wait::Forever)));
            if buffers.len() < 3 {
                break;
            }
        }
    }
}

fn revoked_memory_stays_as_it_was_left(wire: Wire) {
    let (peer, mut sender, mut receiver) = wire.pair(small_rings, keep_writing);
    for serial in 0..many(100) {
        let len = [1000, 300_000, 3 << 20][serial % 3];
        let grant = sender.remote().grant_write(buffer_of(&vec![0; len]), ..).unwrap();
        sender.send(&grant.token().to_bytes()).unwrap();
        drop(receiver.recv().unwrap());
        let mut buffer = grant.revoke().wait(Wait::Forever).unwrap();
        assert!(buffer[0] != 0 && *buffer == vec![buffer[0]; len], "a write was cut short");
        buffer.fill(0xee);
        sleep_millis(3);
        assert!(*buffer == vec![0xee; len]);
    }
    drop(sender);
    peer.finish();
}

fn a_timed_out_read_keeps_its_buffer(wire: Wire) {
    let (peer, sender, mut receiver) = wire.pair(small_rings, grant_three);
    let [_, readable] = [(); 2].map(|()| next_token(&mut receiver));
    let pool = Pool::new(&PoolConfig { budget: 2 << 20, ..PoolConfig::default() }).unwrap();
    peer.freeze();
    let read = sender.remote().read(readable, 0, GRANTED, pool.try_take(GRANTED).unwrap());
    // A device reads a frozen process's memory all the same.
    let finished = read.wait(Wait::Until(after_millis(200))).is_ok();
    assert!(!finished || wire.name == "verbs");
    let mut rest: Vec<_> = std::iter::from_fn(|| pool.try_take(GRANTED).ok()).collect();
    assert!(rest.len() == 15 + usize::from(finished) || wire.name == "verbs");
    rest.iter_mut().for_each(|buffer| buffer.resize(GRANTED, 0xaa));
    peer.signal(Signal::CONT);
    let _last = (rest.len() < 16).then(|| pool.take(GRANTED, Wait::Forever).unwrap());
    assert!(rest.iter().all(|buffer| **buffer == [0xaa; GRANTED]));
    drop(sender);
    peer.finish();
}

fn revoking_from_a_frozen_writer_closes_the_connection(wire: Wire) {
    let configure = |config: &mut Config| {
        small_rings_and_no_timers(config);
        config.revoke_timeout = Duration::from_millis(300);
    };
    let (peer, mut sender, mut receiver) = wire.pair(configure, keep_writing);
    // It must be frozen in the middle of a write, which may take more than one try.
    for _ in 0..20 {
        let len = many(32) << 20;
        let grant = sender.remote().grant_write(buffer_of(&vec![0; len]), ..).unwrap();
        sender.send(&grant.token().to_bytes()).unwrap();
        drop(receiver.recv().unwrap());
        sleep_millis(2);
        peer.freeze();
        let mut buffer = grant.revoke().wait(Wait::Forever).unwrap();
        buffer.fill(0xee);
        peer.signal(Signal::CONT);
        sleep_millis(200);
        assert!(*buffer == vec![0xee; len]);
        if let Err(error) = sender.try_reserve(0) {
            return assert_eq!(error, Fault::Revoked.into());
        }
    }
    panic!("the connection was never closed");
}

fn killing_clients_mid_access_harms_no_other(wire: Wire) {
    let (peer, sender, mut receiver) = wire.pair(small_rings, grant_three);
    let [_, readable] = [(); 2].map(|()| next_token(&mut receiver));
    let len = many(64) << 20;
    let mut memory = buffer_of(&vec![1; len]);
    for serial in 0..many(12).max(2).max(endurance() / 5) {
        let (victim, mut to_victim, mut from_victim) =
            wire.pair(small_rings, |_, mut sender, mut receiver| {
                let (token, remote) = (next_token(&mut receiver), sender.remote().clone());
                let mut buffer = buffer_of(&vec![2; token.len() as usize]);
                sender.send(b"starting").unwrap();
                loop {
                    buffer.truncate(if token.is_writable() { usize::MAX } else { 0 });
                    let access = match token.is_writable() {
                        true => remote.write(token, 0, buffer),
                        false => remote.read(token, 0, token.len() as usize, buffer),
                    };
                    buffer = access.wait(Wait::Forever).unwrap();
                }
            });
        let remote = to_victim.remote().clone();
        let mut kill_during = |token: Token| {
            to_victim.send(&token.to_bytes()).unwrap();
            drop(from_victim.recv().unwrap());
            let reads = (0..64).map(|_| (readable, 0, GRANTED, empty_buffer(GRANTED)));
            let reads = sender.remote().read_batch(reads);
            sleep_millis(scramble(serial) as u64 % 20);
            victim.signal(Signal::KILL);
            assert!(
                reads
                    .into_iter()
                    .all(|read| *read.wait(Wait::Forever).unwrap() == payload(0, GRANTED))
            );
        };
        memory = if serial % 2 == 0 {
            let grant = remote.grant_write(memory, ..).unwrap();
            kill_during(grant.token());
            grant.revoke().wait(Wait::Forever).unwrap()
        } else {
            let grant = remote.grant_read(memory.freeze()).unwrap();
            kill_during(grant.token());
            grant.revoke().wait(Wait::Forever).unwrap().try_unfreeze().unwrap()
        };
    }
    drop(sender);
    peer.finish();
}
