//! Settling a resident on a worker, and giving it orders from other threads.

use std::fmt;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, mpsc};
use std::task::{Wake, Waker};

use super::{Resident, Site, WorkerHandle, reply};
use crate::Error;

type Order<R> = Box<dyn FnOnce(&mut R) + Send>;

struct Alert {
    is_raised: AtomicBool,
    resident: Waker,
}

impl Wake for Alert {
    fn wake(self: Arc<Self>) {
        // Release pairs with the Acquire in `take_alert`.
        self.is_raised.store(true, Ordering::Release);
        self.resident.wake_by_ref();
    }
}

/// A resident's orders.
pub(crate) struct Tray<R> {
    orders: mpsc::Receiver<Order<R>>,
    alert: Arc<Alert>,
    is_abandoned: bool,
    /// Raises the alert, for whatever else the resident looks at only when it must.
    pub(crate) waker: Waker,
}

impl<R> Tray<R> {
    /// Has the resident stepped, with no alert.
    pub(crate) fn step_waker(&self) -> &Waker {
        &self.alert.resident
    }

    /// Whether there may be orders.
    #[inline]
    pub(crate) fn take_alert(&self) -> bool {
        // Acquire pairs with `Alert::wake`.
        self.alert.is_raised.load(Ordering::Relaxed)
            && self.alert.is_raised.swap(false, Ordering::Acquire)
    }

    /// The next order. Once no one can give any more, that is to stop.
    pub(crate) fn next_order(&mut self) -> Option<Order<R>>
    where
        R: Resident,
    {
        match self.orders.try_recv() {
            Err(mpsc::TryRecvError::Disconnected)
                if !std::mem::replace(&mut self.is_abandoned, true) =>
            {
                Some(Box::new(|resident| _ = resident.stop()))
            }
            order => order.ok(),
        }
    }
}

/// Reaches a resident, and keeps its worker running. Dropping it stops the resident.
pub(crate) struct Orders<R> {
    orders: mpsc::Sender<Order<R>>,
    waker: Waker,
    pub(crate) worker: WorkerHandle,
}

impl<R: Resident + 'static> Orders<R> {
    /// Runs `make` on one of `workers`, or on the default worker, and has that serve the result.
    pub(crate) async fn settle<T: Send + 'static>(
        workers: Option<&WorkerHandle>,
        make: impl FnOnce(Site<'_>, Tray<R>) -> Result<(R, T), Error> + Send + 'static,
    ) -> Result<(Self, T), Error> {
        let (worker, (sender, orders)) =
            (WorkerHandle::or_default(workers)?.admit().0.clone(), mpsc::channel());
        let handle = worker.clone();
        let settle = move |site: Site<'_>| {
            let alert =
                Arc::new(Alert { is_raised: AtomicBool::new(true), resident: site.waker.clone() });
            let waker = Waker::from(alert.clone());
            let (resident, made) =
                make(site, Tray { orders, alert, is_abandoned: false, waker: waker.clone() })?;
            Ok((Box::new(resident) as _, (Self { orders: sender, waker, worker: handle }, made)))
        };
        worker
            .ask(|core, responder| responder.answer(core.settle(settle).map(|(_, made)| made)))
            .await
    }

    /// A resident that has closed drops it.
    pub(crate) fn give(&self, order: impl FnOnce(&mut R) + Send + 'static) {
        let _ = self.orders.send(Box::new(order));
        self.waker.wake_by_ref();
    }

    pub(crate) async fn ask<T: Send + 'static>(
        &self,
        question: impl FnOnce(&mut R) -> T + Send + 'static,
    ) -> Result<T, Error> {
        let (responder, reply) = reply::pair();
        self.give(|resident| responder.answer(question(resident)));
        reply.await.ok_or(Error::WorkerStopped)
    }
}

impl<R> Drop for Orders<R> {
    fn drop(&mut self) {
        // The resident learns of this only once the sender has gone.
        self.orders = mpsc::channel().0;
        self.waker.wake_by_ref();
    }
}

impl<R> fmt::Debug for Orders<R> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.worker.fmt(f)
    }
}
