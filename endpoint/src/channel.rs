//! An endpoint with its two rings.

use std::os::fd::OwnedFd;
use std::sync::Arc;

use ringwire_ring::{Consumer, Fault, Producer, Reader, Ring, Writer};

use crate::bulk::Desk;
use crate::protocol::frame_max;
use crate::wire::{Rings, Sides, shared};
use crate::worker::Receipts;
use crate::{ActiveEndpoint, Address, Config, Error, Receiver, Remote, Sender};

/// A connected [`ActiveEndpoint`] with a ring for each direction.
#[derive(Debug)]
pub struct Channel {
    sender: Sender,
    receiver: Receiver,
}

impl Channel {
    pub(crate) fn new(
        endpoint: ActiveEndpoint,
        mut ends: Ends,
        receipts: Arc<Receipts>,
        desk: Arc<Desk>,
    ) -> Self {
        let (producer, consumer) = ends.0.take().expect("the ends are taken once");
        // Shared rings need no slack, but keep it so that the limit is the same on every wire.
        let slack = frame_max(endpoint.config().ring_size);
        let remote = Remote::new(endpoint, desk);
        let sender = Sender::new(Writer::new(producer, slack), receipts, remote.clone());
        Self { sender, receiver: Receiver::new(Reader::new(consumer, slack), remote) }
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

/// The caller's sides of the rings. If they never become a channel, the peer must not take their
/// drop for a stream that was finished.
pub(crate) struct Ends(Option<(Producer, Consumer)>);

impl Drop for Ends {
    fn drop(&mut self) {
        if let Some((producer, _)) = &mut self.0 {
            producer.finish(Err(Fault::PeerLost));
        }
    }
}

/// A channel's rings, as the caller and the worker each need them.
pub(crate) struct Halves {
    pub(crate) ends: Ends,
    pub(crate) rings: Rings,
}

impl Halves {
    /// Makes the accepting side's rings, and the files that the peer needs for its own.
    pub(crate) fn create(peer: &Address, config: &Config) -> Result<(Self, Vec<OwnedFd>), Error> {
        if !peer.is_shared() {
            return Ok((Self::carried(config)?, Vec::new()));
        }
        let pool = config.pool()?;
        let (producer, outbound) = shared::create(pool.mirror(config.ring_size, config.pages)?)?;
        let (consumer, inbound) = shared::create(pool.mirror(config.ring_size, config.pages)?)?;
        Ok((Self::shared(producer, consumer), outbound.into_iter().chain(inbound).collect()))
    }

    /// Makes the connecting side's rings, from the files that came with the answer.
    pub(crate) fn join(peer: &Address, config: &Config, files: &[OwnedFd]) -> Result<Self, Error> {
        if !peer.is_shared() {
            return Self::carried(config);
        }
        let ([inbound, outbound], []) = files.as_chunks() else {
            return Err(Error::Incompatible("it did not pass its rings".into()));
        };
        let pool = config.pool()?;
        let mirror = |file: &_| pool.attach(file, config.ring_size, config.pages);
        // The producer comes last, since dropping it on an error would end its stream cleanly.
        let consumer = shared::join(inbound, mirror)?;
        Ok(Self::shared(shared::join(outbound, mirror)?, consumer))
    }

    fn shared(producer: Producer, consumer: Consumer) -> Self {
        let rings =
            Rings::Shared { outbound: producer.ring().clone(), inbound: consumer.ring().clone() };
        Self { ends: Ends(Some((producer, consumer))), rings }
    }

    fn carried(config: &Config) -> Result<Self, Error> {
        let pool = config.pool()?;
        let (producer, outbound) = Ring::private(pool.mirror(config.ring_size, config.pages)?.0)?;
        let (inbound, consumer) = Ring::private(pool.mirror(config.ring_size, config.pages)?.0)?;
        let rings = Rings::Carried(Sides { outbound, inbound, fault: Fault::WorkerStopped });
        Ok(Self { ends: Ends(Some((producer, consumer))), rings })
    }
}
