//! Waiting for a worker's answer.

use std::pin::{Pin, pin};
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, Wake, Waker};
use std::thread::{self, Thread};

use ringwire_ring::{Wait, thread_driver};

use crate::{Error, lock};

struct Exchange<T> {
    answer: Option<Result<T, Error>>,
    asker: Option<Waker>,
}

/// Answers a [`Reply`]. Dropped, it says that the worker has stopped.
pub(crate) struct Responder<T>(Option<Arc<Mutex<Exchange<T>>>>);

pub(crate) struct Reply<T>(Arc<Mutex<Exchange<T>>>);

pub(super) fn pair<T>() -> (Responder<T>, Reply<T>) {
    let exchange = Arc::new(Mutex::new(Exchange { answer: None, asker: None }));
    (Responder(Some(exchange.clone())), Reply(exchange))
}

impl<T> Responder<T> {
    pub(crate) fn answer(mut self, answer: Result<T, Error>) {
        self.fill(answer);
    }

    fn fill(&mut self, answer: Result<T, Error>) {
        let Some(exchange) = self.0.take() else { return };
        let asker = {
            let mut exchange = lock(&exchange);
            exchange.answer = Some(answer);
            exchange.asker.take()
        };
        asker.into_iter().for_each(Waker::wake);
    }
}

impl<T> Drop for Responder<T> {
    fn drop(&mut self) {
        self.fill(Err(Error::WorkerStopped));
    }
}

impl<T> Future for Reply<T> {
    type Output = Result<T, Error>;

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        let mut exchange = lock(&self.0);
        exchange.asker = Some(context.waker().clone());
        exchange.answer.take().map_or(Poll::Pending, Poll::Ready)
    }
}

struct Unpark(Thread);

impl Wake for Unpark {
    fn wake(self: Arc<Self>) {
        self.0.unpark();
    }
}

/// Runs `future` on this thread, and with it the thread's own worker if it has one.
pub(crate) fn block_on<T>(
    wait: Wait,
    future: impl Future<Output = Result<T, Error>>,
) -> Result<T, Error> {
    thread_local! {
        static UNPARK: Waker = Arc::new(Unpark(thread::current())).into();
    }
    let (driver, mut future) = (thread_driver(), pin!(future));
    let waker = driver.as_ref().map_or_else(|| UNPARK.with(Waker::clone), |it| it.waker().clone());
    loop {
        if let Poll::Ready(outcome) = future.as_mut().poll(&mut Context::from_waker(&waker)) {
            return outcome;
        }
        match (&driver, wait.remaining()?) {
            (Some(driver), _) if driver.drive()? => {}
            (Some(driver), timeout) => driver.park(timeout),
            (None, Some(timeout)) => thread::park_timeout(timeout),
            (None, None) => thread::park(),
        }
    }
}
