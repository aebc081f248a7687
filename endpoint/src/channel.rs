//! An endpoint with its two rings.

use std::os::fd::OwnedFd;
use std::sync::Arc;

use ringwire_mr::{Mirror, Placement};
use ringwire_ring::{Consumer, Fault, Producer, Reader, Ring, Writer};

use crate::bulk::Desk;
use crate::outlet::Outlet;
use crate::protocol::frame_max;
use crate::wire::{Rings, Sides, shared};
use crate::worker::Receipts;
use crate::{ActiveEndpoint, Error, Receiver, Remote, Sender};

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
        let remote =
            Remote::new(endpoint, desk, [producer.ring().clone(), consumer.ring().clone()]);
        let outlet = Outlet::new(producer.ring().clone(), receipts, remote.clone());
        let sender = Sender::new(Writer::new(producer, slack), outlet);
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
    pub(crate) fn create(endpoint: &ActiveEndpoint) -> Result<(Self, Vec<OwnedFd>), Error> {
        if !endpoint.peer_address().is_shared() {
            return Ok((Self::carried(endpoint)?, Vec::new()));
        }
        let (producer, outbound) = shared::create(mirror(endpoint)?)?;
        let (consumer, inbound) = shared::create(mirror(endpoint)?)?;
        Ok((Self::shared(producer, consumer), outbound.into_iter().chain(inbound).collect()))
    }

    /// Makes the connecting side's rings, from the files that came with the answer.
    pub(crate) fn join(endpoint: &ActiveEndpoint, files: &[OwnedFd]) -> Result<Self, Error> {
        if !endpoint.peer_address().is_shared() {
            return Self::carried(endpoint);
        }
        let ([inbound, outbound], []) = files.as_chunks() else {
            return Err(Error::Incompatible("it did not pass its rings".into()));
        };
        let (config, pool) = (endpoint.config(), endpoint.config().pool()?);
        let attach = |file: &_| pool.attach(file, config.ring_size, config.pages);
        // The producer comes last, since dropping it on an error would end its stream cleanly.
        let consumer = shared::join(inbound, attach)?;
        Ok(Self::shared(shared::join(outbound, attach)?, consumer))
    }

    fn shared(producer: Producer, consumer: Consumer) -> Self {
        let rings =
            Rings::Shared { outbound: producer.ring().clone(), inbound: consumer.ring().clone() };
        Self { ends: Ends(Some((producer, consumer))), rings }
    }

    fn carried(endpoint: &ActiveEndpoint) -> Result<Self, Error> {
        let (producer, outbound) = Ring::private(mirror(endpoint)?.0)?;
        let (inbound, consumer) = Ring::private(mirror(endpoint)?.0)?;
        let rings = Rings::Carried(Sides { outbound, inbound, fault: Fault::WorkerStopped });
        Ok(Self { ends: Ends(Some((producer, consumer))), rings })
    }
}

fn mirror(endpoint: &ActiveEndpoint) -> Result<(Mirror, OwnedFd), Error> {
    let config = endpoint.config();
    Ok(config.pool()?.mirror(
        config.ring_size,
        Placement { pages: config.pages, node: endpoint.worker().node() },
    )?)
}
