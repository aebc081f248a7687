//! Answering the connection requests that come to a log's listeners.

use std::os::fd::OwnedFd;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use ringwire_ring::Consumer;

use super::feed::{Connection, Feed, Line, Opening, Outflow, Supply};
use super::hello::{Hello, Reply, UPSTREAM};
use super::roster::Roster;
use super::{Lineage, LogError, LogEvent};
use crate::plan::Plan;
use crate::protocol::Extent;
use crate::wire::Rings;
use crate::{ActiveEndpoint, Config, Error, Listener, Request, WorkerHandle};

/// How many followers can be fetching the lineage at once. Further ones try again.
const TELLING_MAX: usize = 64;
/// How many requests one step takes from a listener.
const REQUESTS_MAX: usize = 16;
/// How long a listener that has failed, as for want of descriptors, is left alone.
const REST: Duration = Duration::from_millis(100);

pub(super) struct Door {
    pub(super) listeners: Vec<Listener>,
    lineage: Lineage,
    digest: u32,
    run: u64,
    config: Config,
    worker: WorkerHandle,
    telling: Vec<Opening>,
}

impl Door {
    pub(super) fn new(lineage: Lineage, config: Config, worker: WorkerHandle) -> Self {
        let (listeners, telling) = Default::default();
        Self {
            listeners,
            digest: lineage.digest(),
            lineage,
            run: fastrand::u64(..),
            config,
            worker,
            telling,
        }
    }

    pub(super) fn attend(&mut self, roster: &mut Roster, waker: &Waker) {
        for index in 0..self.listeners.len() {
            let is_drained =
                (0..REQUESTS_MAX).any(|_| match self.listeners[index].poll_request(waker) {
                    Poll::Pending => true,
                    Poll::Ready(Ok(request)) => {
                        self.answer(request, roster);
                        false
                    }
                    Poll::Ready(Err(error)) => {
                        tracing::warn!("a log's listener failed: {error}");
                        self.worker.wake_at(ringwire_sync::now() + REST, waker.clone());
                        true
                    }
                });
            if !is_drained {
                waker.wake_by_ref();
            }
        }
        self.telling
            .retain_mut(|it| it.as_mut().poll(&mut Context::from_waker(waker)).is_pending());
    }

    fn answer(&mut self, request: Request, roster: &mut Roster) {
        let Some(hello) = Hello::decode(request.private_data()) else {
            return drop(request.reject(b"this is a log; use a `log::Follower`"));
        };
        let (id, mut request) = (hello.follower.get(), Some(request));
        let refusal = self.serve(&hello, &mut request, roster).unwrap_or_else(|error| {
            roster.note(LogEvent::Failed(id, error.into()));
            Some(Reply::Busy)
        });
        // A reply always fits.
        request
            .into_iter()
            .zip(refusal)
            .for_each(|(request, it)| drop(request.reject(&it.encode())));
    }

    /// Takes the request, or returns why not.
    fn serve(
        &mut self,
        hello: &Hello,
        request: &mut Option<Request>,
        roster: &mut Roster,
    ) -> Result<Option<Reply>, Error> {
        let (id, position, epoch) = (hello.follower.get(), hello.position.get(), hello.epoch.get());
        let (is_ours, leader) =
            (hello.log == Hello::fingerprint(self.lineage.id()), self.lineage.epoch());
        if is_ours && epoch > leader {
            roster.note(LogEvent::Failed(id, LogError::StaleLeader { leader, known: epoch }));
        }
        Ok(Some(if is_ours && roster.is_own(id) {
            Reply::Taken
        } else if hello.wish == Hello::LEAVE {
            is_ours.then(|| roster.remove(id));
            Reply::Left
        } else if !is_ours || (epoch, hello.digest.get()) != (leader, self.digest) {
            if self.telling.len() < TELLING_MAX {
                return self.tell_lineage(request).map(|()| None);
            }
            Reply::Busy
        } else if position > roster.fanout.committed() || !self.lineage.is_boundary(position) {
            Reply::Ahead
        } else if !roster.has_room_for(id) {
            Reply::Full
        } else if position < roster.fanout.protect_start() && !roster.can_catch_up(id, position) {
            Reply::Gone { oldest: roster.fanout.protect_start() }
        } else {
            let feed = self.feed(request, position, roster)?;
            roster.admit(id, position, feed);
            return Ok(None);
        }))
    }

    fn plan(&self, request: &Option<Request>, outbound: Extent) -> Result<Plan, Error> {
        let peer = request.as_ref().expect("it is taken last").peer_address();
        let mut plan = Plan::new(peer, &self.config, &self.worker)?;
        // A shared ring is the follower's.
        plan.pool.take_if(|_| plan.is_shared);
        (plan.outbound, plan.inbound) = (outbound, UPSTREAM);
        Ok(plan)
    }

    fn feed(
        &self,
        request: &mut Option<Request>,
        start: u64,
        roster: &mut Roster,
    ) -> Result<Feed, Error> {
        let outbound = Extent { size: roster.fanout.ring().capacity(), start };
        let (plan, reply) = (self.plan(request, outbound)?, Reply::Records { run: self.run });
        let (ring, supply, parts) =
            match (!plan.is_shared).then(|| roster.fanout.tap(start)).flatten() {
                Some(tap) => {
                    let ring = tap.ring().clone();
                    let (upstream, rings) = plan.carry(tap)?;
                    (ring, Supply::Tap, (upstream, rings, Vec::new()))
                }
                None => {
                    let (ends, rings, files) = plan.create()?;
                    let (producer, upstream) = ends.into_sides();
                    let supply = if start < roster.fanout.protect_start() {
                        Supply::Behind
                    } else {
                        Supply::Level
                    };
                    (producer.ring().clone(), supply(Outflow(producer)), (upstream, rings, files))
                }
            };
        Ok(Feed::new(ring, supply, Line::Opening(self.open(request, reply, outbound, parts))))
    }

    fn tell_lineage(&mut self, request: &mut Option<Request>) -> Result<(), Error> {
        let bytes = self.lineage.to_bytes();
        let outbound =
            Extent::from_zero((2 * bytes.len()).next_power_of_two().max(Config::RING_SIZE_MIN));
        let (ends, rings, files) = self.plan(request, outbound)?.create()?;
        let (mut producer, upstream) = ends.into_sides();
        producer.space()[..bytes.len()].copy_from_slice(&bytes);
        producer.commit(bytes.len());
        self.telling.push(self.open(request, Reply::Lineage, outbound, (upstream, rings, files)));
        Ok(())
    }

    fn open(
        &self,
        request: &mut Option<Request>,
        reply: Reply,
        outbound: Extent,
        (upstream, rings, files): (Consumer, Rings, Vec<OwnedFd>),
    ) -> Opening {
        let request = request.take().expect("it is taken once");
        let (worker, theirs, config) = (self.worker.clone(), request.greeting, self.config.clone());
        Box::pin(async move {
            let timeout = config.connect_timeout;
            let accept = async {
                let mut endpoint = ActiveEndpoint::open_request(request, worker.clone()).await?;
                *endpoint.config_mut() = Config { ring_size: outbound.size, ..config };
                endpoint.admit(&reply.encode(), rings, files, &theirs).await?;
                Ok(Connection { endpoint, _upstream: upstream })
            };
            worker.within(timeout, accept).await
        })
    }
}
