//! Snapshots, events and metrics, and what they show of an idle worker.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use metrics::{Counter, Gauge, Histogram, Key, KeyName, Metadata, SharedString, Unit};
use ringwire::{Holder, Pool, Worker};
use tracing::span;

use crate::support::*;
use crate::workers::{connect_on, polled_echo};

crate::cases![
    snapshots_name_who_pins_protect_start,
    an_idle_worker_sleeps,
    connections_and_faults_are_traced if Wire::notices_deaths,
    snapshots_export_as_metrics if |wire| wire.name == "memory",
];

fn snapshots_name_who_pins_protect_start(wire: Wire) {
    let (mut peer, mut sender, _receiver) =
        wire.pair(small_rings_and_no_timers, |host, _sender, mut receiver| {
            host.hear();
            assert_eq!(receiver.remote().stats().inbound.holder, Some(Holder::UnreadMessage));
            let held = receiver.recv().unwrap().hold();
            let inbound = receiver.remote().stats().inbound;
            assert_eq!((inbound.protect_start, inbound.holder), (0, Some(Holder::HeldMessage)));
            drop(held);
            while receiver.recv().is_ok() {}
            assert_eq!(receiver.remote().stats().inbound.holder, None);
        });
    let bytes = 1008 * fill(&mut sender) as u64;
    let stats = sender.remote().stats();
    assert_eq!(stats.outbound.committed, bytes);
    if wire.is_local() {
        assert_eq!((stats.outbound.holder, stats.frames), (Some(Holder::UnreadMessage), 0));
    } else {
        assert_eq!((stats.outbound.holder, stats.sent), (Some(Holder::Credit), 48 << 10));
        assert!(
            stats.frames * stats.largest_frame >= stats.sent && stats.largest_frame <= 16 << 10
        );
        assert!(
            stats.stalled_on_credit > Duration::ZERO
                && stats.control_messages > 0
                && stats.completions > 0
        );
    }
    peer.say("go on");
    sender.close().unwrap();
    peer.finish();
}

/// With a message unread, and after a disconnect.
fn an_idle_worker_sleeps(wire: Wire) {
    let (mut peer, worker) = (wire.spawn(polled_echo), Worker::spawn(&Default::default()).unwrap());
    let (mut sender, receiver) = connect_on(wire, worker.clone(), &mut peer);
    let comes_to_rest = || {
        (0..100).any(|_| {
            let before = worker.stats();
            sleep_millis(100);
            before.parks > 0 && worker.stats() == before
        })
    };
    sender.send(b"never read").unwrap();
    sender.flush().unwrap();
    assert!(comes_to_rest());
    drop(sender);
    peer.finish();
    assert!(comes_to_rest());
    drop(receiver);
    assert!(comes_to_rest());
}

#[derive(Clone, Default)]
struct Log(Arc<Mutex<String>>);

impl tracing::Subscriber for Log {
    fn enabled(&self, _: &tracing::Metadata<'_>) -> bool {
        true
    }
    fn event(&self, event: &tracing::Event<'_>) {
        let mut log = self.0.lock().unwrap();
        event.record(&mut |_: &tracing::field::Field, value: &dyn std::fmt::Debug| {
            *log += &format!("{value:?} ");
        });
    }
    fn new_span(&self, _: &span::Attributes<'_>) -> span::Id {
        span::Id::from_u64(1)
    }
    fn record(&self, _: &span::Id, _: &span::Record<'_>) {}
    fn record_follows_from(&self, _: &span::Id, _: &span::Id) {}
    fn enter(&self, _: &span::Id) {}
    fn exit(&self, _: &span::Id) {}
}

fn connections_and_faults_are_traced(wire: Wire) {
    let mut observer = wire.spawn(|host| {
        let log = Log::default();
        tracing::subscriber::set_global_default(log.clone()).unwrap();
        let (victim, _sender, _receiver) = host.wire.pair(small_rings, echo);
        drop(victim);
        while !log.0.lock().unwrap().contains("channel failed") {
            sleep_millis(5);
        }
        host.say(log.0.lock().unwrap());
    });
    let log = observer.hear();
    assert!(
        log.contains("channel opened") && log.contains("PeerLost") && log.contains(wire.scheme),
        "{log}"
    );
    observer.finish();
}

#[derive(Default)]
struct Recorded(Mutex<Vec<(String, Arc<AtomicU64>)>>);

impl Recorded {
    fn cell(&self, key: &Key) -> Arc<AtomicU64> {
        let (name, cell) = (
            key.labels().fold(key.name().to_owned(), |name, it| name + " " + it.value()),
            Arc::default(),
        );
        self.0.lock().unwrap().push((name, Arc::clone(&cell)));
        cell
    }

    fn get(&self, name: &str) -> u64 {
        self.0
            .lock()
            .unwrap()
            .iter()
            .find(|(known, _)| known == name)
            .unwrap()
            .1
            .load(Ordering::Relaxed)
    }
}

impl metrics::Recorder for Recorded {
    fn register_counter(&self, key: &Key, _: &Metadata<'_>) -> Counter {
        Counter::from_arc(self.cell(key))
    }
    fn register_gauge(&self, key: &Key, _: &Metadata<'_>) -> Gauge {
        Gauge::from_arc(self.cell(key))
    }
    fn register_histogram(&self, _: &Key, _: &Metadata<'_>) -> Histogram {
        Histogram::noop()
    }
    fn describe_counter(&self, _: KeyName, _: Option<Unit>, _: SharedString) {}
    fn describe_gauge(&self, _: KeyName, _: Option<Unit>, _: SharedString) {}
    fn describe_histogram(&self, _: KeyName, _: Option<Unit>, _: SharedString) {}
}

fn snapshots_export_as_metrics(wire: Wire) {
    let ((peer, mut sender, mut receiver), recorded) =
        (wire.pair(small_rings, echo), Recorded::default());
    sender.send(&[0; 64]).unwrap();
    drop(receiver.recv().unwrap());
    let pool = Pool::new(&Default::default()).unwrap();
    let _buffer = pool.try_take(4096).unwrap();
    metrics::with_local_recorder(&recorded, || {
        sender.remote().stats().export("wal");
        sender.endpoint().worker().stats().export("io");
        pool.usage().export("pages");
    });
    assert_eq!(recorded.get("ringwire_channel_received_bytes wal"), 72);
    assert!(recorded.get("ringwire_worker_polls io") > 0);
    assert_eq!(f64::from_bits(recorded.get("ringwire_pool_bytes pages taken")), 4096.0);
    drop(sender);
    peer.finish();
}
