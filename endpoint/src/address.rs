//! Addresses as people type them.

use std::fmt;
use std::net::{Ipv6Addr, SocketAddr, ToSocketAddrs};
use std::str::FromStr;

use crate::{Error, Mode};

const NAME_MAX: usize = 80;
const FORMS: &str = "write local://NAME, tcp://HOST:PORT or verbs://HOST:PORT";

/// Where a listener is.
///
/// | Form | Wire |
/// |---|---|
/// | `local://NAME` | Shared memory, between processes of one user |
/// | `tcp://HOST:PORT` | libfabric's tcp provider, in [`Mode::Tcp`] |
/// | `verbs://HOST:PORT` | InfiniBand or RoCE, in [`Mode::Rdma`] |
/// | `ofi+PROVIDER://HOST:PORT` | Any libfabric provider, in [`Mode::Rdma`] |
/// | `memory://NAME` | The whole protocol inside one process, for tests |
///
/// A host is a name, an IPv4 address or an IPv6 address in brackets. Port 0 lets a listener choose.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Address {
    text: String,
    place: Place,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Place {
    Local(String),
    Memory(String),
    Fabric { scheme: String, host_and_port: String },
}

impl Address {
    /// The IP address and port, where the address is numeric.
    pub fn socket_addr(&self) -> Option<SocketAddr> {
        match &self.place {
            Place::Fabric { host_and_port, .. } => host_and_port.parse().ok(),
            _ => None,
        }
    }

    pub(crate) fn place(&self) -> &Place {
        &self.place
    }

    /// Whether both ends map the same rings.
    pub(crate) fn is_shared(&self) -> bool {
        matches!(self.place, Place::Local(_))
    }

    /// The same scheme at another socket address.
    pub(crate) fn at(&self, socket: SocketAddr) -> Self {
        match &self.place {
            Place::Fabric { scheme, .. } => {
                Place::Fabric { scheme: scheme.clone(), host_and_port: socket.to_string() }.into()
            }
            _ => self.clone(),
        }
    }

    /// The mode that the scheme implies.
    pub(crate) fn mode(&self) -> Option<Mode> {
        match &self.place {
            Place::Fabric { scheme, .. } => {
                Some(if scheme == "tcp" { Mode::Tcp } else { Mode::Rdma })
            }
            _ => None,
        }
    }

    /// The numeric addresses that this one stands for, at least one, in the order to try them.
    pub(crate) fn resolve(&self) -> Result<Vec<Self>, Error> {
        let Place::Fabric { host_and_port, .. } = &self.place else {
            return Ok(vec![self.clone()]);
        };
        let unknown = |cause| Error::Address { input: self.text.clone(), cause };
        let sockets =
            host_and_port.to_socket_addrs().map_err(|error| unknown(error.to_string()))?;
        let mut found: Vec<_> = sockets.map(|socket| self.at(socket)).collect();
        found.dedup();
        if found.is_empty() { Err(unknown("the host has no address".into())) } else { Ok(found) }
    }
}

impl From<Place> for Address {
    fn from(place: Place) -> Self {
        let text = match &place {
            Place::Local(name) => format!("local://{name}"),
            Place::Memory(name) => format!("memory://{name}"),
            Place::Fabric { scheme, host_and_port } => format!("{scheme}://{host_and_port}"),
        };
        Self { text, place }
    }
}

impl FromStr for Address {
    type Err = Error;

    fn from_str(input: &str) -> Result<Self, Error> {
        let place = parse(input.trim());
        place.map(Self::from).map_err(|cause| Error::Address { input: input.into(), cause })
    }
}

fn parse(text: &str) -> Result<Place, String> {
    let (scheme, rest) = text.split_once("://").ok_or(format!("it has no scheme; {FORMS}"))?;
    let (scheme, rest) = (scheme.to_ascii_lowercase(), rest.trim_end_matches('/'));
    let is_provider = |name: &str| {
        !name.is_empty() && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_')
    };
    match scheme.as_str() {
        "local" => parse_name(rest).map(Place::Local),
        "memory" => parse_name(rest).map(Place::Memory),
        other
            if matches!(other, "tcp" | "verbs")
                || other.strip_prefix("ofi+").is_some_and(is_provider) =>
        {
            Ok(Place::Fabric { host_and_port: parse_host_and_port(rest)?, scheme })
        }
        other => Err(format!("{other:?} is not a known scheme; {FORMS}")),
    }
}

fn parse_name(name: &str) -> Result<String, String> {
    if name.is_empty() || name.len() > NAME_MAX || name.contains(char::is_control) {
        return Err(format!("a name is 1 to {NAME_MAX} bytes of printable text"));
    }
    Ok(name.into())
}

fn parse_host_and_port(text: &str) -> Result<String, String> {
    if let Ok(socket) = text.parse::<SocketAddr>() {
        return Ok(socket.to_string());
    }
    let split = text.rsplit_once(':').filter(|_| !text.ends_with(']'));
    let (host, port) = split.ok_or("it has no port; add one, as in HOST:7000")?;
    if host.parse::<Ipv6Addr>().is_ok() || text.parse::<Ipv6Addr>().is_ok() {
        return Err("an IPv6 address goes in brackets, as in [::1]:7000".into());
    }
    let port: u16 = port.parse().map_err(|_| format!("{port:?} is not a port from 0 to 65535"))?;
    if host.is_empty() || host == "*" {
        return Err(
            "it has no host; write 127.0.0.1 for loopback, or 0.0.0.0 to listen on all".into()
        );
    } else if !host.chars().all(|c| c.is_alphanumeric() || "-._".contains(c)) {
        return Err(format!("{host:?} is not a host name or an IP address"));
    }
    Ok(format!("{}:{port}", host.to_lowercase()))
}

impl AsRef<str> for Address {
    fn as_ref(&self) -> &str {
        &self.text
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.text)
    }
}

impl fmt::Debug for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.text.fmt(f)
    }
}
