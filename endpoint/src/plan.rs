//! Making a connection's two rings.

use std::os::fd::OwnedFd;

use ringwire_mr::{Mirror, Pages, Placement, Pool};
use ringwire_ring::{Consumer, Fault, Producer, Ring};

use crate::protocol::Extent;
use crate::wire::{Rings, Sides, shared};
use crate::{Address, Config, Error, WorkerHandle};

/// The caller's sides of the rings. If they are never used, the peer must not take their drop for a
/// stream that was finished.
pub(crate) struct Ends(Option<(Producer, Consumer)>);

impl Ends {
    pub(crate) fn into_sides(mut self) -> (Producer, Consumer) {
        self.0.take().expect("the ends are taken once")
    }
}

impl Drop for Ends {
    fn drop(&mut self) {
        if let Some((producer, _)) = &mut self.0 {
            producer.finish(Err(Fault::PeerLost));
        }
    }
}

/// What rings a connection gets.
pub(crate) struct Plan {
    pub(crate) outbound: Extent,
    pub(crate) inbound: Extent,
    pub(crate) is_shared: bool,
    /// `None` for rings that count only against the peer's budget.
    pub(crate) pool: Option<Pool>,
    placement: Placement,
    /// A log's small rings are not worth insisting on hugepages for.
    full_size: usize,
}

impl Plan {
    /// That of a channel.
    pub(crate) fn new(
        peer: &Address,
        config: &Config,
        worker: &WorkerHandle,
    ) -> Result<Self, Error> {
        let extent = Extent::from_zero(config.ring_size);
        Ok(Self {
            outbound: extent,
            inbound: extent,
            is_shared: peer.is_shared(),
            pool: Some(config.pool()?),
            placement: Placement { pages: config.pages, node: worker.node() },
            full_size: config.ring_size,
        })
    }

    /// Makes the accepting side's rings, and the files that the peer needs for its own.
    pub(crate) fn create(&self) -> Result<(Ends, Rings, Vec<OwnedFd>), Error> {
        if !self.is_shared {
            return self.carried().map(|(ends, rings)| (ends, rings, Vec::new()));
        }
        let (producer, outbound) =
            shared::create(self.mirror(self.outbound)?, self.outbound.start)?;
        let (consumer, inbound) = shared::create(self.mirror(self.inbound)?, self.inbound.start)?;
        let (ends, rings) = shared_by(producer, consumer);
        Ok((ends, rings, outbound.into_iter().chain(inbound).collect()))
    }

    /// Makes the connecting side's rings, from the files that came with the answer.
    pub(crate) fn join(&self, files: &[OwnedFd]) -> Result<(Ends, Rings), Error> {
        let (true, Some(pool)) = (self.is_shared, &self.pool) else { return self.carried() };
        let ([inbound, outbound], []) = files.as_chunks() else {
            return Err(Error::Incompatible("it did not pass its rings".into()));
        };
        let attach = |Extent { size, .. }| {
            move |file: &_| pool.attach(file, size, self.placement(size).pages)
        };
        // The producer comes last, since dropping it on an error would end its stream cleanly.
        let consumer = shared::join(inbound, self.inbound.start, attach(self.inbound))?;
        Ok(shared_by(shared::join(outbound, self.outbound.start, attach(self.outbound))?, consumer))
    }

    /// Makes carried rings of which the outbound one exists already.
    pub(crate) fn carry(&self, outbound: Consumer) -> Result<(Consumer, Rings), Error> {
        let (inbound, consumer) = self.private(self.inbound)?;
        Ok((consumer, Rings::Carried(Sides { outbound, inbound, fault: Fault::WorkerStopped })))
    }

    fn carried(&self) -> Result<(Ends, Rings), Error> {
        let (producer, outbound) = self.private(self.outbound)?;
        let (consumer, rings) = self.carry(outbound)?;
        Ok((Ends(Some((producer, consumer))), rings))
    }

    fn private(&self, extent: Extent) -> Result<(Producer, Consumer), Error> {
        Ok(Ring::private_at(self.mirror(extent)?.0, extent.start)?)
    }

    fn placement(&self, size: usize) -> Placement {
        if size < self.full_size { Pages::Plain.into() } else { self.placement }
    }

    fn mirror(&self, Extent { size, .. }: Extent) -> Result<(Mirror, OwnedFd), Error> {
        let placement = self.placement(size);
        Ok(match &self.pool {
            Some(pool) => pool.mirror(size, placement),
            None => Mirror::new(size, placement),
        }?)
    }
}

fn shared_by(producer: Producer, consumer: Consumer) -> (Ends, Rings) {
    let rings =
        Rings::Shared { outbound: producer.ring().clone(), inbound: consumer.ring().clone() };
    (Ends(Some((producer, consumer))), rings)
}
