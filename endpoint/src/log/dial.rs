//! One attempt of a follower to reach its leader.

use std::future::{pending, poll_fn};
use std::time::Duration;

use ringwire_ring::{Consumer, Producer, Side};
use zerocopy::IntoBytes;

use super::hello::{Hello, Reply, UPSTREAM};
use super::{Lineage, LogError};
use crate::plan::Plan;
use crate::protocol::Extent;
use crate::{ActiveEndpoint, Address, Config, Error, Hints, WorkerHandle};

#[derive(Clone, Debug)]
pub(super) struct Dialer {
    pub(super) leader: Address,
    pub(super) hints: Hints,
    pub(super) config: Config,
}

/// Keeps a connection open.
#[derive(Debug)]
pub(super) struct Line {
    _upstream: Producer,
    _endpoint: ActiveEndpoint,
}

pub(super) enum Dialed {
    Records { run: u64, inbound: Consumer, line: Box<Line> },
    Lineage(Lineage),
    Refused(Reply),
}

impl Dialer {
    pub(super) async fn dial(self, hello: Hello, delay: Duration) -> Result<Dialed, LogError> {
        let worker = WorkerHandle::or_default(self.hints.worker.as_ref())?;
        let _: Result<(), _> = worker.within(delay, pending()).await;
        let connected =
            worker.within(self.config.connect_timeout, async { Ok(self.connect(hello).await) });
        connected.await?
    }

    async fn connect(&self, hello: Hello) -> Result<Dialed, LogError> {
        let mut endpoint = ActiveEndpoint::new_async(&self.leader, &self.hints).await?;
        *endpoint.config_mut() = self.config.clone();
        let (answer, theirs) = match endpoint.knock(hello.as_bytes()).await {
            // A leader that is closing drops its requests.
            Err(Error::Rejected(data)) if data.is_empty() => {
                return Ok(Dialed::Refused(Reply::Busy));
            }
            Err(Error::Rejected(data)) => {
                return Ok(Dialed::Refused(Reply::decode(&data).ok_or(Error::Rejected(data))?));
            }
            knocked => knocked?,
        };
        let (run, start) = match Reply::decode(endpoint.peer_private_data()) {
            Some(Reply::Records { run }) => (Some(run), hello.position.get()),
            Some(Reply::Lineage) => (None, 0),
            _ => {
                return Err(Error::Incompatible("it is not a log; check the address".into()).into());
            }
        };
        endpoint.config_mut().ring_size = run.map_or(self.config.ring_size, |_| theirs.ring_size);
        let mut plan = Plan::new(endpoint.peer_address(), endpoint.config(), endpoint.worker())?;
        (plan.outbound, plan.inbound) = (UPSTREAM, Extent { size: theirs.ring_size, start });
        let (ends, rings) = plan.join(&answer.files)?;
        endpoint.establish(rings, answer, &theirs, true).await?;
        let (upstream, mut inbound) = ends.into_sides();
        let line = Box::new(Line { _upstream: upstream, _endpoint: endpoint });
        if let Some(run) = run {
            return Ok(Dialed::Records { run, inbound, line });
        }
        let ring = inbound.ring().clone();
        let mut ending = || {
            inbound.refresh();
            inbound.ending()
        };
        Ok(match poll_fn(|context| ring.poll(Side::Consumer, context.waker(), &mut ending)).await {
            Ok(()) => Dialed::Lineage(Lineage::from_bytes(inbound.available())?),
            Err(_) => Dialed::Refused(Reply::Busy),
        })
    }
}
