//! An endpoint with its two rings.

use std::sync::Arc;

use ringwire_ring::{Reader, Seal, Writer};

use crate::bulk::Desk;
use crate::outlet::Outlet;
use crate::plan::Ends;
use crate::protocol::frame_max;
use crate::worker::Receipts;
use crate::{ActiveEndpoint, Receiver, Remote, Sender};

/// A connected [`ActiveEndpoint`] with a ring for each direction.
#[derive(Debug)]
pub struct Channel {
    sender: Sender,
    receiver: Receiver,
}

impl Channel {
    pub(crate) fn new(
        endpoint: ActiveEndpoint,
        ends: Ends,
        (receipts, desk): (Arc<Receipts>, Arc<Desk>),
    ) -> Self {
        let (producer, consumer) = ends.into_sides();
        let seal = endpoint.config().checksums.then(|| Seal::new(&[]));
        // Shared rings need no slack, but keep it so that the limit is the same on every wire.
        let slack = frame_max(endpoint.config().ring_size);
        let remote =
            Remote::new(endpoint, desk, [producer.ring().clone(), consumer.ring().clone()]);
        let outlet = Outlet::new(producer.ring().clone(), receipts, remote.clone());
        let (mut writer, mut reader) = (Writer::new(producer, slack), Reader::new(consumer, slack));
        if let Some(seal) = seal {
            (writer, reader) = (writer.with_seal(seal), reader.with_seal(seal));
        }
        Self { sender: Sender::new(writer, outlet), receiver: Receiver::new(reader, remote) }
    }

    /// Grants, and one-sided reads and writes.
    pub fn remote(&self) -> &Remote {
        self.sender.remote()
    }

    /// The endpoint: its addresses, capabilities and the peer's private data.
    pub fn endpoint(&self) -> &ActiveEndpoint {
        self.sender.endpoint()
    }

    /// The two directions, which can go to different threads.
    pub fn split(self) -> (Sender, Receiver) {
        (self.sender, self.receiver)
    }
}
