//! A worker's answer to another thread.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};

use ringwire_sync::{Mutex, lock};

struct Exchange<T> {
    answer: Option<T>,
    asker: Option<Waker>,
    settled: bool,
}

/// Answers a [`Reply`].
pub(crate) struct Responder<T>(Arc<Mutex<Exchange<T>>>);

/// Gives `None` if the responder was dropped unused, as happens when the worker stops.
pub(crate) struct Reply<T>(Arc<Mutex<Exchange<T>>>);

pub(crate) fn pair<T>() -> (Responder<T>, Reply<T>) {
    let exchange = Arc::new(Mutex::new(Exchange { answer: None, asker: None, settled: false }));
    (Responder(exchange.clone()), Reply(exchange))
}

impl<T> Responder<T> {
    pub(crate) fn answer(self, answer: T) {
        lock(&self.0).answer = Some(answer);
    }
}

impl<T> Drop for Responder<T> {
    fn drop(&mut self) {
        let asker = {
            let mut exchange = lock(&self.0);
            exchange.settled = true;
            exchange.asker.take()
        };
        asker.into_iter().for_each(Waker::wake);
    }
}

impl<T> Future for Reply<T> {
    type Output = Option<T>;

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<T>> {
        let mut exchange = lock(&self.0);
        if exchange.settled {
            return Poll::Ready(exchange.answer.take());
        }
        exchange.asker = Some(context.waker().clone());
        Poll::Pending
    }
}
