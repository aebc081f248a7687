//! One connection on a worker, from opening to closing.

use std::os::fd::OwnedFd;
use std::task::Waker;
use std::time::Instant;

use ringwire_ring::Ring;

use super::Responder;
use super::session::{Session, Terms};
use crate::Error;
use crate::wire::{Answer, Refusal, Rings, Wire};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Step {
    Idle,
    Worked,
    Closed,
}

enum State {
    /// Waiting for the caller's next move.
    Waiting,
    Connecting(Responder<Result<Result<Answer, Refusal>, Error>>),
    Open(Box<Session>),
    Closed,
}

pub(crate) struct Link {
    pub(crate) wire: Box<dyn Wire>,
    state: State,
    waker: Waker,
    stopping: bool,
}

impl Link {
    pub(super) fn new(wire: Box<dyn Wire>, waker: Waker) -> Self {
        Self { wire, state: State::Waiting, waker, stopping: false }
    }

    pub(crate) fn start(
        &mut self,
        greeting: &[u8],
        files: Vec<OwnedFd>,
        responder: Responder<Result<Result<Answer, Refusal>, Error>>,
    ) {
        match self.wire.start(greeting, files) {
            Ok(()) => self.state = State::Connecting(responder),
            Err(error) => responder.answer(Err(error)),
        }
    }

    pub(crate) fn attach(&mut self, rings: Rings, terms: Terms) -> Result<(), Error> {
        let session = Session::new(&rings, terms, &self.waker, Instant::now());
        self.wire.attach(rings)?;
        self.state = State::Open(Box::new(session));
        Ok(())
    }

    /// The caller has dropped its last handle. An open channel may still have bytes to carry.
    pub(crate) fn release(&mut self) {
        match &mut self.state {
            State::Open(session) => session.release(),
            state => *state = State::Closed,
        }
    }

    /// The worker is stopping. Returns whether that is news.
    pub(super) fn stop(&mut self) -> bool {
        self.release();
        !std::mem::replace(&mut self.stopping, true)
    }

    #[inline]
    pub(super) fn step(&mut self, now: Instant) -> Step {
        match &mut self.state {
            State::Open(session) => session.step(&mut *self.wire, self.stopping, now),
            State::Waiting => Step::Idle,
            State::Closed => Step::Closed,
            State::Connecting(_) => {
                let Some(outcome) = self.wire.poll_start() else { return Step::Idle };
                if let State::Connecting(responder) =
                    std::mem::replace(&mut self.state, State::Waiting)
                {
                    responder.answer(Ok(outcome));
                }
                Step::Worked
            }
        }
    }

    /// Has the rings wake the link, and returns one whose barrier is needed before the next step.
    pub(super) fn arm(&mut self) -> Option<Ring> {
        let State::Open(session) = &self.state else { return None };
        self.wire.arm();
        session.arm()
    }

    #[inline]
    pub(super) fn deadline(&self) -> Option<Instant> {
        let State::Open(session) = &self.state else { return None };
        session.deadline()
    }
}
