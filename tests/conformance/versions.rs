//! Two versions of libfabric, one at each end.

use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};

use ringwire::Error;
use ringwire::connectionless::Endpoint;
use ringwire_sys::Library;

use crate::support::*;

crate::cases![another_version_of_libfabric_is_named if |wire| wire.name == "shm"];

/// The peer is real if `TEST_PEER_LIBFABRIC` gives it another version, and else only its sockets are.
fn another_version_of_libfabric_is_named(wire: Wire) {
    fn version() -> String {
        let (major, minor) = Library::get().unwrap().version;
        format!("{major}.{minor}")
    }
    let mut peer = wire.spawn(|host| {
        let _listener = host.listen();
        host.say(version());
        host.hear();
    });
    let (mut address, mut theirs) = (peer.hear(), peer.hear());
    let _sockets = (theirs == version()).then(|| {
        (address, theirs) = (wire.unused_address(), "9.9".into());
        let (user, site) = (rustix::process::geteuid().as_raw(), &address["shm://".len()..]);
        ["9.9", "shm"].map(|kind| {
            let name = SocketAddr::from_abstract_name(format!("ringwire-{user}-{kind}/{site}"));
            UnixDatagram::bind_addr(&name.unwrap()).unwrap()
        })
    });
    let (endpoint, _inbox) = Endpoint::bind(wire.unused_address(), &Default::default()).unwrap();
    for error in [ringwire::connect(&address).unwrap_err(), endpoint.peer(&address).unwrap_err()] {
        let names_both = [&theirs, &version()].iter().all(|it| error.to_string().contains(*it));
        assert!(matches!(error, Error::Incompatible(_)) && names_both, "{error}");
    }
    peer.say("done");
    peer.finish();
}
