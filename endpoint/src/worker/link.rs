//! One connection on a worker, from opening to closing.

use std::os::fd::OwnedFd;
use std::task::Waker;
use std::time::Instant;

use ringwire_ring::{Consumer, Ring};

use super::session::{Session, Terms};
use super::{Resident, Responder, Step};
use crate::Error;
use crate::callbacks::Attendant;
use crate::wire::{Answer, Refusal, Rings, Wire};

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
    pub(crate) attendant: Option<Box<Attendant>>,
}

impl Link {
    pub(super) fn new(wire: Box<dyn Wire>, waker: Waker) -> Self {
        Self { wire, state: State::Waiting, waker, stopping: false, attendant: None }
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
        let session = Session::new(&rings, terms, &self.waker, ringwire_sync::now());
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

    /// Hangs up at once, which ends every operation.
    pub(crate) fn abort(&mut self) {
        self.state = State::Closed;
    }

    /// Sends from `outbound` in place of a ring that has been emptied, or else hangs up.
    pub(crate) fn redirect(&mut self, outbound: Consumer) {
        let State::Open(session) = &mut self.state else { return };
        session.redirect(outbound.ring(), &self.waker);
        if let Err(error) = self.wire.replace_outbound(outbound) {
            tracing::warn!("a connection could not change its ring: {error}");
            self.abort();
        }
    }

    #[inline]
    fn step_connection(&mut self, now: Instant) -> Step {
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
}

impl Resident for Link {
    #[inline]
    fn step(&mut self, now: Instant) -> Step {
        let step = self.step_connection(now);
        if step != Step::Closed && self.attendant.as_mut().is_some_and(|attendant| attendant.step())
        {
            self.attendant.take_if(|attendant| attendant.is_over());
            // So that an answer leaves at once.
            return self.step_connection(now).max(Step::Worked);
        }
        step
    }

    fn arm(&mut self) -> Option<Ring> {
        let State::Open(session) = &self.state else { return None };
        self.wire.arm();
        self.attendant.iter().for_each(|attendant| attendant.arm(&self.waker));
        session.arm()
    }

    #[inline]
    fn deadline(&self) -> Option<Instant> {
        let State::Open(session) = &self.state else { return None };
        session.deadline()
    }

    fn stop(&mut self) -> bool {
        self.release();
        !std::mem::replace(&mut self.stopping, true)
    }

    /// Ends the connection, and then tells the callbacks.
    fn close(mut self: Box<Self>) {
        let attendant = self.attendant.take();
        drop(self);
        attendant.into_iter().for_each(Attendant::see_out);
    }

    fn as_link(&mut self) -> Option<&mut Link> {
        Some(self)
    }
}
