//! A group's packets.

use std::net::SocketAddrV4;

use zerocopy::little_endian::{U16, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use crate::protocol::Magic;

static MAGIC: Magic<4> = Magic::new(*b"RWm\x01", 3);

/// The stream's bytes from the position on.
pub(super) const FRAME: u8 = 1;
/// A frame that starts with a record.
pub(super) const FIRST_FRAME: u8 = 2;
/// A [`Beacon`]. The position is the end of the last record that has been sent.
pub(super) const BEACON: u8 = 3;
/// To the publisher: pairs of positions, between which to send again.
pub(super) const ASK: u8 = 4;
/// To the publisher: where was it at this time on its clock? The position names the asker.
pub(super) const JOIN: u8 = 5;

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub(super) struct Head {
    magic: [u8; 4],
    pub(super) kind: u8,
    zero: u8,
    /// The publisher's, as are the next two.
    port: U16,
    host: [u8; 4],
    pub(super) incarnation: U64,
    pub(super) position: U64,
    /// Microseconds on the publisher's clock: no later than when it sent the packet.
    pub(super) clock: U64,
}

#[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct Beacon {
    /// The first record that can be sent again.
    pub(super) oldest: U64,
    /// The asker whose question it answers, or 0, and the answer.
    pub(super) joiner: U64,
    pub(super) start: U64,
}

impl Head {
    pub(super) fn new(publisher: SocketAddrV4, incarnation: u64) -> Self {
        let (port, host) = (publisher.port().into(), publisher.ip().octets());
        Self {
            magic: MAGIC.bytes,
            kind: 0,
            zero: 0,
            port,
            host,
            incarnation: incarnation.into(),
            position: 0.into(),
            clock: 0.into(),
        }
    }

    pub(super) fn with(self, kind: u8, position: u64) -> Self {
        Self { kind, position: position.into(), ..self }
    }

    #[inline]
    pub(super) fn decode(packet: &[u8]) -> Option<(&Self, &[u8])> {
        Self::ref_from_prefix(MAGIC.admit(packet)?).ok().filter(|(head, _)| head.incarnation != 0)
    }

    pub(super) fn publisher(&self) -> SocketAddrV4 {
        SocketAddrV4::new(self.host.into(), self.port.get())
    }
}
