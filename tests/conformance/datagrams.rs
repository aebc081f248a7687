//! Datagrams on udp and verbs, and what providers say that they offer.

use ringwire::connectionless::{self, DeliveryError};
use ringwire::datagram::{Endpoint, Inbox};
use ringwire::{Capabilities, EndpointType, Hints, Wait};

use crate::support::*;

crate::cases![
    datagrams_keep_their_boundaries if is_plain,
    every_lost_datagram_is_counted if is_plain,
    providers_say_what_they_offer if is_plain,
    a_lack_names_who_has_it if |wire| wire.name == "tcp",
];

/// One wire for each place that tests run in.
fn is_plain(wire: Wire) -> bool {
    matches!(wire.name, "tcp" | "verbs")
}

fn bind(wire: Wire) -> (Endpoint, Inbox) {
    Endpoint::bind(wire.unused_address().replace("tcp", "udp"), &wire.hints()).unwrap()
}

fn datagrams_keep_their_boundaries(wire: Wire) {
    let mut server = wire.spawn(|host| {
        let (endpoint, mut inbox) = bind(host.wire);
        host.say(endpoint.address());
        for _ in 0..5 {
            let (datagram, sender) = inbox.recv().unwrap();
            endpoint.send_to(sender, &datagram).unwrap();
        }
    });
    let (address, (endpoint, mut inbox)) = (server.hear(), bind(wire));
    let limit = endpoint.message_size_max();
    let refused = endpoint.send_to(&address, &vec![0; limit + 1]);
    assert!(matches!(refused, Err(DeliveryError::TooLarge { .. })), "{refused:?}");
    for len in [0, 1, 64, 500, limit] {
        endpoint.send_to(&address, &payload(len, len)).unwrap();
        let (datagram, sender) = inbox.recv().unwrap();
        assert_eq!((&*datagram, sender.as_ref()), (&*payload(len, len), &*address));
    }
    let stats = endpoint.stats();
    assert_eq!((stats.sent, stats.lost, stats.malformed), (5, 0, 0));
    server.finish();
}

fn every_lost_datagram_is_counted(wire: Wire) {
    const COUNT: u64 = 20_000;
    let mut server = wire.spawn(|host| {
        let (endpoint, mut inbox) = bind(host.wire);
        host.say(endpoint.address());
        host.hear();
        let mut received = 1;
        while inbox.recv().unwrap().0.len() != 8 {
            received += 1;
        }
        host.say("enough");
        let sent: u64 = host.hear().parse().unwrap();
        let accounted = || {
            let stats = endpoint.stats();
            stats.received + stats.lost + stats.overflowed
        };
        while accounted() < sent {
            sleep_millis(5);
        }
        while inbox.recv_with(Wait::Until(after_millis(100))).is_ok() {
            received += 1;
        }
        let stats = endpoint.stats();
        assert!(accounted() == sent && stats.received == received && stats.lost > 0, "{stats:?}");
    });
    let (address, (endpoint, _inbox)) = (server.hear(), bind(wire));
    // More than the provider can keep for a process that has stopped.
    server.freeze();
    let count = many(COUNT as usize) as u64;
    (0..count).for_each(|_| endpoint.send_to(&address, &[0; 800]).unwrap());
    while endpoint.stats().sent < count {
        sleep_millis(5);
    }
    server.signal(rustix::process::Signal::CONT);
    server.say("read");
    let enough = std::thread::scope(|scope| {
        let hearing = scope.spawn(|| server.hear());
        let mut markers = 0;
        while !hearing.is_finished() {
            endpoint.send_to(&address, &[0; 8]).unwrap();
            markers += 1;
            sleep_millis(20);
        }
        markers
    });
    server.say(count + enough);
    server.finish();
}

fn providers_say_what_they_offer(wire: Wire) {
    use EndpointType::*;
    let providers = ringwire::providers().unwrap();
    let offer = |name: &str, kind| {
        let provider = providers.iter().find(|it| it.name == name)?;
        provider.offers.iter().find(|it| it.endpoint_type == kind)
    };
    let connected = offer(wire.name, Connected).unwrap();
    assert!(connected.capabilities.contains(Capabilities::RMA) && connected.has_shared_receive);
    assert!(connected.has_wait_descriptor && connected.ordering.contains(&"SAS"));
    assert!(!offer("shm", Connectionless).unwrap().has_wait_descriptor);
    assert!(offer("shm", Connected).is_none() && offer("udp", Connected).is_none());
    assert!((1000..=65536).contains(&offer("udp", Datagram).unwrap().message_size_max));
    assert_eq!(offer("verbs", Datagram).is_some(), wire.is_verbs());
    for provider in &providers {
        let has_multicast =
            provider.offers.iter().any(|it| it.capabilities.contains(Capabilities::MULTICAST));
        assert_eq!(has_multicast, provider.name == "udp", "{provider:?}");
    }
    assert!(!ringwire::libfabric_is_direct().unwrap());
}

fn a_lack_names_who_has_it(wire: Wire) {
    let hints = Hints { capabilities: Capabilities::MULTICAST, ..Hints::default() };
    let config = connectionless::EndpointConfig { hints, ..Default::default() };
    let no_multicast = connectionless::Endpoint::bind(wire.unused_address(), &config).unwrap_err();
    let no_datagrams = Endpoint::bind(wire.unused_address(), &Hints::default()).unwrap_err();
    let no_connections = ringwire::listen("udp://127.0.0.1:0").unwrap_err();
    for (error, words) in [
        (no_multicast, ["MULTICAST", "udp"]),
        (no_datagrams, ["datagram", "udp"]),
        (no_connections, ["udp", "tcp"]),
    ] {
        assert!(words.iter().all(|word| error.to_string().contains(word)), "{error}");
    }
}
