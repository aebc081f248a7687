//! Every feature under seeded faults, which then stop.
//!
//! `SEEDS=7..8 cargo test --test simulation` repeats one seed, and a wider range runs more.

use std::cell::RefCell;
use std::collections::HashMap;
use std::pin::pin;
use std::time::Duration;

use futures::future::{Either, join, join_all, select};
use ringwire::connectionless::{DeliveryError, Endpoint, EndpointConfig, Fate, Inbox};
use ringwire::log::{Follower, FollowerConfig, Laggards, Lineage, Log, LogConfig, Update};
use ringwire::sim::{Faults, Simulation};
use ringwire::{
    ActiveEndpoint, Channel, Config, Hints, Key, Listener, Pool, PoolConfig, Received, Receiver,
    RecvError, Rpc, Sender, Token, Wait,
};

type Workload = fn(&World);
const WORKLOADS: [Workload; 4] = [channel, calls, connectionless, log];

/// Seed `n` runs workload `n % 4`.
fn run_every(workload: u64) {
    let seeds = std::env::var("SEEDS").unwrap_or("0..2000".into());
    let [start, end] =
        <[_; 2]>::from(seeds.split_once("..").unwrap()).map(|it| it.parse().unwrap());
    let pool = Pool::new(&PoolConfig::default()).unwrap();
    (start..end).filter(|seed| seed % 4 == workload).for_each(|seed| _ = run(seed, &pool));
}

#[test]
fn channels_carry_a_prefix_or_everything() {
    run_every(0);
}

#[test]
fn calls_and_grants_have_one_outcome_each() {
    run_every(1);
}

#[test]
fn connectionless_messages_meet_their_reported_fates() {
    run_every(2);
}

#[test]
fn logs_resume_with_nothing_lost_or_repeated() {
    run_every(3);
}

#[test]
fn a_seed_repeats_exactly() {
    let pool = Pool::new(&PoolConfig::default()).unwrap();
    let digests = || (0..100).map(|seed| run(seed, &pool)).collect::<Vec<_>>();
    let (first, mut second) = (digests(), digests());
    assert_eq!(first, second);
    second.sort();
    second.dedup();
    assert_eq!(second.len(), first.len());
}

fn run(seed: u64, pool: &Pool) -> u64 {
    let simulation = Simulation::new(seed).unwrap();
    let hints = Hints { key: Key::new([7; 16]).ok().filter(|_| odds(4)), ..Hints::default() };
    let config = Config {
        ring_size: 64 << 10,
        checksums: odds(2),
        pool: Some(pool.clone()),
        ..Config::default()
    };
    let world = World { simulation, hints, config, pool: pool.clone(), is_severe: odds(3) };
    WORKLOADS[seed as usize % 4](&world);
    // While the worker lives, and so could still be keeping something.
    let is_returned = (0..600).any(|_| {
        world.simulation.sleep(Duration::from_millis(100));
        let usage = pool.usage();
        [usage.rings, usage.taken, usage.in_operations, usage.granted] == [0; 4]
    });
    assert!(is_returned, "{:?}", pool.usage());
    world.simulation.digest()
}

/// Runs `background` for as long as `work` takes.
async fn beside<T>(work: impl Future<Output = T>, background: impl Future) -> T {
    match select(pin!(work), pin!(background)).await {
        Either::Left((outcome, _)) => outcome,
        Either::Right((_, work)) => work.await,
    }
}

fn odds(one_in: u32) -> bool {
    fastrand::u32(..one_in) == 0
}

/// Spread evenly over its number of bits.
fn up_to(bits: u32) -> usize {
    fastrand::usize(..1 << fastrand::u32(..=bits))
}

/// Each eight bytes say whose they are and where.
fn message(stream: usize, serial: usize, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len.next_multiple_of(8)];
    for (index, word) in bytes.as_chunks_mut().0.iter_mut().enumerate() {
        *word = (serial | stream << 16 | index << 32).to_le_bytes();
    }
    bytes.truncate(len);
    bytes
}

fn sizes(bits: u32) -> Vec<usize> {
    (0..fastrand::usize(1..40)).map(|_| up_to(bits)).collect()
}

struct World {
    simulation: Simulation,
    hints: Hints,
    config: Config,
    pool: Pool,
    /// Whether outages may outlast the timeouts, and peers crash. If not, nothing may fail.
    is_severe: bool,
}

impl World {
    /// Waits for a moment, now and then.
    async fn dawdle(&self) {
        if odds(4) {
            self.simulation.sleep_async(Duration::from_micros(up_to(16) as u64)).await;
        }
    }

    async fn storm(&self, names: &[&str]) {
        let simulation = &self.simulation;
        for _ in 0..fastrand::u32(1..6) {
            simulation.set_faults(Faults::random());
            let (name, time) =
                (fastrand::choice(names).unwrap(), Duration::from_micros(up_to(19) as u64));
            match fastrand::u32(..4) {
                0 => simulation.cut(name, up_to(17)),
                1 => simulation.stall(name, time),
                _ => {}
            }
            let outage = Duration::from_secs(if self.is_severe && odds(3) { 12 } else { 0 });
            simulation.sleep_async(time + outage).await;
            simulation.heal();
        }
    }

    /// Runs `work` in a storm. It must end once that has.
    fn weather<T>(&self, names: &[&str], work: impl Future<Output = T>) -> T {
        let storm = async {
            self.storm(names).await;
            self.simulation.sleep_async(Duration::from_secs(60)).await;
            panic!("progress did not resume");
        };
        let outcome = self.simulation.block_on(beside(work, storm));
        self.simulation.heal();
        outcome
    }

    fn connect(&self) -> [Channel; 2] {
        let mut listener = Listener::bind("sim://server", &self.hints).unwrap();
        let mut endpoint = ActiveEndpoint::new("sim://server", &self.hints).unwrap();
        [*listener.config_mut(), *endpoint.config_mut()] = [(); 2].map(|()| self.config.clone());
        self.simulation.set_faults(Faults { loss: 0.05, ..Faults::random() });
        let accept = async { listener.next_request_async().await?.accept_async(&[]).await };
        let (client, server) = self.simulation.block_on(join(endpoint.connect_async(&[]), accept));
        [client.unwrap(), server.unwrap()]
    }

    fn buffer(&self, bytes: &[u8]) -> ringwire::Buffer {
        let mut buffer = self.pool.try_take(bytes.len()).unwrap();
        buffer.extend_from_slice(bytes);
        buffer
    }
}

/// Messages and transfers, both ways at once.
fn channel(world: &World) {
    async fn send(world: &World, mut sender: Sender, stream: usize, sizes: &[usize]) -> Option<()> {
        for (serial, &len) in sizes.iter().enumerate() {
            let bytes = message(stream, serial, len);
            if len > 0 && odds(8) {
                drop(sender.reserve_async(1000).await.ok()?);
                sender.send_buffers(&[], &[world.buffer(&bytes).freeze()], Wait::Never).ok()?;
            } else {
                let mut slot = sender.reserve_async(len).await.ok()?;
                slot.copy_from_slice(&bytes);
                slot.commit();
            }
            world.dawdle().await;
        }
        sender.close_async().await.ok()
    }

    /// Returns whether everything came, and whether the stream then ended cleanly.
    async fn receive(
        world: &World,
        mut receiver: Receiver,
        stream: usize,
        sizes: &[usize],
    ) -> [bool; 2] {
        for serial in 0.. {
            receiver.ready().await;
            let expected = || message(stream, serial, sizes[serial]);
            match receiver.recv_any(Wait::Never) {
                Ok(Received::Message(bytes)) => {
                    let held = bytes.hold();
                    world.dawdle().await;
                    assert!(*held == expected(), "message {serial} is wrong, or has changed");
                }
                Ok(Received::Transfer(mut transfer)) => {
                    let buffer = world.pool.try_take(sizes[serial]).unwrap();
                    let Ok(buffer) = transfer.read_into(buffer).await else { break };
                    assert!(*buffer == expected(), "transfer {serial} is wrong");
                }
                Err(end) => return [serial == sizes.len(), end == RecvError::Ended],
            }
        }
        [false; 2]
    }

    let [(up, client), (down, server)] = world.connect().map(Channel::split);
    let streams = [(0, up, server), (1, down, client)].map(async |(stream, sender, receiver)| {
        let sizes = sizes(14);
        let (closed, [is_whole, has_ended]) =
            join(send(world, sender, stream, &sizes), receive(world, receiver, stream, &sizes))
                .await;
        assert!(is_whole || !has_ended, "a stream that was cut short ended cleanly");
        assert!(is_whole || closed.is_none(), "closing hid a loss");
        assert!(world.is_severe || has_ended, "a passing fault cut a stream");
    });
    world.weather(&["server"], join_all(streams));
}

/// Each call has the server write into a grant, and then answer.
fn calls(world: &World) {
    let ([client, server], sizes) = (world.connect().map(Rpc::new), sizes(15));
    let serve = async {
        while let Ok((request, responder)) = server.next_request_async().await {
            let (serial, token) =
                (usize::from(request[0]), Token::from_bytes(&request[1..]).unwrap());
            drop(request);
            world.dawdle().await;
            let bytes = world.buffer(&message(0, serial, token.len() as usize));
            if server.remote().write(token, 0, bytes).await.is_ok() {
                let _ = responder.reply_async(1, |reply| reply[0] = serial as u8).await;
            }
        }
    };
    let call = async |(serial, &len): (usize, &usize)| {
        let grant = client.remote().grant_write(world.buffer(&vec![0xff; len + 1]), ..).ok()?;
        let request = [&[serial as u8][..], &grant.token().to_bytes()].concat();
        let deadline = world.simulation.now() + Duration::from_secs(9);
        let reply = async {
            let fill = |bytes: &mut [u8]| bytes.copy_from_slice(&request);
            Some(client.call_async(request.len(), deadline, fill).await.ok()?.await.ok()?.to_vec())
        };
        let (reply, buffer) = (reply.await, grant.revoke().await.ok()?);
        let revoked = buffer.to_vec();
        world.dawdle().await;
        assert!(*buffer == revoked, "a revoked buffer has changed");
        assert_eq!(reply?, [serial as u8], "another call's reply came");
        assert!(revoked == message(0, serial, len + 1), "the write had not landed");
        Some(())
    };
    let calling = async {
        let outcomes = join_all(sizes.iter().enumerate().map(call)).await;
        assert!(world.is_severe || outcomes.iter().all(Option::is_some), "a call failed");
    };
    world.weather(&["server"], beside(calling, serve));
}

/// Three senders to one inbox, which may crash and come back.
fn connectionless(world: &World) {
    let config = EndpointConfig {
        inbox_size: 256 << 10,
        ring_size: 4 << fastrand::u32(13..15),
        forget_after: Duration::from_secs(if world.is_severe { 1 } else { 60 }),
        pool: Some(world.pool.clone()),
        hints: world.hints.clone(),
        ..EndpointConfig::default()
    };
    let bind = |name: &str| Endpoint::bind(format!("sim://{name}"), &config).unwrap();
    let received = RefCell::new(HashMap::<usize, Vec<usize>>::new());
    let note = |bytes: &[u8], sender: &str| {
        let [serial, stream] = [0, 2].map(|at| usize::from(bytes[at]));
        assert!(
            bytes == message(stream, serial, bytes.len())
                && sender.ends_with(["a", "b", "c"][stream])
        );
        received.borrow_mut().entry(stream).or_default().push(serial);
    };
    let drain = |inbox: &mut Inbox| {
        while let Ok((bytes, sender)) = inbox.recv_with(Wait::Never) {
            note(&bytes, sender.address().as_ref());
        }
    };
    let server = RefCell::new(bind("server"));
    let serve = async {
        loop {
            std::future::poll_fn(|context| server.borrow_mut().1.poll_ready(context.waker())).await;
            world.dawdle().await;
            drain(&mut server.borrow_mut().1);
            if world.is_severe && odds(16) {
                world.simulation.crash("sim://server");
                drain(&mut server.replace(bind("server")).1);
            }
        }
    };
    // Returns each message's fate. After a failure it goes on with a new peer.
    let send = async |(stream, name)| {
        let (endpoint, sizes, mut fates) = (bind(name).0, sizes(13), Vec::new());
        while fates.len() < sizes.len() {
            let (peer, mut positions) = (endpoint.peer("sim://server").unwrap(), Vec::new());
            for (serial, len) in sizes.iter().enumerate().skip(fates.len()) {
                let Ok(mut slot) = peer.reserve_async(8 + len).await else { break };
                slot.copy_from_slice(&message(stream, serial, 8 + len));
                positions.push(slot.commit());
                world.dawdle().await;
            }
            let report = match peer.flush_async().await {
                Ok(()) => None,
                Err(DeliveryError::Failed(report)) if world.is_severe => Some(report),
                Err(error) => panic!("{error}"),
            };
            fates.extend(
                positions
                    .iter()
                    .map(|&at| report.as_ref().map_or(Fate::Delivered, |it| it.fate(at))),
            );
        }
        fates
    };
    let senders = join_all(["a", "b", "c"].into_iter().enumerate().map(send));
    let fates = world.weather(&["server", "a", "b"], beside(senders, serve));
    world.simulation.sleep(Duration::from_secs(1));
    drain(&mut server.borrow_mut().1);
    for (stream, fates) in fates.into_iter().enumerate() {
        let received = received.borrow_mut().remove(&stream).unwrap_or_default();
        assert!(received.is_sorted_by(|a, b| a < b), "repeated or reordered: {received:?}");
        for (serial, fate) in fates.into_iter().enumerate() {
            let wrong =
                if received.contains(&serial) { Fate::NotDelivered } else { Fate::Delivered };
            assert_ne!(fate, wrong, "message {serial} of {stream}");
        }
    }
}

/// Two followers, which restart from what they have stored.
fn log(world: &World) {
    let mut lineage = Lineage::new(7);
    lineage.begin_epoch(1, 8 * up_to(20) as u64).unwrap();
    let (hints, channel) = (world.hints.clone(), world.config.clone());
    let config =
        LogConfig { hints, channel, laggards: Laggards::Wait, ..LogConfig::with_quorum(2) };
    let ((log, mut appender), sizes) = (Log::open(lineage.clone(), &config).unwrap(), sizes(13));
    let (start, acknowledged) = (log.committed(), RefCell::new([(0, 0); 2]));
    log.listen("sim://leader").unwrap();
    // Its listener crashes, and another takes the address.
    let relisten = async {
        world.dawdle().await;
        if world.is_severe {
            world.simulation.crash("sim://leader");
            log.listen("sim://leader").unwrap();
        }
    };
    let follow = async |id: usize| {
        let (mut position, mut stored) = (start, 0);
        loop {
            let (hints, channel) = (world.hints.clone(), world.config.clone());
            let config = FollowerConfig {
                hints,
                channel,
                ..FollowerConfig::new(id as u64, lineage.clone(), position)
            };
            let mut follower = Follower::new("sim://leader", config).unwrap();
            while !odds(12) {
                let Update::Batch(batch) = follower.recv_async().await.unwrap() else { continue };
                assert_eq!(batch.start(), position);
                world.dawdle().await;
                for (_, record) in batch.records() {
                    assert!(
                        record == message(0, stored, sizes[stored]),
                        "record {stored} is wrong"
                    );
                    stored += 1;
                }
                position = batch.end();
                acknowledged.borrow_mut()[id] = (position, stored);
                follower.acknowledge(position).unwrap();
            }
        }
    };
    let lead = async {
        let mut end = start;
        for (serial, &len) in sizes.iter().enumerate() {
            let mut slot = appender.reserve_async(len).await.unwrap();
            slot.copy_from_slice(&message(0, serial, len));
            end = slot.commit();
            world.dawdle().await;
            let stored = acknowledged.borrow().iter().min().unwrap().0;
            assert!(log.quorum() <= stored.max(start), "the quorum is ahead of a disk");
        }
        log.wait_quorum_async(end).await.unwrap();
        assert_eq!(*acknowledged.borrow(), [(end, sizes.len()); 2]);
    };
    world.weather(&["leader"], beside(lead, join(relisten, join(follow(0), follow(1)))));
}
