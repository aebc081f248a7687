//! Connecting, accepting and rejecting.

use std::io::Write;
use std::thread;
use std::time::Duration;

use ringwire::{ActiveEndpoint, Capabilities, Error, Hints, Listener, Mode, Wait};

use crate::support::*;

crate::cases![
    private_data_goes_both_ways,
    a_rejection_carries_its_reason,
    the_smaller_ring_is_used,
    failures_name_their_cause,
    both_sides_know_both_addresses if Wire::is_fabric,
    capabilities_are_granted_or_refused,
    a_mode_mismatch_is_explained if Wire::is_fabric,
    host_names_and_ipv6 if |wire| wire.is_fabric() && !wire.is_verbs(),
    a_wildcard_listener_accepts if Wire::is_verbs,
    strangers_do_not_stop_a_listener if |wire| wire.name == "tcp",
    threads_share_a_listener,
    a_child_process_keeps_no_socket_open if Wire::has_processes,
];

fn private_data_goes_both_ways(wire: Wire) {
    let mut peer = wire.spawn(|host| {
        let request = host.listen().next_request(Wait::Forever).unwrap();
        let reversed: Vec<_> = request.private_data().iter().rev().copied().collect();
        let _channel = request.accept(&reversed).unwrap();
        host.hear();
    });
    let address = peer.hear();
    let limit = if wire.is_verbs() { 47 } else { 248 };
    let error = wire.endpoint(&address).connect(&payload(0, limit + 1)).unwrap_err();
    assert!(
        matches!(error, Error::PrivateDataTooLong { limit: named, .. } if named == limit),
        "{error}"
    );
    let channel = wire.endpoint(&address).connect(&payload(0, limit)).unwrap();
    assert!(channel.endpoint().peer_private_data().iter().rev().eq(&payload(0, limit)));
    peer.say("done");
    peer.finish();
}

fn a_rejection_carries_its_reason(wire: Wire) {
    let mut peer = wire.spawn(|host| {
        let listener = host.listen();
        listener.next_request(Wait::Forever).unwrap().reject(b"wrong shard").unwrap();
        drop(listener.next_request(Wait::Forever).unwrap());
        host.hear();
    });
    let address = peer.hear();
    for reason in [&b"wrong shard"[..], b""] {
        let error = wire.endpoint(&address).connect(&[]).unwrap_err();
        assert!(matches!(&error, Error::Rejected(said) if said == reason), "{error}");
    }
    peer.say("done");
    peer.finish();
}

fn the_smaller_ring_is_used(wire: Wire) {
    let mut peer = wire.spawn(|host| {
        let listener = host.listen();
        for ring_size in [100_000, 8 << 20] {
            let request = listener.next_request(Wait::Forever).unwrap();
            let worker = ringwire::Worker::spawn(&Default::default()).unwrap();
            let mut endpoint = ActiveEndpoint::from_request(request, &worker).unwrap();
            endpoint.config_mut().ring_size = ring_size;
            let (sender, receiver) = endpoint.accept(&[]).unwrap().split();
            echo(host, sender, receiver);
        }
    });
    let address = peer.hear();
    for agreed in [128 << 10, 4 << 20] {
        let (mut sender, mut receiver) = wire.endpoint(&address).connect(&[]).unwrap().split();
        assert_eq!(sender.endpoint().config().ring_size, agreed);
        let largest = payload(0, sender.message_size_max());
        sender.send(&largest).unwrap();
        assert!(*receiver.recv().unwrap() == largest);
    }
    peer.finish();
}

fn failures_name_their_cause(wire: Wire) {
    let listener = wire.listen();
    let address = listener.address().clone();
    assert!(matches!(listener.next_request(Wait::Never), Err(Error::TimedOut)));
    assert!(matches!(listener.next_request(Wait::Until(after_millis(20))), Err(Error::TimedOut)));
    let error = Listener::bind(&address, &wire.hints()).unwrap_err();
    assert!(matches!(error, Error::AddressInUse(_)), "{error}");

    let mut endpoint = wire.endpoint(&address);
    endpoint.config_mut().connect_timeout = Duration::from_millis(100);
    assert!(matches!(endpoint.connect(&[]), Err(Error::TimedOut)));
    let mut endpoint = wire.endpoint(&address);
    endpoint.config_mut().ring_size = 1000;
    assert!(endpoint.connect(&[]).unwrap_err().to_string().contains("ring_size"));
    assert!(
        wire.endpoint(&address).accept(&[]).unwrap_err().to_string().contains("call `connect`")
    );

    drop(listener);
    let mut endpoint = wire.endpoint(&address);
    if wire.has_packets() {
        endpoint.config_mut().connect_timeout = Duration::from_millis(100);
    }
    // Packets to no one are only lost.
    match endpoint.connect(&[]).unwrap_err() {
        Error::Unreachable { .. } => {}
        error => assert!(matches!(error, Error::TimedOut) && wire.has_packets(), "{error}"),
    }
}

fn both_sides_know_both_addresses(wire: Wire) {
    let (mut peer, sender, _receiver) = wire.pair(small_rings, |host, sender, _receiver| {
        host.say(sender.endpoint().local_address().unwrap());
        host.say(sender.endpoint().peer_address());
        host.hear();
    });
    let (local, remote) =
        (sender.endpoint().local_address().unwrap(), sender.endpoint().peer_address());
    assert_eq!([peer.hear(), peer.hear()], [remote.to_string(), local.to_string()]);
    assert!(local != remote && local.socket_addr().unwrap().port() != 0);
    peer.say("done");
    peer.finish();
}

fn capabilities_are_granted_or_refused(wire: Wire) {
    let listener = wire.listen();
    let asking = |capabilities| {
        ActiveEndpoint::new(listener.address(), &Hints { capabilities, ..wire.hints() })
    };
    let plain = asking(Capabilities::empty()).unwrap();
    assert!(plain.capabilities().contains(Capabilities::MSG) && plain.local_address().is_none());
    assert_eq!(plain.capabilities().contains(Capabilities::RMA), plain.mode() == Some(Mode::Rdma));
    let refusal = asking(Capabilities::MULTICAST).unwrap_err().to_string();
    assert!(
        refusal.contains(if wire.is_fabric() { "MULTICAST" } else { "no libfabric" }),
        "{refusal}"
    );
    if wire.is_fabric() {
        let wanted = Capabilities::RMA | Capabilities::READ;
        assert!(asking(wanted).unwrap().capabilities().contains(wanted));
        let on = |domain: &str| {
            let (provider, domain) = (Some(plain.provider().into()), Some(domain.into()));
            ActiveEndpoint::new(listener.address(), &Hints { provider, domain, ..wire.hints() })
        };
        assert_eq!(on(plain.domain().unwrap()).unwrap().domain(), plain.domain());
        assert!(on("absent0").unwrap_err().to_string().contains("absent0"));
    }
}

fn a_mode_mismatch_is_explained(wire: Wire) {
    let mut peer = wire.spawn(|host| drop(host.listen().accept().unwrap()));
    let address = peer.hear();
    let endpoint = wire.endpoint(&address);
    let mode = Some(if endpoint.mode() == Some(Mode::Tcp) { Mode::Rdma } else { Mode::Tcp });
    let other = ActiveEndpoint::new(&address, &Hints { mode, ..Hints::default() }).unwrap();
    let error = other.connect(&[]).unwrap_err().to_string();
    assert!(error.contains("Rdma") && error.contains("Tcp"), "{error}");
    endpoint.connect(&[]).unwrap();
    peer.finish();
}

fn reach(wire: Wire, listening: &str, dialled: &str) {
    let listener =
        Listener::bind(format!("{}://{listening}:0", wire.scheme), &wire.hints()).unwrap();
    let port = listener.address().socket_addr().unwrap().port();
    let server = thread::spawn(move || listener.accept().unwrap().0.send(b"reached").unwrap());
    let endpoint = wire.endpoint(format!(" {}://{dialled}:{port}/", wire.scheme.to_uppercase()));
    assert_eq!(&*endpoint.connect(&[]).unwrap().split().1.recv().unwrap(), b"reached");
    server.join().unwrap();
}

fn host_names_and_ipv6(wire: Wire) {
    for (listening, dialled) in
        [("[::1]", "[::1]"), ("localhost", "LocalHost"), ("127.0.0.1", "localhost")]
    {
        reach(wire, listening, dialled);
    }
}

fn a_wildcard_listener_accepts(wire: Wire) {
    reach(wire, "0.0.0.0", &verbs_host().unwrap());
}

fn strangers_do_not_stop_a_listener(wire: Wire) {
    let mut peer = wire.spawn(|host| drop(host.listen().accept().unwrap()));
    let address: ringwire::Address = peer.hear().parse().unwrap();
    // The provider's request, promising private data that never comes.
    let half_a_request = [&[3, 0, 0, 8][..], &[0; 28]].concat();
    let _strangers =
        [&b""[..], &half_a_request, b"GET / HTTP/1.1\r\n\r\n", &[0xff; 500]].map(|bytes| {
            let mut stranger =
                std::net::TcpStream::connect(address.socket_addr().unwrap()).unwrap();
            stranger.write_all(bytes).unwrap();
            stranger
        });
    wire.endpoint(&address).connect(&[]).unwrap();
    peer.finish();
}

fn threads_share_a_listener(wire: Wire) {
    let mut listener = wire.listen();
    small_rings_and_no_timers(listener.config_mut());
    thread::scope(|scope| {
        for _ in 0..4 {
            scope.spawn(|| {
                (0..5).for_each(|_| _ = listener.accept().unwrap().0.send(b"served").unwrap())
            });
            scope.spawn(|| {
                for _ in 0..5 {
                    let (_, mut receiver) =
                        wire.endpoint(listener.address()).connect(&[]).unwrap().split();
                    assert_eq!(&*receiver.recv().unwrap(), b"served");
                }
            });
        }
    });
}

fn a_child_process_keeps_no_socket_open(wire: Wire) {
    let (peer, _sender, _receiver) = wire.pair(small_rings, |host, _sender, _receiver| {
        let _listener = host.wire.listen();
        let shell = "for file in /proc/$$/fd/*; do case $file in */[012]) ;; *) readlink $file;; esac; done";
        let inherited = std::process::Command::new("sh").args(["-c", shell]).output().unwrap().stdout;
        let tcp = std::fs::read_to_string("/proc/net/tcp").unwrap();
        for file in String::from_utf8(inherited).unwrap().lines() {
            let inode = file.strip_prefix("socket:").map(|inode| inode.trim_matches(['[', ']']));
            let is_connection = inode.is_some_and(|inode| tcp.contains(&format!(" {inode} ")));
            assert!(!is_connection && (!host.wire.is_local() || !file.contains("memfd") && !file.contains("anon_inode") && inode.is_none()), "{file}");
        }
    });
    peer.finish();
}
