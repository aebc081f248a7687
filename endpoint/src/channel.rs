//! An endpoint with its two rings.

use std::os::fd::OwnedFd;
use std::sync::Arc;

use ringwire_ring::{Consumer, Fault, Producer, Reader, Ring, Writer};

use crate::address::Place;
use crate::protocol::frame_max;
use crate::wire::{Rings, Sides};
use crate::worker::Receipts;
use crate::{ActiveEndpoint, Address, Config, Error, Receiver, Sender};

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
        receipts: Option<Arc<Receipts>>,
    ) -> Self {
        let (producer, consumer) = ends.0.take().expect("the ends are taken once");
        // Shared rings need no slack, but keep it so that the limit is the same on every wire.
        let slack = frame_max(endpoint.config().ring_size);
        let endpoint = Arc::new(endpoint);
        let sender = Sender::new(Writer::new(producer, slack), receipts, endpoint.clone());
        Self { sender, receiver: Receiver::new(Reader::new(consumer, slack), endpoint) }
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

#[allow(unsafe_code)]
impl Halves {
    /// Makes the accepting side's rings, and the files that the peer needs for its own.
    pub(crate) fn create(peer: &Address, config: &Config) -> Result<(Self, Vec<OwnedFd>), Error> {
        if !matches!(peer.place(), Place::Local(_)) {
            return Ok((Self::carried(config)?, Vec::new()));
        }
        // SAFETY: the files go to one process of this user, which `join` gives the other sides.
        let ((producer, outbound), (consumer, inbound)) = unsafe {
            (
                Ring::share(config.ring_size, config.pages)?,
                Ring::share(config.ring_size, config.pages)?,
            )
        };
        Ok((Self::shared(producer, consumer), outbound.into_iter().chain(inbound).collect()))
    }

    /// Makes the connecting side's rings, from the files that came with the answer.
    pub(crate) fn join(
        peer: &Address,
        config: &Config,
        files: Vec<OwnedFd>,
    ) -> Result<Self, Error> {
        if !matches!(peer.place(), Place::Local(_)) {
            return Self::carried(config);
        }
        let ([inbound, outbound], []) = files.as_chunks() else {
            return Err(Error::Incompatible("it did not pass its rings".into()));
        };
        // SAFETY: the files come from a process of this user, which `create` gave the other sides.
        // The producer comes last, since dropping it on an error would end its stream cleanly.
        let (consumer, producer) = unsafe {
            (
                Ring::attach(inbound, config.ring_size, config.pages)?,
                Ring::attach(outbound, config.ring_size, config.pages)?,
            )
        };
        Ok(Self::shared(producer, consumer))
    }

    fn shared(producer: Producer, consumer: Consumer) -> Self {
        let rings =
            Rings::Shared { outbound: producer.ring().clone(), inbound: consumer.ring().clone() };
        Self { ends: Ends(Some((producer, consumer))), rings }
    }

    fn carried(config: &Config) -> Result<Self, Error> {
        let (producer, outbound) = Ring::private(config.ring_size, config.pages)?;
        let (inbound, consumer) = Ring::private(config.ring_size, config.pages)?;
        let rings = Rings::Carried(Sides { outbound, inbound, fault: Fault::WorkerStopped });
        Ok(Self { ends: Ends(Some((producer, consumer))), rings })
    }
}
