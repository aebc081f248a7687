//! Long runs, which print their figures. `TEST_ENDURANCE=1000` gives them their full size.

use std::fs::{self, File};
use std::io::Write;
use std::time::{Duration, Instant};

use ringwire::connectionless::Endpoint;
use ringwire::log::{Lineage, Scanner};
use ringwire::{Token, Wait};

use crate::log::{LOG_ID, config, follower, lead, lineage, next_batch, soon};
use crate::memory::footprint;
use crate::support::*;

crate::cases![
    killed_followers_lose_no_acknowledged_byte if is_main,
    clients_come_and_go_and_leave_nothing if is_main,
    a_mixed_soak_keeps_memory_flat if is_main,
];

fn is_main(wire: Wire) -> bool {
    matches!(wire.name, "local" | "tcp")
}

fn record(serial: usize) -> Vec<u8> {
    payload(serial, scramble(serial) % 2000)
}

fn killed_followers_lose_no_acknowledged_byte(wire: Wire) {
    let (log, mut appender, address) = lead(wire, lineage(&[(1, 0)]), &config(wire, 1));
    let path =
        format!("{}/kills-{}-{}", env!("CARGO_TARGET_TMPDIR"), wire.name, std::process::id());
    let (mut stored, mut appended, mut checked) = (0, 0, 0);
    for kill in 0..endurance() {
        // Each life of the follower has a file of its own, which starts where the last one's ended.
        let mut peer = wire.spawn(|host| {
            let (mut file, address) = (File::create(host.hear()).unwrap(), host.hear());
            let start = host.hear().parse().unwrap();
            let mut follower = follower(host.wire, &address, 1, &lineage(&[(1, 0)]), start);
            while let Ok(batch) = next_batch(&mut follower) {
                file.write_all(&batch).unwrap();
                follower.acknowledge(batch.end()).unwrap();
            }
        });
        peer.say(format!("{path}\n{address}\n{stored}"));
        let target = stored + 1 + scramble(kill) as u64 % 500_000;
        while log.quorum() < target {
            let record = record(appended);
            if let Ok(mut slot) = appender.reserve_with(record.len(), Wait::Until(after_millis(5)))
            {
                slot.copy_from_slice(&record);
                slot.commit();
                appended += 1;
            }
        }
        drop(peer);
        let disk = fs::read(&path).unwrap();
        fs::remove_file(&path).unwrap();
        let scanner = Scanner::new(log.lineage(), stored, &disk);
        for (_, found) in scanner.records() {
            assert!(found == record(checked), "record {checked} is wrong after kill {kill}");
            checked += 1;
        }
        stored = scanner.end();
        assert!(log.quorum() <= stored, "kill {kill} lost bytes from {stored} on");
    }
    let (name, kills, acknowledged) = (wire.name, endurance(), log.quorum());
    eprintln!(
        "{name}: {kills} kills, {checked} records, {acknowledged} bytes acknowledged, 0 lost"
    );
}

/// The footprint once the worker has let go of every channel.
fn settled() -> (usize, usize) {
    while fs::read_to_string("/proc/self/maps").unwrap().contains("memfd:ringwire") {
        sleep_millis(5);
    }
    sleep_millis(100);
    footprint()
}

fn clients_come_and_go_and_leave_nothing(wire: Wire) {
    const AT_ONCE: usize = 5;
    let mut server = wire.spawn(|host| {
        let mut listener = host.listen();
        small_rings(listener.config_mut());
        let serve = |clients| {
            for _ in 0..clients {
                let (mut sender, mut receiver) = listener.accept().unwrap();
                sender.send(&receiver.recv().unwrap()).unwrap();
                receiver.recv().unwrap_err();
            }
            settled()
        };
        let (before, cycles) = (serve(AT_ONCE), AT_ONCE * endurance());
        host.say("warm");
        let after = serve(cycles);
        eprintln!(
            "{}: {cycles} cycles, (KiB, descriptors) {before:?} to {after:?}",
            host.wire.name
        );
        assert!(after.0 <= before.0 + 1024 && after.1 == before.1);
    });
    let address = server.hear();
    for round in 0..=endurance() {
        let clients = std::array::from_fn::<_, AT_ONCE, _>(|index| {
            let mut client = wire.spawn(|host| {
                let channel = host.wire.endpoint(host.hear()).connect(&[]).unwrap();
                let (mut sender, mut receiver) = channel.split();
                sender.send(b"hello").unwrap();
                assert_eq!(&*receiver.recv().unwrap(), b"hello");
                if host.hear() == "abruptly" {
                    std::process::exit(0);
                }
            });
            client.say(format!("{address}\n{}", ["cleanly", "abruptly"][index % 2]));
            client
        });
        clients.into_iter().for_each(Peer::finish);
        if round == 0 {
            server.hear();
        }
    }
    server.finish();
}

/// Repeats `round` until it returns false, and compares the footprint at the end with that after
/// warming up. Each is the least of ten, since a channel may still be closing.
fn stay_flat(name: &str, mut round: impl FnMut(usize) -> bool) {
    let (mut first, mut last, mut rounds) = ([(0, 0); 10], [(0, 0); 10], 0);
    while round(rounds) {
        last[rounds % 10] = footprint();
        rounds += 1;
        if rounds == 20 {
            first = last;
        }
    }
    let [before, after] = [first, last].map(|samples| {
        samples.into_iter().reduce(|one, other| (one.0.min(other.0), one.1.min(other.1))).unwrap()
    });
    eprintln!("{name}: {rounds} rounds, (KiB, descriptors) {before:?} to {after:?}");
    assert!(after.0 <= before.0 + 4096 && after.1 <= before.1 + 8);
}

/// Each round has messages on a lasting channel, a new channel with a transfer and a one-sided
/// write, connectionless messages and log records.
fn a_mixed_soak_keeps_memory_flat(wire: Wire) {
    const BULK: usize = 300_000;
    fn bind(wire: Wire) -> (Endpoint, ringwire::connectionless::Inbox) {
        let address = if wire.is_local() { "shm://any" } else { "tcp://127.0.0.1:0" };
        Endpoint::bind(address, &Default::default()).unwrap()
    }
    let mut server = wire.spawn(|host| {
        let (wire, mut listener, (endpoint, mut inbox)) =
            (host.wire, host.listen(), bind(host.wire));
        small_rings(listener.config_mut());
        let (log, mut appender, address) = lead(wire, lineage(&[(1, 0)]), &config(wire, 1));
        host.say(format!("{}\n{address}", endpoint.address()));
        let (mut echoes, mut requests) = listener.accept().unwrap();
        stay_flat(&format!("{} server", wire.name), |round| {
            for _ in 0..20 {
                let Ok(request) = requests.recv() else { return false };
                echoes.send(&request).unwrap();
                let (message, sender) = inbox.recv().unwrap();
                sender.send(&message).unwrap();
                log.wait_quorum(appender.append(&message).unwrap(), soon()).unwrap();
            }
            let (mut sender, mut receiver) = listener.accept().unwrap();
            let buffer = receiver.recv_into(empty_buffer(BULK), Wait::Forever).unwrap();
            assert!(*buffer == payload(round, BULK));
            let grant = sender.remote().grant_write(buffer, ..).unwrap();
            sender.send(&grant.token().to_bytes()).unwrap();
            receiver.recv().unwrap_err();
            assert!(*grant.revoke().wait(Wait::Forever).unwrap() == payload(round + 1, BULK));
            true
        });
    });
    let mut client = wire.spawn(|host| {
        let (wire, [channels, packets, log]) = (host.wire, [(); 3].map(|()| host.hear()));
        let connect = || wire.endpoint(&channels).connect(&[]).unwrap().split();
        let ((mut requests, mut echoes), (endpoint, mut inbox)) = (connect(), bind(wire));
        let mut follower = follower(wire, &log, 1, &Lineage::new(LOG_ID), 0);
        let end = Instant::now() + Duration::from_millis(600 * endurance() as u64);
        stay_flat(&format!("{} client", wire.name), |round| {
            if round >= 40 && Instant::now() > end {
                return false;
            }
            for message in (0..20).map(|it| record(round * 20 + it)) {
                requests.send(&message).unwrap();
                endpoint.send_to(&packets, &message).unwrap();
                assert!(*echoes.recv().unwrap() == message && *inbox.recv().unwrap().0 == message);
                let batch = next_batch(&mut follower).unwrap();
                assert!(batch.records().map(|it| it.1).eq([&message[..]]));
                follower.acknowledge(batch.end()).unwrap();
            }
            let (mut sender, mut receiver) = connect();
            let [part, written] = [round, round + 1].map(|it| buffer_of(&payload(it, BULK)));
            sender.send_buffers(&[], &[part.freeze()], Wait::Forever).unwrap();
            let token = Token::from_bytes(&receiver.recv().unwrap()).unwrap();
            sender.remote().write(token, 0, written).wait(Wait::Forever).unwrap();
            true
        });
    });
    (0..3).for_each(|_| client.say(server.hear()));
    client.finish();
    server.finish();
}
