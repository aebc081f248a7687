//! Workers: polled, spawned and pinned.

use std::thread;
use std::time::Duration;

use ringwire::{
    ActiveEndpoint, Error, Fault, Hints, Parking, Receiver, RecvError, Sender, Wait, Worker,
    WorkerConfig, WorkerHandle,
};

use crate::support::*;

crate::cases![
    blocking_calls_drive_the_threads_own_worker,
    a_polled_worker_serves_other_threads,
    dropping_a_polled_worker_delivers_and_then_fails,
    a_pinned_worker_runs_where_it_is_told,
    blocking_inside_the_worker_fails,
];

pub fn connect_on(wire: Wire, worker: WorkerHandle, peer: &mut Peer) -> (Sender, Receiver) {
    let hints = Hints { worker: Some(worker), ..wire.hints() };
    let mut endpoint = ActiveEndpoint::new(peer.hear(), &hints).unwrap();
    small_rings_and_no_timers(endpoint.config_mut());
    endpoint.connect(&[]).unwrap().split()
}

pub fn polled_echo(host: &mut Host) {
    let worker = Worker::new().unwrap();
    assert!(Worker::new().is_err());
    let hints = Hints { worker: Some(worker.handle()), ..host.wire.hints() };
    let mut listener = ringwire::Listener::bind(host.wire.unused_address(), &hints).unwrap();
    small_rings_and_no_timers(listener.config_mut());
    host.say(listener.address());
    let (sender, receiver) = listener.accept().unwrap();
    echo(host, sender, receiver);
}

fn blocking_calls_drive_the_threads_own_worker(wire: Wire) {
    let (mut peer, worker) = (wire.spawn(polled_echo), Worker::new().unwrap());
    let (mut sender, mut receiver) = connect_on(wire, worker.handle(), &mut peer);
    for serial in 0..many(1000) {
        thread::sleep(Duration::from_micros(scramble(serial) as u64 % 700));
        let message = payload(serial, scramble(serial) % 20_000);
        sender.send(&message).unwrap();
        assert!(*receiver.recv().unwrap() == message);
    }
    sender.close().unwrap();
    assert_eq!(receiver.recv().unwrap_err(), RecvError::Ended);
    drop((receiver, worker));
    peer.finish();
}

fn a_polled_worker_serves_other_threads(wire: Wire) {
    let (mut peer, worker) = (wire.spawn(polled_echo), Worker::new().unwrap());
    let (mut sender, mut receiver) = connect_on(wire, worker.handle(), &mut peer);
    let user = thread::spawn(move || {
        for serial in 0..100 {
            sender.send(&payload(serial, 1000)).unwrap();
            assert!(*receiver.recv().unwrap() == payload(serial, 1000));
        }
        sender.close().unwrap();
    });
    while !user.is_finished() {
        let polled = worker.poll(1).unwrap();
        assert!(polled.deadline.is_none_or(|deadline| deadline < after_millis(60_000)));
        if !polled.worked {
            worker.park(Some(Duration::from_millis(10)));
        }
    }
    user.join().unwrap();
    drop(worker);
    peer.finish();
}

fn dropping_a_polled_worker_delivers_and_then_fails(wire: Wire) {
    let mut peer = wire.spawn(|host| {
        let (_sender, mut receiver) = host.listen().accept().unwrap();
        let fault = if host.wire.is_local() { Fault::PeerLost } else { Fault::WorkerStopped };
        assert_eq!(drain(&mut receiver), (1, fault.into()));
    });
    let worker = Worker::new().unwrap();
    let (mut sender, mut receiver) = connect_on(wire, worker.handle(), &mut peer);
    sender.try_send(&payload(0, 1000)).unwrap();
    let hints = Hints { worker: Some(worker.handle()), ..wire.hints() };
    drop(worker);
    assert!(sender.send(b"").is_err() && receiver.recv().is_err());
    assert!(matches!(
        ActiveEndpoint::new(sender.endpoint().peer_address(), &hints),
        Err(Error::WorkerStopped)
    ));
    peer.finish();
}

fn a_pinned_worker_runs_where_it_is_told(wire: Wire) {
    let allowed = rustix::thread::sched_getaffinity(None).unwrap();
    let core = (0..1024).rfind(|&core| allowed.is_set(core));
    let worker = Worker::spawn(&WorkerConfig { core, parking: Parking::Never }).unwrap();
    let mut peer = wire.spawn(polled_echo);
    let (mut sender, mut receiver) = connect_on(wire, worker, &mut peer);
    sender.send(b"pinned").unwrap();
    assert_eq!(&*receiver.recv().unwrap(), b"pinned");
    let on_worker =
        |handle: Option<_>| (handle.is_some(), rustix::thread::sched_getaffinity(None).unwrap());
    let (has_handle, cores) = sender.endpoint().with_raw_handle(on_worker).unwrap();
    assert!(has_handle == wire.is_fabric() && cores.count() == 1 && cores.is_set(core.unwrap()));
    drop(sender);
    peer.finish();
    let error =
        Worker::spawn(&WorkerConfig { core: Some(5000), ..Default::default() }).unwrap_err();
    assert!(error.to_string().contains("core 5000"));
}

fn blocking_inside_the_worker_fails(wire: Wire) {
    let (peer, sender, mut receiver) = wire.pair(small_rings, echo);
    let block = move |_| receiver.recv_batch(Wait::Forever).unwrap_err();
    assert_eq!(sender.endpoint().with_raw_handle(block).unwrap(), RecvError::WouldDeadlock);
    drop(sender);
    peer.finish();
}
