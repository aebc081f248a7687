//! Workers: the threads that move channels' bytes and keep their heartbeats.

mod core;
mod driver;
mod link;
mod mailbox;
mod receipts;
pub(crate) mod reply;
mod session;
mod spawn;
mod watch;

use std::fmt;
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use ringwire_sync::{Backoff, Driver, Wait};

pub(crate) use self::core::{Core, LinkId, Site};
use self::driver::ThreadWorker;
use self::mailbox::Mailbox;
pub(crate) use self::receipts::{Receipt, Receipts};
use self::reply::Responder;
pub(crate) use self::session::Terms;
pub(crate) use self::watch::Watch;
use crate::Error;

/// A worker that its owner polls. It belongs to the thread that made it.
///
/// Its channels work from any thread, but make progress, and send heartbeats, only while this
/// thread calls [`poll`](Self::poll) or waits in one of ringwire's blocking calls, which poll for it.
/// Dropping it delivers what has been committed, within each channel's linger, and fails the
/// channels that are still open.
///
/// ```
/// use ringwire_endpoint::{Hints, Listener, Worker};
///
/// let worker = Worker::new()?;
/// let hints = Hints { worker: Some(worker.handle()), ..Hints::default() };
/// let listener = Listener::bind("local://polled-by-me", &hints)?;
/// worker.poll(64)?;
/// # Ok::<(), ringwire_endpoint::Error>(())
/// ```
pub struct Worker(Rc<ThreadWorker>);

/// What one [`Worker::poll`] did.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Polled {
    /// Whether it found work, in which case there may be more.
    pub worked: bool,
    /// When it must be polled again, even if nothing happens.
    pub deadline: Option<Instant>,
}

/// What a spawned worker does when it has no work.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Parking {
    /// Keeps polling for this long, then sleeps until there is work. It sleeps sooner while other
    /// busy threads want its core.
    After(Duration),
    /// Keeps polling, and yields to threads that want its core.
    Never,
}

/// How to [spawn](Worker::spawn) a worker.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct WorkerConfig {
    /// The core to pin it to.
    pub core: Option<usize>,
    /// By default it parks after 200 µs.
    pub parking: Parking,
}

impl Default for WorkerConfig {
    fn default() -> Self {
        Self { core: None, parking: Parking::After(Backoff::PATIENCE) }
    }
}

impl Worker {
    /// Makes this thread's worker. A thread can have one at a time.
    pub fn new() -> Result<Self, Error> {
        ThreadWorker::install(Mailbox::new()?).map(Self)
    }

    /// Runs a worker on a thread of its own, until its handles and channels are all dropped.
    pub fn spawn(config: &WorkerConfig) -> Result<WorkerHandle, Error> {
        spawn::spawn(config)
    }

    /// A handle for [`Hints::worker`](crate::Hints::worker).
    pub fn handle(&self) -> WorkerHandle {
        WorkerHandle { mailbox: self.0.mailbox().clone(), _running: None }
    }

    /// Does the work that is ready, without blocking: it serves up to `budget` channels in turn,
    /// and reads up to `budget` completions from each device.
    pub fn poll(&self, budget: usize) -> Result<Polled, Error> {
        let mut core = self.0.core()?;
        Ok(Polled { worked: core.poll(budget), deadline: core.deadline() })
    }

    /// Sleeps until there is work for [`poll`](Self::poll), or for `timeout` at most.
    pub fn park(&self, timeout: Option<Duration>) {
        self.0.park(timeout);
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        ThreadWorker::uninstall();
    }
}

impl fmt::Debug for Worker {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Worker").finish_non_exhaustive()
    }
}

/// Names a worker, from any thread.
#[derive(Clone)]
pub struct WorkerHandle {
    mailbox: Arc<Mailbox>,
    _running: Option<Arc<spawn::Running>>,
}

impl WorkerHandle {
    /// `chosen`, or else the default worker.
    pub(crate) fn or_default(chosen: Option<&Self>) -> Result<Self, Error> {
        chosen.cloned().map_or_else(spawn::default_worker, Ok)
    }

    /// Has the worker run `job`, unless it has stopped.
    pub(crate) fn post(&self, job: impl FnOnce(&mut Core) + Send + 'static) {
        self.mailbox.post(Box::new(job));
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
    pub(crate) fn watch(&self, waker: std::task::Waker) -> Watch {
        Watch::new(self.mailbox.clone(), waker)
    }
}

impl fmt::Debug for WorkerHandle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("WorkerHandle").field(&Arc::as_ptr(&self.mailbox)).finish()
    }
}

/// Waits for a step of setting up.
pub(crate) fn block_on<T>(
    wait: Wait,
    step: impl Future<Output = Result<T, Error>>,
) -> Result<T, Error> {
    ringwire_sync::block_on(wait, step)?
}
