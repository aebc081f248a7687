//! Naming workers from other threads.

use std::fmt;
use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::task::{Poll, Waker};
use std::time::{Duration, Instant};

use super::mailbox::Mailbox;
use super::reply::{self, Responder};
use super::{Core, Watch, spawn};
use crate::{Error, WorkerStats};

#[derive(Clone)]
struct Member {
    mailbox: Arc<Mailbox>,
    _running: Option<Arc<spawn::Running>>,
}

/// Names a worker or a group of them, from any thread. Given a group, each new channel goes to the
/// worker that has the fewest.
#[derive(Clone)]
pub struct WorkerHandle(Arc<[Member]>);

impl WorkerHandle {
    pub(super) fn new(mailbox: Arc<Mailbox>, running: Option<spawn::Running>) -> Self {
        Self(Arc::new([Member { mailbox, _running: running.map(Arc::new) }]))
    }

    /// One handle for all of these workers, or `None` if there are none.
    pub fn group(workers: impl IntoIterator<Item = Self>) -> Option<Self> {
        let members: Arc<[_]> = workers.into_iter().flat_map(|worker| worker.0.to_vec()).collect();
        (!members.is_empty()).then_some(Self(members))
    }

    /// A handle for each worker of the group, in order.
    pub fn workers(&self) -> impl ExactSizeIterator<Item = Self> {
        self.0.iter().map(|member| Self(Arc::new([member.clone()])))
    }

    /// The NUMA node of a pinned worker, from which its channels' rings come. For a group, that of
    /// its first.
    pub fn node(&self) -> Option<u32> {
        self.mailbox().node.get().copied()
    }

    /// Its figures.
    pub fn stats(&self) -> WorkerStats {
        let sum =
            |figure: fn(&Mailbox) -> u64| self.0.iter().map(|member| figure(&member.mailbox)).sum();
        WorkerStats {
            channels: sum(|it| it.channels.load(Ordering::Relaxed)),
            polls: sum(|it| it.polls.get()),
            steps: sum(|it| it.steps.get()),
            parks: sum(|it| it.parks.get()),
        }
    }

    /// `chosen`, or else the default worker.
    pub(crate) fn or_default(chosen: Option<&Self>) -> Result<Self, Error> {
        chosen.cloned().or_else(crate::sim::worker).map_or_else(spawn::default_worker, Ok)
    }

    /// The worker for one more channel.
    pub(crate) fn admit(&self) -> Admission {
        let load = |worker: &Self| worker.mailbox().channels.load(Ordering::Relaxed);
        let worker = self.workers().min_by_key(load).expect("a group is not empty");
        worker.mailbox().channels.fetch_add(1, Ordering::Relaxed);
        Admission(worker)
    }

    /// The methods below are for one worker: a group's first.
    fn mailbox(&self) -> &Arc<Mailbox> {
        &self.0[0].mailbox
    }

    /// Has the worker run `job`, unless it has stopped.
    pub(crate) fn post(&self, job: impl FnOnce(&mut Core) + Send + 'static) {
        self.mailbox().post(Box::new(job));
    }

    /// Has the worker run `job`, which answers now or later.
    pub(crate) async fn ask<T: Send + 'static>(
        &self,
        job: impl FnOnce(&mut Core, Responder<Result<T, Error>>) + Send + 'static,
    ) -> Result<T, Error> {
        let (responder, reply) = reply::pair();
        self.post(|core| job(core, responder));
        reply.await.unwrap_or(Err(Error::WorkerStopped))
    }

    /// Has the worker wake `waker` for a descriptor.
    pub(crate) fn watch(&self, waker: Waker) -> Watch {
        Watch::new(self.mailbox().clone(), waker)
    }

    /// Has the worker wake `waker` at `time`, or when it stops.
    pub(crate) fn wake_at(&self, time: Instant, waker: Waker) {
        self.post(move |core| core.alarms.set(time, waker));
    }

    /// Gives `step` a deadline that needs no executor's timer.
    pub(crate) async fn within<T>(
        &self,
        timeout: Duration,
        step: impl Future<Output = Result<T, Error>>,
    ) -> Result<T, Error> {
        let (deadline, mut step, mut told) =
            (ringwire_sync::now().checked_add(timeout), pin!(step), None::<Waker>);
        poll_fn(|context| match (step.as_mut().poll(context), deadline) {
            (Poll::Pending, Some(deadline)) if ringwire_sync::now() >= deadline => {
                Poll::Ready(Err(Error::TimedOut))
            }
            (Poll::Pending, Some(deadline))
                if !ringwire_sync::is_spinning(context.waker())
                    && !told.as_ref().is_some_and(|it| it.will_wake(context.waker())) =>
            {
                self.wake_at(deadline, told.insert(context.waker().clone()).clone());
                Poll::Pending
            }
            (outcome, _) => outcome,
        })
        .await
    }
}

/// Counts a channel towards its worker's load.
#[derive(Debug)]
pub(crate) struct Admission(pub(crate) WorkerHandle);

impl Drop for Admission {
    fn drop(&mut self) {
        self.0.mailbox().channels.fetch_sub(1, Ordering::Relaxed);
    }
}

impl PartialEq for WorkerHandle {
    fn eq(&self, other: &Self) -> bool {
        let identity = |member: &Member| Arc::as_ptr(&member.mailbox);
        self.0.iter().map(identity).eq(other.0.iter().map(identity))
    }
}

impl Eq for WorkerHandle {}

impl fmt::Debug for WorkerHandle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("WorkerHandle")
            .field(&Arc::as_ptr(self.mailbox()))
            .field(&self.0.len())
            .finish()
    }
}
